"""One terminal dashboard for every GPU that a team owns or rents."""

__version__ = "0.1.0"
