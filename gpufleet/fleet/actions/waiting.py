"""Waiting for jobs to end."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, UsageError
from gpufleet.fleet.actions.log_keeper import LogKeeper
from gpufleet.fleet.collect.collector import Collector
from gpufleet.fleet.collect.listing import Listing
from gpufleet.fleet.notices import Notifier
from gpufleet.fleet.store import Store
from gpufleet.fleet.store.entries import Launch, is_same
from gpufleet.model import Job, Node, Target

CHECK_EVERY_SECONDS = 0.1
LISTED_WITHIN_SECONDS = 120  # of its launch
RELIST_EVERY_SECONDS = 1


class Ending(NamedTuple):
    name: str
    succeeded: bool
    exit_code: int | None = None
    reason: str | None = None

    @classmethod
    def of_job(cls, job: Job) -> "Ending":
        return cls(job.name, job.status == "succeeded", job.exit_code, job.reason)

    @classmethod
    def of_launch(cls, launch: Launch) -> "Ending":
        reason = launch.job_reason if launch.job_status else launch.error if launch.end_cause else _GONE
        return cls(launch.name, launch.job_status == "succeeded", launch.exit_code, reason)

    def __str__(self) -> str:
        if self.succeeded:
            return f"{self.name} succeeded."
        code = f"exit code {self.exit_code}" if self.exit_code else None
        causes = "; ".join(dict.fromkeys(filter(None, (code, self.reason))))
        return f"{self.name} failed: {causes}" if causes else f"{self.name} failed."


_GONE = "it went away before it was seen to end"


class Waiter:
    def __init__(self, collector: Collector, store: Store, log_keeper: LogKeeper, notifier: Notifier) -> None:
        self._collector, self._store, self._log_keeper, self._notifier = (
            collector,
            store,
            log_keeper,
            notifier,
        )
        self._starting_at: dict[str, datetime] = {}  # by machine, when its launch was last seen under way

    def recorded(self, name: str) -> list[Ending]:
        """Of a launch that has ended, and is no longer listed."""
        return [Ending.of_launch(launch) for launch in self._store.ended_launch(name)]

    def once_listed(self, provider: str, ids: Sequence[str], deadline: Deadline) -> list[Target]:
        """The rows of a launch that has just been made."""
        source = self._collector.sources[provider]
        with deadline.within(LISTED_WITHIN_SECONDS) as limit:
            while True:
                self._collector.list_all(limit, [source])
                rows = [row for it in ids if source.listing and (row := source.listing.find(it))]
                if len(rows) == len(ids):
                    return rows
                limit.sleep(RELIST_EVERY_SECONDS, f"{provider} to list the launch")

    def endings(self, targets: Sequence[Target], deadline: Deadline) -> Iterator[tuple[Target, Ending]]:
        """As they come. A provider that cannot be read is waited for: its job may well be running."""
        for target in targets:
            if isinstance(target, Node) and not target.rented:
                raise UsageError(f"{target.name!r} is a node", "Name a job on it.")
            self._collector.keep_rows_current(target.provider)
        self._log_keeper.watch()
        waiting = list(targets)
        while True:
            for target in waiting.copy():
                source = self._collector.sources[target.provider]
                if source.error:
                    self._notifier.warn_once(
                        f"{source.name} cannot be read, and is waited for: {source.error}"
                    )
                elif source.listing and (ending := self._ending(target, source.listing)):
                    waiting.remove(target)
                    yield target, ending
            if not waiting:
                return
            deadline.sleep(CHECK_EVERY_SECONDS, waiting[0].name)

    def _ending(self, target: Target, listing: Listing) -> Ending | None:
        row = listing.find(target.id)
        hosts = list(filter(None, map(listing.nodes.get, target.nodes))) if isinstance(target, Job) else []
        if row is None or not _is_same(row, target):
            machines = (target.id, *(target.nodes if isinstance(target, Job) else ()))
            if taken := [it for it in listing.inventory.terminations if it.node.id in machines]:
                known = self._from_journal(target)
                return known._replace(reason=taken[0].cause) if known.reason == _GONE else known
            is_unread = any(
                it.id in listing.inventory.jobs_unread_on and it.status != "stopped" for it in hosts
            )
            is_gone = row or (listing.is_complete(for_machines=isinstance(target, Node)) and not is_unread)
            if cause := next(filter(None, (it.interruption for it in hosts)), None):
                return Ending(target.name, False, reason=cause)
            return self._from_journal(target) if is_gone else None
        if (job := listing.launched_job(row)) and job.finished:
            return Ending.of_job(job)
        if stopped := [it for it in (row, *hosts) if isinstance(it, Node) and it.status == "stopped"]:
            return Ending(row.name, False, reason=stopped[0].interruption or "its machine is stopped")
        if (
            job
            or row.status != "ready"
            or row.id in listing.inventory.jobs_unread_on
            or self._is_starting(row, listing)
        ):
            return None
        match listing.jobs_on(row.id):
            case [job]:
                return Ending.of_job(job) if job.finished else None
            case []:
                raise FleetError(f"No job is on {row.name}")
            case jobs:
                names = ", ".join(job.id for job in jobs)
                raise UsageError(f"Several jobs are on {row.name}", f"Name one: {names}")

    def _from_journal(self, target: Target) -> Ending:
        """Another gpufleet may have seen it end, and then torn it down."""
        self._store.journal.reload()
        launches = [it for it in self._store.journal.entries(Launch) if it.launch_id == target.launch_id]
        own = [it for it in launches if target.provider + it.path == target.id] or launches
        return Ending.of_launch(own[0]) if own else Ending(target.name, False, reason=_GONE)

    def _is_starting(self, machine: Target, listing: Listing) -> bool:
        """Its job is started over SSH, some time after it has booted."""
        self._store.journal.reload()
        launches, now = self._store.journal.ledger.launches, self._collector.clock()
        if any(it.launch_id == machine.launch_id and it.in_progress(now) for it in launches):
            self._starting_at[machine.id] = now
        # A listing from before the end of the launch may lack the job.
        return machine.id in self._starting_at and listing.asked_at <= self._starting_at[machine.id]


def _is_same(row: Target, target: Target) -> bool:
    return row.launch_id == target.launch_id and is_same(row, target.created_at)
