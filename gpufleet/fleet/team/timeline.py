"""The timeline: noting actions without waiting for the store, and reading it back with its gaps."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from gpufleet.fleet.collect.collector import Collector
from gpufleet.fleet.keys import namespace_of, own_names, row_key
from gpufleet.fleet.store import StateError, Store
from gpufleet.fleet.store.shared import events, usage
from gpufleet.fleet.store.shared.database import Sql
from gpufleet.fleet.store.shared.events import Filed
from gpufleet.fleet.store.shared.tables import Table
from gpufleet.model import Job, Problem, Snapshot, Target, TimelineEvent
from gpufleet.text import describe_gpus, plain, plain_name
from gpufleet.threads import spawn
from gpufleet.units import dollars, exact_duration

SHORTEST_GAP_SECONDS = 180
_KEPT = Table("unsent", Filed)  # in the user's own store, while the team's is away


class Timeline:
    def __init__(self, collector: Collector, store: Store) -> None:
        self._collector, self._store = collector, store
        self._lock = threading.Lock()
        self._waiting: list[Filed | Callable[[Sql], object]] = []
        self._writer: threading.Thread | None = None
        self._may_have_kept = store.journal.has_team

    def note(
        self, kind: str, target: Target, message: str, identity: str = "", at: datetime | None = None
    ) -> None:
        """What this user did. A second note with one `identity` replaces the first."""
        scopes, actor = self._collector.scopes(), self._store.journal.user
        event = event_about(target, kind, message, at or self._collector.clock(), actor)
        namespace = namespace_of(target.provider, scopes)
        self.later(Filed(event, identity or os.urandom(8).hex(), row_key(target, scopes), namespace))

    def note_about(self, problem: Problem, snapshot: Snapshot, message: str) -> None:
        if target := snapshot.find(problem.subject):
            self.note("snooze", target, message)
            return
        event = TimelineEvent(
            at=self._collector.clock(),
            kind="snooze",
            subject=plain_name(problem.subject),
            name=plain_name(problem.name),
            provider=problem.provider,
            actor=self._store.journal.user,
            message=message,
        )
        namespace = namespace_of(problem.provider, self._collector.scopes())
        self.later(Filed(event, os.urandom(8).hex(), problem.subject, namespace))

    def later(self, work: Filed | Callable[[Sql], object]) -> None:
        """It is written in the background, in order."""
        with self._lock:
            self._waiting.append(work)
            self._writer = self._writer or spawn(self._write, "timeline")

    def finish(self, seconds: float) -> None:
        if writer := self._writer:
            writer.join(seconds)

    def send_kept(self) -> None:
        if self._may_have_kept:
            self._may_have_kept = False
            with suppress(StateError):
                if kept := self._store.own.read(_KEPT.all, dict[str, Filed](), patient=False):
                    self._store.shared.write(partial(events.add, events=kept.values()), patient=False)
                    self._store.own.write(partial(_KEPT.remove, keys=kept), patient=False)

    def between(self, since: datetime, until: datetime, limit: int) -> list[TimelineEvent]:
        """The newest first. It raises `StateError`."""
        self._collector.learn_scopes()
        self.send_kept()
        names, now = own_names(self._collector.scopes()), self._collector.clock()

        def read(sql: Sql) -> list[TimelineEvent]:
            found = [
                _renamed(it, names.get(namespace))
                for namespace, it in events.between(sql, since, until, limit)
            ]
            begins = found[-1].at if len(found) == limit else since
            starts, ends = begins.timestamp(), min(until, now).timestamp()
            return found + _gaps(usage.observed(sql, starts, ends), starts, ends)

        unwatched = _gaps([], since.timestamp(), min(until, now).timestamp())
        return sorted(self._store.shared.read(read, unwatched), key=lambda it: it.at, reverse=True)

    def _write(self) -> None:
        while batch := self._take():
            noted = [it for it in batch if isinstance(it, Filed)]
            try:
                self._store.shared.write(partial(_write_all, batch=batch), patient=False)
            except StateError:
                with suppress(StateError):  # The journal still has the launches and teardowns.
                    if noted and self._store.journal.has_team:
                        self._store.own.write(partial(_keep, noted=noted), patient=False)
                        self._may_have_kept = True

    def _take(self) -> list[Filed | Callable[[Sql], object]]:
        with self._lock:
            batch, self._waiting = self._waiting, []
            self._writer = self._writer if batch else None
            return batch


def event_about(
    target: Target, kind: str, message: str, at: datetime, actor: str | None = None
) -> TimelineEvent:
    return TimelineEvent(
        at=at,
        kind=kind,
        subject=plain_name(target.id),
        name=plain_name(target.name),
        provider=target.provider,
        actor=actor,
        message=message,
        owner=target.owner,
        namespace=plain_name(target.namespace) if isinstance(target, Job) and target.namespace else None,
        launch_id=target.launch_id,
        facts=_facts(target),
    )


def _facts(target: Target) -> dict[str, str]:
    """What is worth knowing of it once it is gone."""
    facts: dict[str, str | None]
    if isinstance(target, Job):
        nodes = [node.rpartition("/node/")[2] for node in target.nodes]
        facts = {
            "Kind": target.kind,
            "GPUs": describe_gpus(target.gpus, target.gpu_model) if target.gpus else None,
            "Nodes": ", ".join(nodes[:4]) + (f" and {len(nodes) - 4} more" if nodes[4:] else ""),
            "Image": target.image,
            "Exit code": None if target.exit_code is None else str(target.exit_code),
            "Reason": target.reason,
        }
    else:
        facts = {
            "GPUs": describe_gpus(len(target.cards), target.gpu_model) if target.cards else None,
            "Cost": f"{dollars(target.cost_per_hour)}/h" if target.cost_per_hour else None,
            "Region": target.region,
        }
    return {label: plain(value)[:200] for label, value in facts.items() if value}


def _write_all(sql: Sql, batch: Sequence[Filed | Callable[[Sql], object]]) -> None:
    events.add(sql, (it for it in batch if isinstance(it, Filed)))
    for work in batch:
        if not isinstance(work, Filed):
            work(sql)


def _keep(sql: Sql, noted: Sequence[Filed]) -> None:
    for one in noted:
        _KEPT.put(sql, one.identity, one)


def _renamed(event: TimelineEvent, provider: str | None) -> TimelineEvent:
    if provider is None or event.provider in (None, provider):
        return event
    subject = provider + event.subject.removeprefix(event.provider or "")
    return replace(event, provider=provider, subject=subject)


def _gaps(spans: Sequence[usage.Span], since: float, until: float) -> list[TimelineEvent]:
    watched = [span for span in spans if span.share]
    pairs = zip([since, *(it.ends for it in watched)], [*(it.starts for it in watched), until], strict=True)
    return [
        TimelineEvent(
            at=datetime.fromtimestamp(starts, UTC),
            kind="gap",
            subject="fleet",
            name="fleet",
            message=f"Nothing was watching for {exact_duration((ends - starts) // 60 * 60)}.",
        )
        for starts, ends in pairs
        if ends - starts >= SHORTEST_GAP_SECONDS
    ]
