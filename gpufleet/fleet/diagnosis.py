"""For `gpufleet doctor`: what each provider found, what it may do, and how to fix what fails."""

import re
from collections.abc import Iterator

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.fleet import Fleet
from gpufleet.fleet.store.database import StateError
from gpufleet.model import Check, Totals, shown_by_default
from gpufleet.sdk import protocols
from gpufleet.tasks.hooks import load_hook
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


def diagnose_providers(fleet: Fleet, seconds: float) -> dict[str, list[Check]]:
    def diagnose(source: Source) -> list[Check]:
        with fleet.running.within(seconds) as deadline:
            listing, own = in_parallel(lambda part: list(part(source, deadline)), (_listing, _own_checks))
        failures = {_gist(check) for check in own if check.outcome == "failed"}
        return [*own, *(check for check in listing if _gist(check) not in failures)]

    return dict(zip(fleet.sources, in_parallel(diagnose, fleet.sources.values()), strict=True))


def diagnose_state(fleet: Fleet) -> list[Check]:
    config = fleet.config.path
    checks = [Check(outcome="ok", finding=f"Config: {config or 'none, so providers are discovered'}")]
    for name in fleet.policy.hooks:
        try:
            load_hook(name)
        except FleetError as error:
            checks.append(_failure(error))
    try:
        fleet.journal.check_writable()
    except StateError as error:
        return [*checks, _failure(error)]
    checks.append(Check(outcome="ok", finding=f"State: {fleet.folders.state}"))
    ledger, now = fleet.journal.ledger, fleet.clock()
    if unenforced := [
        one.name for one in ledger.leases.values() if not ledger.is_enforced(one.provider, one.account, now)
    ]:
        finding = f"Nothing is enforcing the leases of {', '.join(unenforced)}"
        fix = "Keep a dashboard open, or run `gpufleet reap` from cron."
        checks.append(Check(outcome="warning", finding=finding, fix=fix))
    return checks


def _own_checks(source: Source, deadline: Deadline) -> Iterator[Check]:
    checks: list[Check] = []

    def gather(step: Deadline) -> None:
        if isinstance(provider := source.provider, protocols.Diagnoses):
            for check in provider.checks(step):
                checks.append(check)  # One by one: those before a failure still count.

    try:
        source.call(gather, deadline)
    except FleetError as error:
        checks.append(_failure(error))
    yield from checks


def _listing(source: Source, deadline: Deadline) -> Iterator[Check]:
    try:
        inventory = source.list_now(deadline).inventory
    except FleetError as error:
        yield _failure(error)
        return
    nodes = [node for node in inventory.nodes if shown_by_default(node)]
    jobs = counted(sum(map(shown_by_default, inventory.jobs)), "job")
    totals = Totals.of(nodes)
    hardware = f"{counted(len(nodes), 'node')}, {counted(totals.gpus, 'GPU')} and "
    yield Check(outcome="ok", finding=f"Found {'' if inventory.nodes_hidden else hardware}{jobs}")
    if inventory.partial:
        yield Check(outcome="warning", finding=_POINTER_TO_DOCTOR.sub("", inventory.partial))
    abilities = [name for protocol, name in _ABILITIES.items() if source.can(protocol)]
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
