"""For `gpufleet doctor`: what each provider found, what it may do, and how to fix what fails."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

from gpufleet.config import Config
from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, Rejected
from gpufleet.fleet.actions.leasing import HOW_TO_ENFORCE
from gpufleet.fleet.collect.collector import Collector
from gpufleet.fleet.collect.same_machine import lookalikes, named
from gpufleet.fleet.collect.source import Source
from gpufleet.fleet.collect.validation import validated
from gpufleet.fleet.store import Store
from gpufleet.fleet.store.database import StateError
from gpufleet.fleet.store.shared.tables import read_state
from gpufleet.fleet.store.team_entries import WATCHER_LASTS
from gpufleet.model import Check, Node, ProviderState, Snapshot, Totals, shown_by_default
from gpufleet.sdk import protocols
from gpufleet.sdk.actions import BUILT_IN
from gpufleet.tasks.policy import Policy, load_hook
from gpufleet.text import counted
from gpufleet.threads import in_parallel

MOST_HINTS = 20
MOST_READ = 64  # nodes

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
                listing += _load(source, deadline)
            failures = {_gist(check) for check in own if check.outcome == "failed"}
            return [*own, *(check for check in listing if _gist(check) not in failures)]

        sources = self._collector.sources
        checks = dict(zip(sources, in_parallel(diagnose, sources.values()), strict=True))
        for provider, check in self._across_providers(self._collector.snapshot()):
            checks[provider].append(check)
        return checks

    def _across_providers(self, snapshot: Snapshot) -> Iterator[tuple[str, Check]]:
        nodes = [node for node in snapshot.nodes if shown_by_default(node)]
        for provider in snapshot.providers:
            for finding in _findings(provider, nodes):
                yield provider.name, Check(outcome="ok", finding=finding)
        for one, other, what in islice(lookalikes(nodes), MOST_HINTS):
            names = [f"{node.provider}/{node.name}" for node in (one, other)]
            finding = f"{' and '.join(names)} have the same {what}, and are counted as two machines"
            fix = f"If they are one, add [{', '.join(names)}] to `same_machine` in the config."
            yield other.provider, Check(outcome="warning", finding=finding, fix=fix)
        for name in (name for names in self._config.same_machine for name in names):
            sources = self._collector.sources
            source = next((it for it in sources.values() if name.startswith(f"{it.name}/")), None)
            if source is None and sources and not self._collector.limited:
                yield next(iter(sources)), _unmatched(name, "no provider")
            elif source and source.listing and not source.listing.partial and not named(source.listing, name):
                yield source.name, _unmatched(name, "no single node")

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
        checks += self._team_checks()
        if unenforced := [lease.name for lease in self._store.unenforced_leases()]:
            finding = f"Nothing is enforcing the leases of {', '.join(unenforced)}"
            checks.append(Check(outcome="warning", finding=finding, fix=HOW_TO_ENFORCE))
        return checks

    def _team_checks(self) -> list[Check]:
        store, now = self._store, self._collector.clock()
        if not store.journal.has_team:
            return []
        try:
            state = store.shared.write(read_state)
        except StateError as error:
            return [_failure(error)]
        store.journal.take_team_state(state)
        findings = (
            f"Team store: {store.shared.place}, as {store.journal.user}",
            "Its writers are trusted with what its enforcers may destroy; its readers see what is recorded",
        )
        checks = [Check(outcome="ok", finding=it) for it in findings]
        if (role := state.watcher) and not role.resigned and now - role.at < WATCHER_LASTS:
            return [*checks, Check(outcome="ok", finding=f"Watcher: of {role.actor}, on {role.process.host}")]
        fix = "Run `gpufleet watch` on a machine that stays on."
        return [*checks, Check(outcome="warning", finding="No watcher is running", fix=fix)]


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


def _unmatched(name: str, what: str) -> Check:
    finding = f"`same_machine` has {name}, which names {what}"
    return Check(outcome="warning", finding=finding, fix="Write PROVIDER/NAME, or the node's id.")


def _load(source: Source, deadline: Deadline) -> list[Check]:
    """Of own nodes. Reading a rented machine would use up its vendor's rate limit."""
    listed = source.listing.nodes if source.listing and not source.error else ()
    nodes = [node for node in listed if node.cards and not node.rented and node.status != "down"][:MOST_READ]
    if not (nodes and source.can(protocols.ReadsLoad)):
        return []
    provider = source.able_to(protocols.ReadsLoad, "measure load")
    try:
        read = source.call(lambda step: {it.node for it in provider.readings(nodes, step)}, deadline)
    except FleetError as error:
        finding = f"Idleness cannot be judged: {error.cause}"
        return [
            Check(
                outcome="warning" if isinstance(error, Rejected) else "failed",
                finding=finding,
                fix=error.fix or None,
            )
        ]
    return [
        Check(outcome="ok", finding=f"Read the load of {len(read)} of {counted(len(nodes), 'node')} tried")
    ]


def _gist(check: Check) -> str:
    """Two requests to one silent server time out in different words."""
    return check.finding.partition(" after ")[0]


def _failure(error: FleetError) -> Check:
    return Check(outcome="failed", finding=error.cause, fix=error.fix or None)


def _findings(provider: ProviderState, nodes: Sequence[Node]) -> Iterator[str]:
    if provider.read_only:
        yield "It is read_only: nothing is changed there, and no lease is enforced"
    if provider.same_as:
        yield f"It is the same cluster as {provider.same_as}, under which its rows are shown"
    elif aliases := sum(any(it.startswith(f"{provider.name}/") for it in node.aliases) for node in nodes):
        yield f"{counted(aliases, 'machine')} of it: shown once, under another provider"
    own = (node for node in nodes if node.provider == provider.name and not node.rented)
    parts = (part for node in own for part in node.by_model)
    if unpriced := sorted({it.gpu_model for it in parts if it.gpu_model and it.cost_per_hour is None}):
        yield f"Spend leaves out {', '.join(unpriced)}, with no entry in `rates` (USD per GPU-hour)"
