"""What can be done to a node or job: the declared actions, a shell, and its details."""

from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from gpufleet.deadline import Deadline
from gpufleet.errors import FleetError, Rejected, TimedOut, UsageError
from gpufleet.fleet.actions.confirmation import Confirmation, Item, Outcome, price_text, summarise
from gpufleet.fleet.actions.log_keeper import LogKeeper
from gpufleet.fleet.actions.long_actions import run_long
from gpufleet.fleet.actions.manifests import masked
from gpufleet.fleet.actions.operation import NO_PARTICULARS, Operation, Particulars
from gpufleet.fleet.actions.operations import Operations
from gpufleet.fleet.actions.teardown import machines_still_billing, rented_machines
from gpufleet.fleet.collect.collector import Collector
from gpufleet.fleet.collect.validation import validated
from gpufleet.fleet.team.sharing import Sharing
from gpufleet.model import FINISHED, Details, Job, Node, Replica, Target
from gpufleet.sdk.actions import BUILT_IN, START, STOP, TEARDOWN, ActionCall, ActionSpec, Progress
from gpufleet.sdk.protocols import Describes, OpensShell, ShowsManifest, StopsAndStarts
from gpufleet.text import counted, plain
from gpufleet.threads import in_parallel

MOST_CHECKS = 8  # at once


class RowActions:
    """Actions go by name, since providers may each declare their own of one name."""

    def __init__(
        self,
        collector: Collector,
        operations: Operations,
        sharing: Sharing,
        log_keeper: LogKeeper,
        *,
        read_only: bool,
    ) -> None:
        self._collector, self.log_keeper = collector, log_keeper
        self.operations, self.session = operations, sharing.session
        self.read_only = read_only
        specs = {spec.name: spec for spec in BUILT_IN}
        for source in collector.sources.values():
            specs |= {name: spec for name, spec in source.actions.items() if name not in specs}
        self.specs: Mapping[str, ActionSpec] = specs  # the first of each name, for its key and its words

    def require_writable(self, what: str, target: Target | None = None) -> None:
        if self.read_only:
            raise UsageError(f"Cannot {what} under --read-only", "Run gpufleet without it.")
        if target and (provider := self._collector.aliases.read_only_provider_of(target)):
            cause = f"Cannot {what}: {target.name} is on {provider}, which is read_only"
            raise UsageError(cause, f"To allow it, remove `read_only` from {provider} in the config.")

    def allowed(self, target: Target) -> set[str]:
        """As `offered`, less what --read-only or a provider's `read_only` forbids."""
        offered = self.offered(target)
        is_closed = self.read_only or self._collector.aliases.read_only_provider_of(target)
        return offered & {"logs"} if is_closed else offered

    def offered(self, target: Target) -> set[str]:
        """The names of the actions that apply to a row now, and `logs`, `shell` and `lease` where they do."""
        offered = {name for row in self._parts(target) for name in self._offered_by(row)}
        if "terminate" in offered and not (
            isinstance(target, Job) and target.enforces_own_lease and target.finished
        ):
            offered.add("lease")
        if _is_rented(target) and any("logs" in job.actions for job in self._jobs_on(target)):
            offered.add("logs")
        return offered

    def routed(self, name: str, target: Target) -> Target:
        """Of a row that joins several providers' rows, the one that the action goes to."""
        parts, sources = self._parts(target), self._collector.sources
        of_a_bill = name in ("lease", *(spec.name for spec in BUILT_IN))
        return max(
            parts,
            key=lambda row: (
                name in self._offered_by(row),
                _is_rented(row) if of_a_bill else name in sources[row.provider].actions,
            ),
        )

    def spec_for(self, name: str, target: Target) -> ActionSpec:
        """The target's own provider's, or the reason why the action does not apply to it."""
        target = self.routed(name, target)
        source = self._collector.sources[target.provider]
        spec = source.actions.get(name)
        words = spec or self.specs[name]
        self.require_writable(words.verb, target)
        takes = "job" if words.rows == "replica" else words.rows
        if takes not in ("any", kind := "node" if isinstance(target, Node) else "job"):
            raise UsageError(f"{target.name!r} is a {kind}", f"`{words.command}` takes a {takes}.")
        if spec is None or (spec in (STOP, START) and not source.can(StopsAndStarts)):
            raise Rejected(f"{target.provider} cannot {words.verb} anything")
        if name in self._offered_by(target):
            return spec
        if spec in BUILT_IN and isinstance(target, Node) and target.managed_by:
            raise _managed(target, spec.verb)
        if not spec.removes:
            raise Rejected(
                self._needless(spec, target) or f"Cannot {spec.verb} {target.name}: it is {_state(target)}"
            )
        if target.status == "terminating" and _applies(spec, target):
            return spec  # Nothing is sent, but it is still followed until it is gone.
        raise self.why_not_removable(target)

    def confirm(
        self,
        name: str,
        targets: Sequence[Target],
        deadline: Deadline,
        particulars: Particulars = NO_PARTICULARS,
    ) -> Confirmation:
        """Raises if any one target does not allow it. It blocks while plugins give their notes and price."""
        targets = [self.routed(name, target) for target in targets]
        specs = [self.spec_for(name, target) for target in targets]
        checked = in_parallel(
            lambda it: self._check(
                it[0], particulars.call(it[1], deadline, lambda step, fraction=None: None)
            ),
            [it for it in zip(specs, targets, strict=True) if it[0].check],
            MOST_CHECKS,
        )
        findings = iter(checked)
        prices: dict[object, list[str]] = {}
        items = []
        for spec, target in zip(specs, targets, strict=True):
            if (kind := _priced_alike(target)) not in prices:  # Each price may take a request.
                prices[kind] = self._price(spec, target, deadline)
            notes = [*(next(findings) if spec.check else ()), *self.notes(spec, target), *prices[kind]]
            items.append(Item(target.name, summarise(target), notes))
        machines = sum(isinstance(target, Node) for target in targets)
        machine = "machine" if any(map(_is_rented, targets)) else "node"
        kinds = (counted(n, kind) for kind, n in ((machine, machines), ("job", len(targets) - machines)) if n)
        what = (particulars.replica or targets[0]).name if len(targets) == 1 else " and ".join(kinds)
        return Confirmation(f"{specs[0].verb[0].upper()}{specs[0].verb[1:]} {what}?", items)

    def already_done(self, name: str, target: Target, *, alone: bool = False) -> Outcome | None:
        """For a command that is repeated to finish its job. `alone`, it is the command's only target."""
        target = self.routed(name, target)
        spec = self._collector.sources[target.provider].actions.get(name)
        if spec is None or name in target.actions or not _applies(spec, target):
            return None
        if target.status in spec.leads_to and _is_rented(target) and not alone:
            return Outcome(target.name, "done", f"{target.name} is already {target.status}.")
        needless = self._needless(spec, target)
        return Outcome(target.name, "done", needless) if needless else None

    def perform(
        self,
        name: str,
        targets: Sequence[Target],
        progress: Progress,
        deadline: Deadline,
        *,
        particulars: Particulars = NO_PARTICULARS,
        withdraw_if: Callable[[], bool] = bool,
    ) -> list[Outcome]:
        """A removal lasts until it is confirmed, refused, or out of time.

        One that was never sent is left for `reap`, unless `withdraw_if` then says so.
        """
        targets = [self.routed(name, target) for target in targets]
        operations = [self.operations.new(self.spec_for(name, it), it, deadline) for it in targets]
        for operation in operations:
            operation.is_withdrawn, operation.particulars = withdraw_if, particulars
        if any(operation.spec.waits for operation in operations):
            return run_long(operations, progress)
        self.keep_logs(operations, deadline)
        if len(operations) == 1:
            operations[0].progress = progress
        try:
            self.operations.submit(operations)
            return self.operations.outcomes(operations, progress)
        finally:  # A second Ctrl-C does not wait for the queue.
            if withdraw_if():
                self.operations.withdraw(operations)

    def keep_logs(self, operations: Sequence[Operation], deadline: Deadline) -> None:
        removals = [it for it in operations if it.spec.removes and it.due]
        failures = self.log_keeper.keep([it.target for it in removals], deadline)
        for operation in (it for it in removals if it.target.id in failures):
            operation.notes.append(f"Its log could not be saved: {failures[operation.target.id]}")

    def notes(self, spec: ActionSpec, target: Target) -> list[str]:
        source = self._collector.sources[target.provider]
        try:
            with source.wrap_errors():
                said = source.ask("what is lost", lambda: spec.notes(source.provider, target))
                notes = [said] if isinstance(said, str) else [str(note) for note in said]
        except TimedOut as error:  # A machine that bills must not depend on its notes.
            notes = [f"{error.cause.rstrip('.')}."]
        if (spec.removes or (spec.destroys and not spec.check)) and isinstance(target, Node):
            notes[:0] = self._what_ends_on(target)
        shown = self._collector.latest.find(target.id) if spec is START else None
        if shown and shown.lease_expires_at and shown.lease_expires_at <= self._collector.clock():
            notes.append("Its lease has ended, so it may be torn down at once. Change the lease first.")
        if spec.removes and self.log_keeper.job_to_keep(target):
            notes.append("The end of its log is saved first, for `gpufleet logs`.")
        return notes + machines_still_billing(source, target) if spec.removes else notes

    def why_not_removable(self, target: Target) -> Rejected:
        source = self._collector.sources[target.provider]
        if isinstance(target, Node) and not target.rented:
            return Rejected(
                f"{target.name} is an owned node, which gpufleet never tears down", "Name a job on it."
            )
        if isinstance(target, Node) and target.managed_by:
            return _managed(target, TEARDOWN.verb)
        if target.status == "terminating":
            return Rejected(f"{target.name} is already terminating")
        cause = f"{target.name} cannot be torn down from here" + (
            f" ({target.reason})" if target.reason else ""
        )
        if source.listing is None or source.listing.find(target.id) is None:
            return Rejected(cause, f"Try again once {target.provider} lists it, or use its own console.")
        if machines := rented_machines(source, target):
            return Rejected(cause, f"Tear down its machine, {machines[0].id}.")
        return Rejected(cause, f"Ask its owner, {target.owner}." if target.owner else "")

    def describe(self, target: Target, deadline: Deadline) -> Details:
        source = self._collector.sources[target.provider]
        if not source.can(Describes):
            return Details()
        provider = source.able_to(Describes, "describe")
        found = source.call(lambda step: provider.describe(target, step), deadline)
        details = validated(found, Details, "describe")
        return replace(details, annotations=masked(details.annotations))

    def manifest(self, target: Target, replica: Replica | None, deadline: Deadline) -> object:
        source = self._collector.sources[target.provider]
        if not source.can(ShowsManifest):
            cause = f"{target.provider} keeps no object of its own for {target.name}"
            raise Rejected(cause, "Its details have all that is known.")
        provider = source.able_to(ShowsManifest, "show a manifest")
        return source.call(lambda step: masked(provider.manifest(target, replica, step)), deadline)

    def shell(self, target: Target, replica: Replica | None = None) -> int:
        """Takes over the terminal until the shell ends."""
        self.require_writable("open a shell", target)
        target = self.routed("shell", target)
        if "shell" not in target.actions:
            raise FleetError(f"{target.name} offers no shell now: it is {target.status}")
        source = self._collector.sources[target.provider]
        with source.wrap_errors(), self.session(target):
            return source.able_to(OpensShell, "open a shell").shell(target, replica)

    def _parts(self, target: Target) -> list[Target]:
        """Each with only its own provider's actions. Providers of one type offer the same, so one will do."""
        if not (isinstance(target, Node) and target.aliases):
            return [target]
        sources = self._collector.sources
        by_type = {
            sources[row.provider].type: row for row in reversed(self._collector.aliases.copies(target))
        }
        return [*reversed(by_type.values())] if len(by_type) > 1 else [target]

    def _offered_by(self, row: Target) -> set[str]:
        specs = self._collector.sources[row.provider].actions
        return {
            name
            for name in row.actions
            if (_applies(specs[name], row) if name in specs else name in ("logs", "shell"))
        }

    def _needless(self, spec: ActionSpec, target: Target) -> str | None:
        with self._collector.sources[target.provider].wrap_errors():
            said = spec.needless(target)
        return plain(str(said)) if said else None

    def _check(self, spec: ActionSpec, call: ActionCall) -> list[str]:
        source, check = self._collector.sources[call.target.provider], spec.check
        assert check is not None
        try:
            said = source.call(
                lambda step: check(source.provider, call._replace(deadline=step)), call.deadline
            )
        except Rejected as error:
            raise Rejected(f"Cannot {spec.verb} {call.target.name}: {error.cause}", error.fix) from error
        return [said] if isinstance(said, str) else [str(note) for note in said or ()]

    def _what_ends_on(self, node: Node) -> list[str]:
        jobs = [job for job in self._jobs_on(node) if not job.finished]
        own = [job.name for job in jobs if job.provider == node.provider]
        notes = [f"Ends what runs on it: {', '.join(own)}."] if own else []
        for row in (it for it in self._collector.aliases.copies(node) if it.provider != node.provider):
            theirs = sorted((it for it in jobs if it.provider == row.provider), key=lambda it: -it.gpus_held)
            pods = [
                _replica_name(job, it)
                for job in theirs
                for it in job.replicas
                if it.node == row.id and it.status not in FINISHED
            ]
            ends = f" That ends {', '.join(pods)}." if pods else ""
            if self._collector.sources[row.provider].schedules or pods:
                notes.append(f"It is also the node {row.name} of {row.provider}.{ends}")
        return notes

    def _jobs_on(self, target: Target) -> Sequence[Job]:
        return self._collector.aliases.jobs_on(target) if isinstance(target, Node) else ()

    def _price(self, spec: ActionSpec, target: Target, deadline: Deadline) -> list[str]:
        if (ask := spec.price) is None:
            return []
        source = self._collector.sources[target.provider]
        return [
            source.call(
                lambda step: f"Once it runs: {price_text(ask(source.provider, target, step))}.", deadline
            )
        ]


def _applies(spec: ActionSpec, target: Target) -> bool:
    if isinstance(target, Job):
        return spec.rows != "node"
    return spec.rows != "job" and (target.rented or not spec.removes)


def _managed(node: Node, verb: str) -> Rejected:
    return Rejected(f"Cannot {verb} {node.name} from here: it belongs to {node.managed_by}", "Do it there.")


def _state(target: Target) -> str:
    state = target.raw_status or target.status
    return f"{state}, and a {target.kind}" if isinstance(target, Job) else state


def _replica_name(job: Job, replica: Replica) -> str:
    name = f"{job.namespace}/{replica.name}" if job.namespace else replica.name
    return f"{name} (of {job.owner})" if job.owner else name


def _priced_alike(target: Target) -> object:
    if isinstance(target, Job) or target.instance_type is None:
        return target.id
    machine = target.instance_type, target.counts.total, target.region, target.spot, target.cost_per_hour
    return target.provider, machine, tuple(target.labels.items())


def _is_rented(target: Target) -> bool:
    return isinstance(target, Node) and target.rented
