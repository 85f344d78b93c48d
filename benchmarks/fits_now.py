"""Does "fits now" agree with the real scheduler?

    python -m benchmarks.fits_now [--fleets 300] [--first-seed 0]

Each seed makes a fleet on a real control plane, and two requests: pods that wait behind a scheduling gate,
and a launch. gpufleet says whether each fits, and then the scheduler is let at it.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

from gpufleet.storage import Folders
from tests.lab.cluster import Cluster
from tests.lab.scheduling import Trial

QUESTIONS = {"pod": "pending pods", "launch": "a launch's best candidate", "ruled out": "a launch ruled out"}


def verdicts(seeds):
    folder = Path(tempfile.mkdtemp(prefix="gpufleet-lab-"))
    cluster = Cluster(folder)
    try:
        cluster.start()
        for seed in seeds:
            for verdict in Trial(cluster, "default", Folders(folder, folder), seed).run():
                if verdict.we_say != verdict.scheduled:
                    print(f"seed {seed} disagrees: {verdict}", flush=True)
                yield verdict
    finally:
        cluster.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fleets", type=int, default=300)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    found = list(verdicts(range(options.first_seed, options.first_seed + options.fleets)))
    scheduled = Counter((one.question, one.scheduled) for one in found)
    wrong = Counter(one.question for one in found if one.we_say != one.scheduled)
    for question, title in QUESTIONS.items():
        counts = f"{scheduled[question, True]} scheduled, {scheduled[question, False]} not"
        print(f"{title}: {counts}; {wrong[question]} disagree")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
