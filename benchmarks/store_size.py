"""How large is the store of 8,000 cards after 13 months, and how long does a month's report take?

    python -m benchmarks.store_size [--store URL]

The method is in docs/development/measurements.md.
"""

import argparse
import os
import random
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.scale.figures import Figure, load_note
from benchmarks.scale.programs import seconds_to_run
from gpufleet.fleet.store.shared import events, loads, usage
from gpufleet.fleet.store.shared.database import SharedDatabase
from gpufleet.fleet.team.timeline import event_about
from gpufleet.secret import Secret
from tests.support.command import COMMAND, write_config
from tests.support.rows import history, job, node

DAYS, NODES, OWNERS, PROJECTS_EACH = 397, 1000, 300, 3
JOBS_AT_ONCE, JOBS_A_DAY, FAILURES_A_DAY = 3000, 12_000, 300
MODELS = ("H100-SXM", "H200", "A100-SXM", "L40S")
KEYS = ("owner", "namespace", "provider", "model", "label:project")


def holder_of_a_job(dice, day):
    """Each owner's projects are replaced every month."""
    owner = dice.randrange(OWNERS)
    project = f"project-{owner}-{dice.randrange(PROJECTS_EACH)}-{day // 30}"
    labels = (("app.kubernetes.io/name", "trainer"), ("project", project), ("team", f"team-{owner % 40}"))
    where = (f"user-{owner}", f"team-{owner % 40}", labels)
    return usage.Holder("kubernetes in 0123456789ab", "prod", dice.choice(MODELS), "held", *where)


def seed_a_day(sql, dice, day, starts, *, is_recent):
    tally, rate = usage.Tally(), usage.Rate(8 / 3, 6.1, 0.7, 0, 190.3, 8 / 3)
    lasting = usage.DAY * JOBS_AT_ONCE / JOBS_A_DAY
    for number in range(JOBS_A_DAY):
        begins = starts + usage.DAY * number / JOBS_A_DAY if is_recent else starts
        tally.add(holder_of_a_job(dice, day), rate, begins, begins + (lasting if is_recent else usage.HOUR))
    tally.write(sql)
    filed = []
    for number in range(FAILURES_A_DAY + 2 * JOBS_A_DAY * (day > DAYS - 8)):
        name, at = f"train-{day}-{number}", datetime.fromtimestamp(starts + number * 3, UTC)
        row = job(
            name, [node(f"node-{number % NODES}", used=8)], owner="user-1", image="example/trainer:1.2.3"
        )
        event = event_about(row, "job-failed", "It failed after 3h12m: exit code 1", at)
        filed.append(
            events.Filed(event, name, name, "kubernetes", "notable" if number < FAILURES_A_DAY else "routine")
        )
    events.add(sql, filed)
    usage.put_span(sql, str(day), usage.Span(starts, starts + usage.DAY, 1))
    now = datetime.fromtimestamp(starts + usage.DAY, UTC)
    usage.forget_old(sql, now)
    events.forget_old(sql, now)


def seed(database):
    dice, now = random.Random(1), datetime.now(UTC)
    first = (now - timedelta(days=DAYS)).timestamp() // usage.DAY * usage.DAY
    for day in range(DAYS):
        starts = first + day * usage.DAY
        database.write(partial(seed_a_day, dice=dice, day=day, starts=starts, is_recent=day >= DAYS - 35))
    past = history([dice.randrange(100) for _ in range(288)])
    nodes = [(str(it), node(str(it))) for it in range(NODES)]
    database.write(lambda sql: loads.trade(sql, nodes, lambda card, stored: past, now))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--store", metavar="URL", help="an empty PostgreSQL database")
    url = parser.parse_args().store
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        seed(database := SharedDatabase(Secret(url) if url else folder, private=False))
        if url:
            size = database.read(lambda sql: sql.run("SELECT pg_database_size(current_database())")[0][0], 0)
        else:
            size = (folder / "store.db").stat().st_size
        write_config(
            folder, {"prod": {"type": "ssh", "hosts": ["unused.invalid"]}}, team={"store": url or name}
        )
        figures, environment = (
            [Figure("size", size / 1e6, "MB", at_most=500)],
            {"HOME": name, "PATH": os.defpath},
        )
        for key in KEYS:
            times = [seconds_to_run([*COMMAND, "usage", "--group-by", key], environment) for _ in range(5)]
            figures.append(Figure(f"usage --group-by {key}, whole process", median(times), "s", at_most=2))
    print(*figures, load_note(), sep="\n")
    sys.exit(any(it.missed for it in figures))


if __name__ == "__main__":
    main()
