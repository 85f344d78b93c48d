"""A simulated site's rows as a Slurm cluster would list them."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpufleet.providers.demo.world import Run, World
from gpufleet.sdk import Hindrance, Inventory, Job, Node, Pool, Queue
from gpufleet.sdk.text import exact_duration

PARTITIONS = {"gpu": 2 * 86_400, "grace": 12 * 3600}  # with the longest time limit; the default first
ACCOUNT = "university"


def as_slurm(listed: Inventory, world: World, now: float) -> Inventory:
    partition_of = {machine.key: machine.partition or "" for machine in world.machines}
    nodes = [replace(node, pools=(partition_of[node.key],)) for node in listed.nodes]
    runs = world.runs_at(now)
    in_line = [run for run in runs if run.status(now) == "queued" and not run.held_for]
    return Inventory(
        nodes=nodes,
        jobs=[_job(job, run, in_line) for job, run in zip(listed.jobs, runs, strict=True)],
        pools=[Pool(name=name, queues=True, max_nodes=len(nodes)) for name in PARTITIONS],
        queues=[_partition(name, [node for node in nodes if name in node.pools]) for name in PARTITIONS],
    )


def _job(job: Job, run: Run, in_line: Sequence[Run]) -> Job:
    partition, hindrance = run.queue or next(iter(PARTITIONS)), None
    if run.held_for and job.status == "queued":
        hindrance = Hindrance(kind="admission", message=run.held_for, remedy="release")
    elif run in in_line:
        place = [it for it in in_line if it.queue == run.queue].index(run) + 1
        note = f"number {place} in the queue of {partition}"
        hindrance = Hindrance(kind="placement", message="it is next, once enough is free", note=note)
    tasks = f"tasks: {run.replicas} running, {run.tasks_waiting} queued ({run.replicas} at a time)"
    return replace(
        job,
        kind="Array" if run.tasks_waiting else "Job",
        reason=tasks if run.tasks_waiting and job.status == "running" else job.reason,
        namespace=ACCOUNT,
        queue=partition,
        labels={**job.labels, "partition": partition},
        image=run.image,
        hindrance=hindrance,
        demand=job.demand and replace(job.demand, spread=True),
        actions=job.actions | ({"release" if run.held_for else "hold"} if job.status == "queued" else set()),
    )


def _partition(name: str, nodes: Sequence[Node]) -> Queue:
    return Queue(
        name=name,
        kind="partition",
        label="partition",
        gpus_limit=sum(node.counts.total for node in nodes),
        gpus_used=sum(node.counts.used for node in nodes),
        note=f"up to {exact_duration(PARTITIONS[name])}",
    )
