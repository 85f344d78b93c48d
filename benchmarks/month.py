"""Does `usage` add up to what a simulated fleet really used, with restarts, gaps and two recorders?

    python -m benchmarks.month [--days 30] [--seed 1] [--store URL]

The method is in docs/development/measurements.md.
"""

import argparse
import random
import sys
import tempfile
from collections import defaultdict
from datetime import UTC, datetime
from itertools import count, pairwise
from pathlib import Path
from typing import NamedTuple

from gpufleet.config import Config, Team
from gpufleet.errors import FleetError
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Inventory, Pool
from gpufleet.plugins import Chosen
from gpufleet.sdk.plugin import Settings
from gpufleet.sdk.protocols import Provider
from gpufleet.secret import Secret
from gpufleet.storage import Folders
from tests.support.rows import job, node

HOUR, DAY = 3600, 86_400
START = datetime(2026, 3, 1, tzinfo=UTC).timestamp()
ROUND_SECONDS = 60  # the longest that a recorder pauses
OWNERS = ("ana", "bo", "chen", "dara")
PLACES = {"cluster": 6, "cloud": 4}  # nodes, and machines rented at once
TOLERANCE = 0.01


class Spell(NamedTuple):
    """A time in which nothing changes on one machine."""

    machine: str
    starts: float
    ends: float
    owner: str | None
    held: int  # of its 8 cards
    per_hour: float


def spells_of(kind, place, dice, ends):
    """Prices rise by half in the middle of the period."""
    at = START
    for number in count():
        length, owner = dice.uniform(600, 10 * HOUR), dice.choice([*OWNERS, None])
        price = (16 if kind == "cluster" else dice.uniform(10, 40)) * (1.5 if at > (START + ends) / 2 else 1)
        if kind == "cluster":
            yield Spell(
                f"node-{place}", at, at + length, owner, dice.choice([1, 4, 8]) if owner else 0, price
            )
        elif owner:
            yield Spell(f"vm-{place}-{number}", at, at + length, owner, 8, price)
        if (at := at + length) > ends:
            return


def outages(dice, ends, *, every, lasting):
    at, found = START, []
    while (at := at + dice.expovariate(1 / every)) < ends:
        found.append((at, at := at + dice.choice(lasting)))
    return found


def is_within(periods, at):
    return any(starts <= at < ends for starts, ends in periods)


class World:
    def __init__(self, days, seed):
        self.dice, self.now, self.ends = random.Random(seed), START, START + days * DAY
        self.spells = {
            kind: [it for place in range(places) for it in spells_of(kind, place, self.dice, self.ends)]
            for kind, places in PLACES.items()
        }
        self.outages = {it: outages(self.dice, self.ends, every=DAY, lasting=[120, HOUR]) for it in PLACES}
        self.observed = {it: [] for it in PLACES}  # between two good listings of one running recorder

    def clock(self):
        return datetime.fromtimestamp(self.now, UTC)

    def truth(self):
        """GPU-hours and dollars by owner, and the share of the time that was observed."""
        sums, watched = defaultdict(lambda: [0.0, 0.0]), 0
        for kind, spells in self.spells.items():
            periods = merged(self.observed[kind])
            watched += sum(ends - starts for starts, ends in periods)
            for it in spells:
                hours = (
                    sum(max(0, min(ends, it.ends) - max(starts, it.starts)) for starts, ends in periods)
                    / HOUR
                )
                for name, cards in ((it.owner, it.held), ("(not held)", 8 - it.held)):
                    if cards:
                        sums[name][0] += cards * hours
                        sums[name][1] += cards / 8 * it.per_hour * hours
        return sums, watched / len(PLACES) / (self.ends - START)


def merged(periods):
    joined = []
    for starts, ends in sorted(periods):
        if joined and starts <= joined[-1][1]:
            joined[-1][1] = max(joined[-1][1], ends)
        else:
            joined.append([starts, ends])
    return joined


class Simulated(Provider):
    def __init__(self, world, kind, name):
        self._world, self._kind, self.name = world, kind, name

    def account(self):
        return self._kind

    def inventory(self, deadline):
        world, is_rented, nodes, jobs = self._world, self._kind == "cloud", [], []
        if is_within(world.outages[self._kind], world.now):
            raise FleetError("It is down")
        for it in (it for it in world.spells[self._kind] if it.starts <= world.now < it.ends):
            holder = f"job-{it.machine}-{it.starts:.0f}" if it.owner and not is_rented else None
            more = {"rented": True, "owner": it.owner} if is_rented else {"holder": holder}
            cards = {"used": it.held, "free": 8 - it.held, "cost_per_hour": it.per_hour}
            nodes.append(node(it.machine, provider=self.name, **cards, **more))
            jobs += [job(holder, nodes[-1:], self.name, owner=it.owner)] if holder else []
        return Inventory(nodes=nodes, jobs=jobs, pools=[Pool(payment="rented")] if is_rented else [])


class Recorder:
    """One user's gpufleet, with names of its own for the providers. It is restarted, and off for hours."""

    def __init__(self, world, user, folder, store):
        self._world, self._user, self._folder, self._store = world, user, folder / user, store
        self._off = outages(world.dice, world.ends, every=10 * HOUR, lasting=[ROUND_SECONDS, 900, 9 * HOUR])
        self._fleet, self._listed_at, self.starts = None, {}, 0

    def open(self):
        providers = [Simulated(self._world, kind, f"{self._user}-{kind}") for kind in PLACES]
        chosen = [Chosen(it.name, it.account(), None, Settings(), lambda _, it=it: it) for it in providers]
        config, folders = (
            Config(team=Team(user=self._user), store=self._store),
            Folders(self._folder, self._folder),
        )
        return Fleet(chosen, config, folders, limited=True, clock=self._world.clock)

    def close(self):
        if self._fleet:
            self._fleet.close()
        self._fleet, self._listed_at = None, {}

    def round(self):
        world = self._world
        if is_within(self._off, world.now):
            self.close()
            return
        if self._fleet is None:
            self._fleet, self.starts = self.open(), self.starts + 1
        self._fleet.recorder.record(self._fleet.collect(120))
        readable = [kind for kind in PLACES if not is_within(world.outages[kind], world.now)]
        for kind in self._listed_at.keys() & readable:
            world.observed[kind].append((self._listed_at[kind], world.now))
        self._listed_at = dict.fromkeys(readable, world.now)


def simulate(days, seed, folder, store):
    """Lines to print, and the largest error."""
    world = World(days, seed)
    recorders = [Recorder(world, user, folder, store) for user in ("first", "second")]
    for starts, ends in pairwise(range(int(START), int(world.ends) + 1, ROUND_SECONDS // 2)):
        world.now = world.dice.uniform(starts, ends)
        recorders[starts // (ROUND_SECONDS // 2) % 2].round()
    world.now = world.ends
    for recorder in recorders:
        recorder.close()
    with recorders[0].open() as fleet:
        report = fleet.past.usage("owner", datetime.fromtimestamp(START, UTC), world.clock())
    (truth, coverage), found = world.truth(), {it.name: (it.gpu_hours, it.cost) for it in report.groups}
    for table in (truth, found):
        table["all"] = [sum(column) for column in zip(*table.values(), strict=True)]
    lines, worst = [f"{sum(it.starts for it in recorders)} starts of a recorder"], 0
    figures = [("coverage", report.coverage * 100, coverage * 100)]
    for name in sorted({*truth, *found}):
        figures += zip((f"{name}, GPU-hours", f"{name}, dollars"), found[name], truth[name], strict=True)
    for what, ours, true in figures:
        worst = max(worst, abs(ours / true - 1))
        lines.append(f"{what:24}{ours:12,.1f} against {true:12,.1f}{ours / true - 1:+9.3%}")
    return lines, worst


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--days", type=float, default=30)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--store", type=Secret, metavar="URL", help="an empty PostgreSQL database")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        lines, worst = simulate(options.days, options.seed, Path(folder), options.store or Path(folder))
    print(*lines, f"The largest error is {worst:.3%}.", sep="\n")
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
