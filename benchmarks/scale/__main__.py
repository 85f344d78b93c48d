"""gpufleet beside kubectl, k9s and a bare download, on real clusters of up to 50,000 pods."""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from benchmarks.scale.figures import load_note
from benchmarks.scale.rows import ROWS, SIZE
from benchmarks.scale.site import Site
from tests.lab.tools import Unavailable


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; without any, all")
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="DIR",
        help="leave the clusters running there for the next run; stop one with `python -m tests.lab down`",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    return arguments


def measure(rows, sites):
    """Says whether every target was met."""
    met = True
    for row in rows:
        print(row.__doc__, flush=True)
        for figure in row(sites):
            print(figure, flush=True)
            met &= not figure.missed
        print(load_note())
    return met


def main():
    arguments = parse_arguments()
    with ExitStack() as started:
        folder = arguments.keep or Path(started.enter_context(tempfile.TemporaryDirectory()))

        @cache
        def sites(size):
            site = Site(folder.resolve() / str(size), size, with_worker=size == SIZE)
            if not arguments.keep:
                started.callback(site.stop)
            site.check_totals()
            return site

        try:
            return 0 if measure([ROWS[name] for name in arguments.rows or ROWS], sites) else 1
        except Unavailable as needed:
            return f"The benchmark needs {needed}"


sys.exit(main())
