"""The command line. It imports the rest late, so that `--help` is instant."""

from gpufleet.cli.entry import main

__all__ = ["main"]
