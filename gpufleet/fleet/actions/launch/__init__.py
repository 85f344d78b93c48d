"""Launching. It is slow to import, and wanted only once something is launched."""

from gpufleet.fleet.actions.launch.attempt import Result
from gpufleet.fleet.actions.launch.launcher import Launcher
from gpufleet.fleet.actions.launch.placement import Placement, describe_candidate, masked_request

__all__ = ["Launcher", "Placement", "Result", "describe_candidate", "masked_request"]
