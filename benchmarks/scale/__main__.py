"""gpufleet beside kubectl, k9s and a bare download, on real clusters of up to 50,000 pods."""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from benchmarks.scale.figures import Comparison, load_note
from benchmarks.scale.rows import ROWS, SIZE
from benchmarks.scale.site import GPUFLEET, Site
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
    parser.add_argument(
        "--against", metavar="PROGRAM", help="compare with another installed gpufleet, such as a release's"
    )
    parser.add_argument("--turns", type=int, default=3, help="how often each runs a row, with --against")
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


def compare(rows, sites, other, turns):
    """The programs take turns at going first. Says whether no figure is worse than the other's."""
    print(f"{'':60}{'other':>9}{'this':>9}{'ratio':>7}{'':13}each turn: other | this")
    as_good = True
    for row in rows:
        print(row.__doc__, flush=True)
        if row is ROWS["watcher"] and not sites(SIZE).use(other).has_command("watch"):
            print("  not compared: the other has no such command")
            continue
        runs = {other: [], GPUFLEET: []}
        for turn in range(turns):
            for program in list(runs)[:: -1 if turn % 2 else 1]:
                runs[program].append(list(row(lambda size, it=program: sites(size).use(it))))
        for theirs, ours in zip(*(zip(*figures, strict=True) for figures in runs.values()), strict=True):
            print(comparison := Comparison(theirs, ours), flush=True)
            as_good &= not comparison.is_worse
        print(load_note())
    return as_good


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

        rows = [ROWS[name] for name in arguments.rows or ROWS]
        try:
            if arguments.against:
                return 0 if compare(rows, sites, arguments.against, arguments.turns) else 1
            return 0 if measure(rows, sites) else 1
        except Unavailable as needed:
            return f"The benchmark needs {needed}"


sys.exit(main())
