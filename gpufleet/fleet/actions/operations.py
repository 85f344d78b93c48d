"""Carrying out confirmed actions. Commands, keys and reapers all go through one queue for each account."""

import os
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import wait
from datetime import datetime
from functools import partial
from typing import Literal

from msgspec.structs import replace

from gpufleet.deadline import Deadline
from gpufleet.fleet.actions.account_queue import AccountQueue
from gpufleet.fleet.actions.confirmation import Outcome, tally
from gpufleet.fleet.actions.operation import Operation
from gpufleet.fleet.actions.teardown import Teardowns, machines_still_billing, new_entry, require_standing
from gpufleet.fleet.collect.collector import Collector
from gpufleet.fleet.notices import Notifier
from gpufleet.fleet.store.entries import Lease, Process, Teardown, TeardownCause
from gpufleet.fleet.store.journal import Journal
from gpufleet.fleet.team.sharing import Sharing
from gpufleet.fleet.team.timeline import Timeline
from gpufleet.model import Node, Target
from gpufleet.sdk.actions import ActionSpec, Progress

REPORT_EVERY_SECONDS = 0.25


class Operations:
    def __init__(
        self, collector: Collector, journal: Journal, sharing: Sharing, timeline: Timeline, notifier: Notifier
    ) -> None:
        self._collector, self._sharing, self._timeline = collector, sharing, timeline
        self._teardowns = Teardowns(journal, sharing, notifier, collector.clock)
        self._queues: dict[object, AccountQueue] = {}
        self._lock = threading.Lock()
        self.withdraw = self._teardowns.withdraw

    def new(
        self,
        spec: ActionSpec,
        target: Target,
        deadline: Deadline,
        cause: TeardownCause | Literal["idle"] = "user",
        lease: Lease | None = None,
        resumes: Teardown | None = None,
        why: str = "",
    ) -> Operation:
        """It does nothing until it is submitted. `resumes` is an unconfirmed teardown to send again."""
        source, now = self._collector.sources[target.provider], self._collector.clock()
        operation = Operation(spec, target, source, deadline, lease=lease, why=why)
        operation.on_end = partial(self._note, operation, resumes.id if resumes else os.urandom(8).hex(), now)
        if lease and (lease.carried or target.carries_lease):
            operation.before_sending = partial(require_standing, source, target, lease)
        if cause == "idle":  # Its rule is its own reminder.
            operation.is_withdrawn = lambda: True
        if spec.removes:
            entry = new_entry(spec, target, source, "lease" if cause == "idle" else cause, now)
            entry = replace(entry, actor=self._sharing.user, for_idleness=cause == "idle")
            if resumes:
                entry = replace(resumes, process=Process.current(), renewed_at=now)
            elif lease:  # Any account that has held it can then prove it gone.
                entry = replace(entry, held_by=tuple(set(lease.accounts) - {entry.account}))
            operation.entry, operation.notes = entry, machines_still_billing(source, target)
            if operation.notes:  # A job on a rented machine has that machine's name.
                operation.gone = f"The job {target.name} is gone."
            if spec.name not in target.actions:  # It is terminating, so it is only followed.
                operation.due, operation.asked, operation.accepted = False, True, True
        return operation

    def submit(self, operations: Sequence[Operation]) -> None:
        """It returns at once. Each operation's `outcome` follows."""
        self._teardowns.record_intents([it for it in operations if it.entry and not it.entry.renewed_at])
        self._teardowns.call_off([it for it in operations if it.spec.leads_to and not it.entry])
        for operation in (it for it in operations if it.entry and not it.lease):  # A kill must leave a trace.
            operation.on_end(Outcome(operation.target.name, "unconfirmed", "Its teardown was ordered."))
        batches: dict[AccountQueue, list[Operation]] = {}
        sizes: dict[tuple[str, str], int] = {}
        for operation in operations:
            source, spec = operation.source, operation.spec
            if isinstance(operation.target, Node):
                if (source.name, spec.name) not in sizes:
                    sizes[source.name, spec.name] = source.batch_size(spec)
                operation.batch_size = sizes[source.name, spec.name]
            account = source.scope[1:] if source.scope else source.name
            with self._lock:
                queue = self._queues.get(account) or self._queues.setdefault(
                    account, AccountQueue(self._teardowns)
                )
            batches.setdefault(queue, []).append(operation)
        for queue, batch in batches.items():
            queue.submit(batch)

    def outcomes(self, operations: Sequence[Operation], progress: Progress) -> list[Outcome]:
        """Waits for them. For several, `progress` is told how many have got how far."""
        while wait([it.outcome for it in operations], REPORT_EVERY_SECONDS).not_done:
            if len(operations) > 1:
                states = Counter(map(_state, operations))
                left = states["unasked"] + states["unconfirmed"] / 10  # Asking is what takes the time.
                progress(tally(states), 1 - left / len(operations))
        for source in {operation.source for operation in operations}:
            source.rows_wanted.set()
        return [operation.outcome.result() for operation in operations]

    def _note(self, operation: Operation, identity: str, at: datetime, outcome: Outcome) -> None:
        if operation.lease and not operation.asked and outcome.state != "gone":
            return
        reason = operation.particulars.reason and f"Reason: {operation.particulars.reason}"
        message = " ".join(filter(None, (operation.why and f"{operation.why}.", outcome.message, reason)))
        self._timeline.note(operation.spec.command, operation.target, message, identity, at)
        if operation.spec.name == "start":
            self._sharing.note_activity(operation.target)


def _state(operation: Operation) -> str:
    if operation.outcome.done():
        return operation.outcome.result().state
    return "unconfirmed" if operation.asked else "unasked"
