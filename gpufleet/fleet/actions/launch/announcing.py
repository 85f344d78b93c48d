"""A launch in the store: its name, its orders for idleness, and its event."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

from msgspec.structs import replace

from gpufleet.errors import Rejected
from gpufleet.fleet.actions.leasing import TIMER_TERMS
from gpufleet.fleet.collect.collector import Collector
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.notices import Notifier
from gpufleet.fleet.store import StateError
from gpufleet.fleet.store.entries import LISTING_LAG, REQUEST_LAG
from gpufleet.fleet.store.shared.database import Sql
from gpufleet.fleet.store.shared.tables import LAUNCHES
from gpufleet.fleet.store.team_entries import LaunchNote
from gpufleet.fleet.team.sharing import Sharing
from gpufleet.fleet.team.timeline import Timeline
from gpufleet.model import Job, Node, Plan, Task
from gpufleet.sdk.protocols import StopsAndStarts
from gpufleet.units import exact_duration

NOTE_KEPT = timedelta(days=400)  # Its launcher removes it once the launch has ended.


class Announcer:
    def __init__(
        self, collector: Collector, sharing: Sharing, timeline: Timeline, notifier: Notifier
    ) -> None:
        self._collector, self._sharing, self._timeline, self._notifier = (
            collector,
            sharing,
            timeline,
            notifier,
        )

    def terms(self, plan: Plan) -> list[str]:
        """For the confirmation."""
        task, rented, can_stop = plan.task, not plan.offer.owned, self._can_stop(plan)
        terms = []
        if task.idle_seconds:
            verb, after = "stopped" if can_stop else "torn down", exact_duration(task.idle_seconds)
            terms.append(f"It is {verb} once its GPUs have been idle for {after}, after a warning.")
        if task.autostop_seconds is not None and rented and (task.autostop_down or can_stop):
            verb, after = (
                "torn down" if task.autostop_down else "stopped",
                exact_duration(task.autostop_seconds),
            )
            terms.append(f"Its autostop has it {verb} once no job has run on it for {after}.")
        has_lease = (task.lease_seconds and not plan.enforces_own_lease) or (task.down and rented)
        if has_lease and rented and not (self._sharing.has_team or plan.carries_lease):
            terms.append("That order is private: without `team.store`, teammates cannot see or move it.")
        elif (self._sharing.has_team and terms) or (has_lease and (self._sharing.has_team or rented)):
            terms.append(
                "Only your own gpufleet saves its log: if a watcher or a teammate ends it, nothing is saved."
            )
        if task.lease_seconds and plan.lease_timer:
            terms.append(TIMER_TERMS)
        return terms

    def warnings(self, plan: Plan) -> list[str]:
        task = plan.task
        if task.autostop_seconds is None:
            return []
        if plan.offer.owned:
            return ["autostop has no effect here: nothing is rented, and a job frees its GPUs when it ends."]
        if task.dev:
            return ["autostop never ends a dev box, whose job always runs. Use --idle."]
        if not (task.autostop_down or self._can_stop(plan)):
            machine = "a machine" if plan.can_stop else "this machine"
            return [f"{plan.offer.provider} cannot stop {machine}, so autostop needs `down: true`."]
        return []

    def require_name_free(self, task: Task, notes: dict[str, LaunchNote] | None = None) -> None:
        """Among a team, a name stands for one rented machine."""
        now, ledger = self._collector.clock(), self._collector.ledger()
        listings = [it.listing for it in self._collector.sources.values() if it.listing]
        for launch_id, note in (ledger.team.launches if notes is None else notes).items():
            if not (self._sharing.has_team and note.rented and note.name == task.name):
                continue
            rows = [row for listing in listings for row in listing.find_launch(launch_id)]
            is_new = now - note.at < (LISTING_LAG if note.answered else REQUEST_LAG)
            is_there = any(row.status != "terminating" for row in rows)
            is_own = any(it.launch_id == launch_id for it in ledger.launches)  # `LaunchNames` tells of those.
            if not is_own and (is_there or (is_new and not self._sharing.has_ended(launch_id))):
                raise Rejected(
                    f"{note.actor} has launched a machine named {task.name}", "Choose another name."
                )

    def before(self, plan: Plan, source: Source) -> None:
        """Before the paid call. Without the store, only a launch that leaves no order goes on."""
        task, rented, now = plan.task, not plan.offer.owned, self._collector.clock()
        autostop = task.autostop_seconds if rented else None
        has_orders = bool(task.idle_seconds) or autostop is not None
        if not (has_orders or (rented and self._sharing.has_team)):
            return
        note = LaunchNote(
            name=task.name,
            actor=self._sharing.user,
            at=now,
            namespace=source.scope.namespace if source.scope else "",
            rented=rented,
            idle_seconds=task.idle_seconds,
            idle_stops=self._can_stop(plan),
            autostop_seconds=autostop,
            autostop_down=task.autostop_down,
            has_outputs=bool(task.outputs),
        )

        def claim(sql: Sql) -> None:
            if rented:
                self.require_name_free(task, LAUNCHES.all(sql))
            LAUNCHES.put(sql, plan.launch_id, note, now + NOTE_KEPT)

        try:
            self._sharing.write(claim)
        except StateError as error:
            if has_orders or ((task.lease_seconds or task.down) and not plan.carries_lease):
                raise Rejected(
                    "Nothing was launched, since its lease or idle order cannot be stored", str(error)
                ) from error
            self._notifier.warn_once(f"Teammates cannot be told of the name {task.name}.")

    def created(self, plan: Plan, kind: str, keys: Sequence[str], message: str) -> None:
        self._amend(plan.launch_id, answered=True)
        for key in keys:
            fields: dict[str, Any] = {"provider": plan.offer.provider, "key": key, "name": plan.task.name}
            fields |= {"launch_id": plan.launch_id, "owner": self._sharing.user}
            row = Node(**fields, rented=True) if kind == "node" else Job(**fields, kind="", status="starting")
            self._timeline.note("launch", row, message)

    def handed_over(self, plan: Plan, source: Source) -> None:
        self._amend(plan.launch_id, ready_at=self._collector.clock())
        if plan.task.lease_seconds and plan.offer.owned and not plan.enforces_own_lease:
            self._collector.list_all(self._collector.running, [source])
            self._sharing.sync(carries=True)

    def _can_stop(self, plan: Plan) -> bool:
        source = self._collector.sources[plan.offer.provider]
        return not plan.offer.owned and plan.can_stop and source.can(StopsAndStarts)

    def _amend(self, launch_id: str, **changes: object) -> None:
        def change(sql: Sql) -> None:
            if note := LAUNCHES.get(sql, launch_id):
                LAUNCHES.put(sql, launch_id, replace(note, **changes), note.at + NOTE_KEPT)

        if launch_id in self._collector.ledger().team.launches:
            with suppress(StateError):  # Its lease moves to the store at the next sync.
                self._sharing.write(change)
