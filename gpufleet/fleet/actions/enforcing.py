"""Enforcing leases for as long as a dashboard is open."""

import os
import socket
from datetime import datetime, timedelta

from gpufleet.fleet.actions.reaping import promise_enforcement, reap_leases, why_due
from gpufleet.fleet.collect.reconciling import target_of
from gpufleet.fleet.fleet import Fleet, Notice
from gpufleet.fleet.store.entries import Lease
from gpufleet.threads import spawn
from gpufleet.units import brief_duration

WARN_BEFORE = timedelta(minutes=10)
CHECK_EVERY_SECONDS = 1
RETRY_AFTER = timedelta(minutes=1)
DASHBOARD_PROMISE = timedelta(minutes=2)  # how long leases count as enforced after a sign of life

_Order = tuple[str, datetime]  # a lease's target, and when it was set


def enforce_leases(fleet: Fleet) -> None:
    """Runs until the fleet is closed."""
    if not fleet.read_only:
        _Enforcer(fleet).run()


class _Enforcer:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._name = f"dashboard {socket.gethostname()} {os.getpid()}"
        self._promised_at: datetime | None = None
        self._tried_at: dict[_Order, datetime] = {}
        self._warned: set[_Order] = set()

    def run(self) -> None:
        fleet = self._fleet
        while not fleet.running.cancelled:
            now = fleet.clock()
            if self._promised_at is None or abs(now - self._promised_at) > DASHBOARD_PROMISE / 2:
                self._promised_at = now
                promise_enforcement(fleet, self._name, DASHBOARD_PROMISE)
            for lease in fleet.journal.ledger.leases.values():
                self._attend_to(lease, now)
            fleet.running.wait(CHECK_EVERY_SECONDS)
        fleet.journal.withdraw_promises(self._name)

    def _attend_to(self, lease: Lease, now: datetime) -> None:
        source, order = self._fleet.sources.get(lease.provider), (lease.id, lease.at)
        if source is None and not self._fleet.limited:
            self._warn(
                order, f"{lease.name} has a lease on {lease.provider}, which this dashboard does not use."
            )
        if not (source and (listing := source.listing) and target_of(lease, listing)):
            return
        if why_due(self._fleet, lease, listing):
            if order not in self._tried_at or abs(now - self._tried_at[order]) > RETRY_AFTER:
                self._tried_at[order] = now
                spawn(lambda: self._reap(lease), "reap")
        elif lease.expires_at and now < lease.expires_at < now + WARN_BEFORE:
            left = brief_duration((lease.expires_at - now).total_seconds())
            self._warn(order, f"The lease of {lease.name} ends in {left}, and it will be torn down.")

    def _warn(self, order: _Order, message: str) -> None:
        if order not in self._warned:
            self._warned.add(order)
            self._fleet.notify(Notice(message))

    def _reap(self, lease: Lease) -> None:
        for reaped in reap_leases(self._fleet, [lease], self._fleet.running):
            if reaped.state != "kept":
                self._fleet.notify(
                    Notice(reaped.message, "information" if reaped.state == "gone" else "error")
                )
