"""Sources of GPUs. `gpufleet.providers.api` is all that a plugin needs."""
