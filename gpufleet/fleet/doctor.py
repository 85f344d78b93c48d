"""For `gpufleet doctor`: what each provider found, what it may do, and how to fix what fails."""

import re
from collections.abc import Iterator

from gpufleet.config import Config
from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError
from gpufleet.fleet.collect.collector import Collector
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.collect.validation import validated
from gpufleet.fleet.store import Store
from gpufleet.fleet.store.database import StateError
from gpufleet.model import Check, Totals, shown_by_default
from gpufleet.sdk import protocols
from gpufleet.sdk.actions import BUILT_IN
from gpufleet.tasks.policy import Policy, load_hook
from gpufleet.text import counted
from gpufleet.threads import in_parallel

_POINTER_TO_DOCTOR = re.compile(r"(?<=\.) [^.]*`gpufleet doctor`[^.]*\.$")
_ABILITIES = {
    protocols.Watches: "watch",
    protocols.Sells: "prices",
    protocols.Launches: "launch",
    protocols.TailsLogs: "logs",
    protocols.OpensShell: "shell",
    protocols.Terminates: "tear down",
    protocols.StopsAndStarts: "stop and start",
}


class Doctor:
    def __init__(self, collector: Collector, store: Store, config: Config, policy: Policy) -> None:
        self._collector, self._store, self._config, self._policy = collector, store, config, policy

    def check_providers(self, seconds: float) -> dict[str, list[Check]]:
        def diagnose(source: Source) -> list[Check]:
            with self._collector.running.within(seconds) as deadline:
                listing, own = in_parallel(lambda part: list(part(source, deadline)), (_listing, _own_checks))
            failures = {_gist(check) for check in own if check.outcome == "failed"}
            return [*own, *(check for check in listing if _gist(check) not in failures)]

        return dict(
            zip(self._collector.sources, in_parallel(diagnose, self._collector.sources.values()), strict=True)
        )

    def check_state(self) -> list[Check]:
        config = self._config.path
        checks = [Check(outcome="ok", finding=f"Config: {config or 'none, so providers are discovered'}")]
        for name in self._policy.hooks:
            try:
                load_hook(name)
            except FleetError as error:
                checks.append(_failure(error))
        try:
            self._store.journal.check_writable()
        except StateError as error:
            return [*checks, _failure(error)]
        checks.append(Check(outcome="ok", finding=f"State: {self._store.folder}"))
        if unenforced := [lease.name for lease in self._store.unenforced_leases()]:
            finding = f"Nothing is enforcing the leases of {', '.join(unenforced)}"
            fix = "Keep a dashboard open, or run `gpufleet reap` from cron."
            checks.append(Check(outcome="warning", finding=finding, fix=fix))
        return checks


def _own_checks(source: Source, deadline: Deadline) -> Iterator[Check]:
    checks: list[Check] = []

    def gather(step: Deadline) -> None:
        if isinstance(provider := source.provider, protocols.Diagnoses):
            for check in provider.checks(step):
                checks.append(validated(check, Check, "checks"))  # Those before a failure still count.

    try:
        source.call(gather, deadline)
    except FleetError as error:
        checks.append(_failure(error))
    yield from checks


def _listing(source: Source, deadline: Deadline) -> Iterator[Check]:
    try:
        listing = source.list_now(deadline)
    except FleetError as error:
        yield _failure(error)
        return
    nodes = [node for node in listing.nodes if shown_by_default(node)]
    jobs = counted(sum(map(shown_by_default, listing.jobs)), "job")
    totals = Totals.of(nodes)
    hardware = f"{counted(len(nodes), 'node')}, {counted(totals.gpus, 'GPU')} and "
    yield Check(outcome="ok", finding=f"Found {'' if listing.inventory.nodes_hidden else hardware}{jobs}")
    if listing.partial:
        yield Check(outcome="warning", finding=_POINTER_TO_DOCTOR.sub("", listing.partial))
    abilities = [name for protocol, name in _ABILITIES.items() if source.can(protocol)]
    abilities += [spec.verb for spec in source.actions.values() if spec not in BUILT_IN]
    yield Check(outcome="ok", finding=f"Supports: {', '.join(['list', *abilities])}")
    # A node with an instance type may yet get a list price.
    unpriced = [it for it in nodes if it.cost_per_hour is None and not (it.rented or it.instance_type)]
    if models := sorted({node.gpu_model for node in unpriced if node.gpu_model}):
        finding = f"Spend leaves out {', '.join(models)}, with no entry in `rates` (USD per GPU-hour)"
        yield Check(outcome="ok", finding=finding)


def _gist(check: Check) -> str:
    """Two requests to one silent server time out in different words."""
    return check.finding.partition(" after ")[0]


def _failure(error: FleetError) -> Check:
    return Check(outcome="failed", finding=error.cause, fix=error.fix or None)
