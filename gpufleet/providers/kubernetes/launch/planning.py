from gpufleet.providers.kubernetes.launch.plan import Destination, make_plan  # noqa: F401
