"""How much longer than the bare sinfo and squeue does `--once` take on a large Slurm?

    python -m benchmarks.slurm_scale [--nodes 1000] [--jobs 10000] [--turns 9] [--keep DIR]

It takes root. The nodes never finish powering up, so their jobs hold GPUs and need no slurmd.
"""

import argparse
import compileall
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpufleet.providers.slurm.records import JOB_COLUMNS, NODE_COLUMNS, format_of
from tests.lab.slurm import MARKER, USERS, Slurm
from tests.support.requirements import REPOSITORY
from tests.support.waiting import wait_for

TARGET_SECONDS = 1
# Only the fields that any reader needs, and not the further ones that gpufleet asks for.
BARE = (
    f"sinfo -h -a -N -O '{format_of(','.join(NODE_COLUMNS.split(',')[:10]), '|')}'; "
    f"squeue -h -a -t all -O '{format_of(','.join(JOB_COLUMNS.split(',')[:26]), '|')}'"
)
COMMANDS = {
    "sinfo and squeue": BARE,
    **{
        f"gpufleet {flags}": f"{sys.executable} -m gpufleet --provider slurm {flags}"
        for flags in ("--once", "--once --view nodes", "--once --view jobs", "--once --format json")
    },
}


def seed(lab, nodes, jobs):
    names = f"big-[0001-{nodes:04}]"
    lab.configure(
        *("SuspendProgram=/bin/true", "ResumeProgram=/bin/true", "SuspendTime=86400", "ResumeTimeout=60000"),
        *("ResumeRate=0", "SuspendExcNodes=h100-[1-2],a100-1,old-1", "PrivateData=cloud"),
        "SchedulerParameters=defer,sched_interval=10,bf_interval=600,default_queue_depth=10000",
        f"NodeName={names} State=CLOUD Port=7100 Gres=gpu:h100:8",
        f"PartitionName=big Nodes={names} DefaultTime=1-00:00:00 MaxTime=7-00:00:00 State=DOWN",
    )
    loop = f"for n in $(seq {jobs // len(USERS)}); do"
    submit = 'sbatch -Q -p big -J "train-$USER-$n" --gres=gpu:$((1 << n % 4)) --wrap "sleep 86400"'
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda user: lab.run(f"{loop} {submit} || exit; done", user), USERS))
    lab.run("scontrol update PartitionName=big State=UP")
    wait_for(lambda: lab.run("squeue -h -t pending -o %r | grep -c Resources || true") != "0", seconds=900)


def seconds(lab, command):
    began = time.monotonic()
    subprocess.run([*lab.entering("ana"), "sh", "-c", command], stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--accounting", action="store_true")
    parser.add_argument("--keep", type=Path, help="use the cluster in this folder, and leave it running")
    options = parser.parse_args()
    compileall.compile_dir(REPOSITORY / "gpufleet", quiet=1)  # as an installation is
    folder = options.keep or Path(tempfile.mkdtemp(prefix="gpufleet-slurm-", dir="/tmp"))
    lab = Slurm(folder, detached=bool(options.keep))
    try:
        if not (folder / MARKER).exists():
            folder.mkdir(exist_ok=True)
            lab.start(accounting=options.accounting)
            seed(lab, options.nodes, options.jobs)
        print(" ".join(lab.run("squeue -h -o %T | sort | uniq -c").split()))
        turns = [[seconds(lab, it) for it in COMMANDS.values()] for _ in range(options.turns + 1)][1:]
    finally:
        if not options.keep:
            lab.stop()
    medians = [statistics.median(times) for times in zip(*turns, strict=True)]
    for name, median in zip(COMMANDS, medians, strict=True):
        print(f"{name}: {median:.2f} s ({median - medians[0]:+.2f})")
    return int(medians[1] - medians[0] > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
