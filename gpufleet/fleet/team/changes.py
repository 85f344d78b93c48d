"""What is worth an event, between a row as it was last recorded and as it is now."""

from datetime import datetime
from typing import Literal, NamedTuple

from gpufleet.model import Job, Node, Target, Termination
from gpufleet.model.record import per_record
from gpufleet.text import describe_gpus
from gpufleet.units import brief_duration, dollars

GONE = "gone"
SPEND_JUMP_SHARE, SPEND_JUMP_DOLLARS = 0.25, 10


class Change(NamedTuple):
    kind: str
    message: str
    at: datetime | None = None  # where its source says when
    unless: tuple[str, ...] = ()  # an action of these kinds has told it already
    importance: Literal["notable", "routine"] = "notable"


@per_record
def state_of(row: Target) -> str:
    if isinstance(row, Node) and row.interruption:
        return f"{row.status} interrupted"
    if isinstance(row, Node):
        return f"{row.status} faulty" if row.fault or any(it.fault for it in row.cards or ()) else row.status
    text = "\n".join(filter(None, [row.reason, row.raw_status, *[it.raw_status for it in row.replicas]]))
    return f"{row.status} oom" if "OOMKilled" in text or "out of memory" in text else row.status


def change_of(row: Target, before: str | None) -> Change | None:
    """`before` is its earlier `state_of`, or None if it is new."""
    return _of_node(row, before) if isinstance(row, Node) else _of_job(row, before or "")


def end_of(termination: Termination) -> Change:
    message, at = f"{termination.cause.rstrip('.')}.", termination.node.status_since
    return (
        Change("interrupted", message, at)
        if termination.interrupted
        else Change("node-gone", message, at, ("down",))
    )


def departure(before: str, *, is_node: bool) -> Change | None:
    if is_node:
        return Change("node-gone", "It is gone.", unless=("down",))
    if before.split()[0] in ("succeeded", "failed"):
        return None
    return Change("job-gone", f"It was removed while {before.split()[0]}.", None, ("down",), "routine")


def is_a_jump(before: float, now: float) -> bool:
    return now - before >= max(SPEND_JUMP_DOLLARS, SPEND_JUMP_SHARE * before)


def _of_node(node: Node, before: str | None) -> Change | None:
    if node.interruption and "interrupted" not in (before or ""):
        return Change(
            "interrupted",
            f"{node.interruption.rstrip('.')}.",
            node.status_since,
            ("start",) * (before == "stopped"),
        )
    if before is None:
        gpus = "? GPUs" if node.cards is None else describe_gpus(len(node.cards), node.gpu_model)
        price = f" at {dollars(node.cost_per_hour)}/h" if node.cost_per_hour else ""
        return Change("node-added", f"It appeared, with {gpus}{price}.", node.created_at)
    was, faulty = before.split()[0], "faulty" in state_of(node)
    if (node.status == "down" and was != "down") or (faulty and "faulty" not in before):
        fault = node.fault or next((it.fault for it in node.cards or () if it.fault), None) or node.reason
        what = "It went down" if node.status == "down" else "It has a fault"
        return Change("node-failed", f"{what}: {fault}" if fault else f"{what}.")
    if node.status in ("ready", "cordoned") and not faulty and (was == "down" or "faulty" in before):
        return Change("node-recovered", "It is well again.")
    if node.status != was and (node.status in ("cordoned", "stopped") or was in ("cordoned", "stopped")):
        reason = f": {node.reason}" if node.status == "cordoned" and node.reason else "."
        actions = ("cordon", "uncordon", "drain", "stop", "start", "down")
        return Change("node-changed", f"It is now {node.status}{reason}", unless=actions)
    return None


def _of_job(job: Job, before: str) -> Change | None:
    was = before.partition(" ")[0]
    if "oom" in state_of(job) and "oom" not in before:
        return Change("job-oom", "It was killed for lack of memory.", job.finished_at)
    if job.status == was:
        return None
    ran = job.finished_at and job.started_at and (job.finished_at - job.started_at).total_seconds()
    after = f" after {brief_duration(ran)}" if isinstance(ran, float) else ""
    if job.status == "failed":
        cause = job.reason or (job.exit_code and f"exit code {job.exit_code}")
        return Change("job-failed", f"It failed{after}" + (f": {cause}" if cause else "."), job.finished_at)
    if job.status == "succeeded":
        return Change("job-succeeded", f"It succeeded{after}.", job.finished_at, importance="routine")
    if job.status == "running" and was != "unknown":
        gpus = f" on {describe_gpus(job.gpus, job.gpu_model)}" if job.gpus else ""
        return Change("job-started", f"It started{gpus}.", job.started_at, importance="routine")
    return None
