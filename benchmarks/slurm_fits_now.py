"""Does "fits now" agree with a real Slurm's scheduler?

    python -m benchmarks.slurm_fits_now [--cases 200] [--first-seed 0]

It takes root. Each seed makes a scene of two users' jobs, drains, reservations and closed partitions, and a
task. gpufleet says whether the task fits now. It is then submitted, and has two backfill rounds to start in.
"""

import argparse
import random
import secrets
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from gpufleet.deadline import Deadline
from gpufleet.errors import Rejected
from gpufleet.model import ProviderState, Snapshot, Task
from gpufleet.providers.slurm import SlurmSettings
from gpufleet.providers.slurm.provider import SlurmProvider
from gpufleet.storage import Folders
from gpufleet.tasks.policy import Policy
from gpufleet.tasks.ranking import rank
from gpufleet.tasks.request import LaunchRequest
from tests.lab.slurm import NODES, Slurm
from tests.support.waiting import wait_for

LABS = 4  # They mostly wait.


def set_scene(lab, dice):
    """Only jobs that start at once stay, so that no priority decides."""
    for _ in range(dice.randint(2, 9)):
        shapes = [
            *[f"--gres=gpu:{dice.randint(1, 5)} -c {dice.choice((1, 2, 8, 14))}"] * 4,
            f"--gres=gpu:h100:{dice.randint(1, 4)} -N2",
            f"--gpus={dice.randint(2, 9)}",
            f"-c {dice.choice((16, 28, 30, 32))}",
            f"--mem={dice.choice((128, 240, 256))}G",
            dice.choice(("--exclusive", "--exclusive=user --gres=gpu:1")),
            f"--gres=shard:{dice.randint(1, 4)}" if lab.has_shards else "-c 1",
        ]
        options = f"{dice.choice(shapes)} -q {dice.choice(('normal',) * 5 + ('small',))} --immediate=1"
        allocate = f"salloc --no-shell -t 60 {options}"
        lab.attempt(allocate, dice.choice(("ana", "ben", "ben")))
    nodes = dice.sample(list(NODES), 3)
    reserve = "scontrol create reservation Duration=300 Flags=IGNORE_JOBS"
    for chance, command in (
        (0.2, f"scontrol update NodeName={nodes[0]} State=DRAIN Reason=x"),
        (0.25, f"{reserve} StartTime=now Nodes={nodes[1]} Users={dice.choice(('ana', 'ben'))}"),
        (
            0.25,
            f"{reserve},MAINT StartTime={dice.choice(('now', 'now+30minutes'))} Nodes={nodes[2]} Users=root",
        ),
        (0.1, f"scontrol update PartitionName={dice.choice(('main', 'short'))} State=DOWN"),
        (0.1, "scontrol update PartitionName=main AllowAccounts=teaching"),
    ):
        if dice.random() < chance:
            lab.run(command)


def clear_scene(lab):
    lab.cancel_all()
    lab.run(
        "for name in $(scontrol -o show reservation | sed -n 's/^ReservationName=\\([^ ]*\\).*/\\1/p'); do "
        "scontrol delete ReservationName=$name; done; scontrol update PartitionName=short State=UP; "
        "scontrol update PartitionName=main State=UP AllowAccounts=ALL; "
        "sinfo -hN -t drain -o %N | sort -u | xargs -I NODE scontrol update NodeName=NODE State=UNDRAIN"
    )
    lab.await_nodes()  # One that is undrained is "not responding" until it has been pinged.


def new_task(dice):
    model = dice.choice(("H100", "H100", "A100", None))
    return Task(
        name="trial",
        gpu_model=model,
        gpus=dice.choice((1, 1, 2, 3, 4) if model == "A100" else (1, 1, 2, 3, 4, 6, 8)),
        nodes=2 if model == "H100" and dice.random() < 0.3 else 1,
        cpus=dice.choice((None, None, 4, 16, 30)),
        memory_gib=dice.choice((None, None, 8, 100, 200)),
        lease_seconds=dice.choice((None, 600, 3600)),
        config={"slurm": {"qos": "small"}} if dice.random() < 0.15 else {},
        command=("sleep", "600"),
    )


def starts(lab, job):
    def rounds():
        return int(lab.run("sdiag | sed -n '/^Backfilling/,$ s/.*Total cycles: *//p' | head -n 1"))

    def is_running():
        return lab.run(f"squeue -h -j {job} -o %T") == "RUNNING"

    first = rounds()
    # Backfill does not run for a queue that the main scheduler has ruled out.
    wait_for(lambda: is_running() or rounds() > first or lab.run(f"squeue -h -j {job} -o %r") != "None")
    limit = Deadline(2.5)
    while not is_running() and limit.wait(0.2):
        pass
    return is_running()


def trial(lab, provider, seed):
    """What gpufleet said, and whether the job started."""
    dice = random.Random(seed)
    set_scene(lab, dice)
    task, listed = new_task(dice), provider.inventory(Deadline(60))
    state = ProviderState(name="hpc", type="slurm", status="ok", can_launch=True, pools=listed.pools)
    snapshot = Snapshot(taken_at=listed.nodes[0].created_at, providers=[state], nodes=listed.nodes)

    def plan(task, offer):
        return provider.plan(task, offer, secrets.token_hex(6))

    if best := next(iter(rank(LaunchRequest(tasks=(task,)), snapshot, Policy(), plan).candidates), None):
        try:
            started = starts(lab, provider.submit(plan(task, best.offer), Deadline(60)).key)
        except Rejected:
            started = False
        return best.outlook, started
    gres = ":".join(filter(None, ("gpu", task.gpu_model and task.gpu_model.lower(), str(task.gpus))))
    options = f"-N{task.nodes} --gres={gres} -q {task.config.get('slurm', {}).get('qos', 'normal')} -t 10"
    options += f" -c {task.cpus or 1} --mem={task.memory_gib or 1}G"
    jobs = (
        lab.attempt(f"sbatch --parsable -p {it.name} {options} --wrap 'sleep 600'", "ana")
        for it in listed.pools
    )
    return "ruled out", any(starts(lab, it.stdout.strip()) for it in jobs if it.returncode == 0)


def trials(seeds):
    lab, found = Slurm(Path(tempfile.mkdtemp(prefix="gpufleet-slurm-", dir="/tmp"))), []
    try:
        lab.start(accounting=True)
        settings = SlurmSettings(host="ana", ssh_config=lab.write_ssh_config(lab.folder / "ssh_config"))
        with closing(
            SlurmProvider("hpc", settings, Folders(lab.folder / "own", lab.folder / "own"))
        ) as provider:
            for seed in seeds:
                found.append(verdict := trial(lab, provider, seed))
                if (verdict[0] == "now") != verdict[1]:
                    print(f"seed {seed} disagrees: {verdict}\n{lab.run(_SCENE)}", flush=True)
                clear_scene(lab)
    finally:
        lab.stop()
    return found


_SCENE = "squeue -O JobID,UserName,Partition,Reason:30,NodeList,tres-alloc:90; scontrol -o show reservation"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.cases)
    with ThreadPoolExecutor() as pool:
        found = Counter(
            it for some in pool.map(trials, (seeds[at::LABS] for at in range(LABS))) for it in some
        )
    for (outlook, started), count in sorted(found.items()):
        print(f"{outlook}, and it {'started' if started else 'did not start'}: {count}")
    return int(any((outlook == "now") != started for outlook, started in found))


if __name__ == "__main__":
    sys.exit(main())
