"""What `describe` tells about a simulated machine or run."""

import shlex

from gpufleet.providers.demo.records import CARD_FAULT, NODE_SILENT, moment, restarts
from gpufleet.providers.demo.world import BOOT_SECONDS, Machine, Run
from gpufleet.sdk import Details, Event, Fact

_SIMULATED = Fact(label="Source", value="simulated")


def of_machine(machine: Machine, now: float) -> Details:
    ready_at = machine.created_at + BOOT_SECONDS
    fault_at = None if machine.faulty_card is None else now - now % 3600 - 1020
    events = [
        _event(machine.created_at, "Created", f"{machine.gpus} x {machine.model}"),
        _event(ready_at if ready_at <= now else None, "Ready", "The machine has booted"),
        _event(fault_at, "GpuFault", f"GPU {machine.faulty_card}: {CARD_FAULT}", warning=True),
        _event(machine.down_since, "NotReady", NODE_SILENT, warning=True),
        _event(machine.stopped_at, "Stopped", "Its disk is kept"),
    ]
    return Details(facts=[_SIMULATED], events=[event for event in events if event.at])


def of_run(run: Run, now: float) -> Details:
    status = run.status(now)
    events = [_event(run.created_at, "Created", f"Submitted by {run.owner}")]
    events += [
        _event(run.started_at, "Scheduled", f"Rank {rank} was assigned to {seat.machine}")
        for rank, seat in enumerate(run.seats)
    ]
    if status == "queued":
        tries = int(now - run.created_at) // 60 + 1
        events.append(_event(now, "FailedScheduling", "Not enough free GPUs", warning=True, count=tries))
    elif status in ("succeeded", "failed"):
        message = "Its lease ended" if run.outlasts_lease else f"Exit code {run.exit_code}"
        events.append(_event(run.ends_at, "Finished", message, warning=status == "failed"))
    elif count := restarts(run, now):
        events.append(_event(now, "BackOff", "Restarting the failed container", warning=True, count=count))
    command = [Fact(label="Command", value=shlex.join(run.command))] if run.command else []
    return Details(facts=[_SIMULATED, *command], events=events)


def _event(at: float | None, reason: str, message: str, *, warning: bool = False, count: int = 1) -> Event:
    return Event(at=moment(at), reason=reason, message=message, warning=warning, count=count)
