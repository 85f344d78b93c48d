"""The launch form."""

from gpufleet.tui.dialogs.launch.screen import LaunchScreen

__all__ = ["LaunchScreen"]
