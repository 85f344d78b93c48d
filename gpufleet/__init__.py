"""One terminal dashboard for every GPU that a team owns or rents."""

__version__ = "0.1.0"
USER_AGENT = f"gpufleet/{__version__}"
