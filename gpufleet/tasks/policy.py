"""A team's rules for launches: a guard rail in the client, the same for the form and the command line."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated

import msgspec
from msgspec.structs import replace

from gpufleet.catalogs import gpus
from gpufleet.config import Config
from gpufleet.documents import Seconds, convert, suggest
from gpufleet.errors import Rejected, UsageError, explain
from gpufleet.model import Offer, ProviderState, Task
from gpufleet.text import counted, plain
from gpufleet.units import dollars, exact_duration

if TYPE_CHECKING:  # Every command reads the policy, and few read a task.
    from gpufleet.tasks.request import LaunchRequest

HOOKS_GROUP = "gpufleet.policies"
# Each rule that gives a default, and the task's field that it fills.
_DEFAULTS = {
    "default_lease": "lease_seconds",
    "max_lease": "lease_seconds",
    "default_queue": "queue",
    "default_priority_class": "priority_class",
}


class HookFailed(Rejected):
    """A hook is missing or broken, so no alternative may be launched."""


class Policy(msgspec.Struct, frozen=True, kw_only=True):
    """The config's `policy`. A rule that is None allows everything."""

    allowed_gpus: tuple[str, ...] | None = None
    allowed_providers: tuple[str, ...] | None = None  # names or types
    max_price: Annotated[float, msgspec.Meta(ge=0)] | None = None  # per hour, for a whole launch's rent
    max_gpus: Annotated[int, msgspec.Meta(ge=0)] | None = None  # over all of a launch's nodes
    require_lease: bool = False
    default_lease: Seconds | None = None
    max_lease: Seconds | None = None
    default_queue: str | None = None
    default_priority_class: str | None = None
    allowed_priority_classes: tuple[str, ...] | None = None
    hooks: tuple[str, ...] = ()  # entry points, in the order in which they run

    def __post_init__(self) -> None:
        if self.default_lease and self.lease_objection(self.default_lease):
            raise UsageError("`default_lease` is longer than `max_lease`")
        if self._priority_objection(self.default_priority_class):
            raise UsageError("`default_priority_class` is not one of `allowed_priority_classes`")

    def objection(self, task: Task, offer: Offer, provider: ProviderState) -> str | None:
        """Why the task may not run on this offer, as a phrase that names the rule."""
        names = {name.casefold() for name in (provider.name, provider.type, *provider.aliases)}
        allowed = self.allowed_providers
        if allowed is not None and names.isdisjoint(name.casefold() for name in allowed):
            return _not_among(provider.name, "allowed_providers", allowed)
        # A rented machine is paid for whole, however few of its cards the task asks for.
        cards = (task.gpus if offer.owned else max(task.gpus, offer.gpus)) * task.nodes
        models = self.allowed_gpus
        if cards and models is not None and not any(gpus.matches(name, offer.gpu_model) for name in models):
            return _not_among(offer.gpu_model or "an unknown GPU", "allowed_gpus", models)
        return self._count_objection(cards) or self._price_objection(task, offer)

    def task_objection(self, task: Task) -> str | None:
        """Why the task may not run anywhere."""
        wanted, models = task.gpu_model, self.allowed_gpus
        if wanted and models is not None and not any(_overlap(wanted, name) for name in models):
            return _not_among(wanted, "allowed_gpus", models)
        return (
            self._count_objection(task.gpus * task.nodes)
            or self.lease_objection(task.lease_seconds)
            or self._priority_objection(task.priority_class)
        )

    def lease_objection(self, seconds: int | None) -> str | None:
        """Why this lease, or having none, is not allowed."""
        if seconds is None and (self.require_lease or self.max_lease):
            rule = "require_lease" if self.require_lease else "max_lease"
            return (
                f"policy.{rule} asks for a lease, such as --lease {exact_duration(self.max_lease or 14_400)}"
            )
        if seconds and self.max_lease and seconds > self.max_lease:
            longest = exact_duration(self.max_lease)
            return f"a lease of {exact_duration(seconds)} is over policy.max_lease ({longest})"
        return None

    def _count_objection(self, cards: float) -> str | None:
        if self.max_gpus is not None and cards > self.max_gpus:
            return f"{counted(cards, 'GPU')} in all is over policy.max_gpus ({self.max_gpus})"
        return None

    def _price_objection(self, task: Task, offer: Offer) -> str | None:
        if self.max_price is None or offer.owned:
            return None
        rule = f"policy.max_price ({dollars(self.max_price)}/h)"
        if offer.price_per_hour is None:
            return f"its price is unknown, so it may be over {rule}"
        rent = round(offer.price_per_hour * task.nodes, 6)
        return f"{dollars(rent)}/h is over {rule}" if rent > self.max_price else None

    def _priority_objection(self, priority_class: str | None) -> str | None:
        allowed = self.allowed_priority_classes
        if priority_class and allowed is not None and priority_class not in allowed:
            return _not_among(priority_class, "allowed_priority_classes", allowed)
        return None


def load_policy(config: Config) -> Policy:
    return Policy() if config.policy is None else convert(config.policy, Policy)


def apply_policy(request: "LaunchRequest", policy: Policy) -> "LaunchRequest":
    """The request with defaults and hooks applied, less the alternatives that are not allowed.

    Raises Rejected if none is left. Applying it to its own result changes nothing.
    """
    tasks: list[Task] = []
    changes = list(request.changes)
    refusals: list[Rejected] = []
    for task in request.tasks:
        try:
            allowed, task_changes = _admit(task, policy)
        except HookFailed:
            raise
        except Rejected as refusal:
            refusals.append(refusal)
            changes.append(f"dropped {_label(task)}: {refusal.cause}")
        else:
            tasks += [] if allowed in tasks else [allowed]
            changes += task_changes
    if not tasks:
        causes = "; ".join(dict.fromkeys(refusal.cause for refusal in refusals))
        raise Rejected(f"Policy refuses the task: {causes}", refusals[0].fix)
    max_price = request.max_price
    if policy.max_price and max_price and max_price > policy.max_price:
        max_price = policy.max_price
        changes.append(f"highest price lowered to {dollars(max_price)}/h by policy.max_price")
    return replace(
        request, tasks=tuple(tasks), max_price=max_price, changes=tuple(dict.fromkeys(map(plain, changes)))
    )


def _admit(task: Task, policy: Policy) -> tuple[Task, list[str]]:
    changes: list[str] = []
    for rule, field in _DEFAULTS.items():
        default = None if rule == "max_lease" and policy.require_lease else getattr(policy, rule)
        if default and getattr(task, field) is None:
            task, before = replace(task, **{field: default}), task
            changes += _differences(before, task, f"policy.{rule}")
    for name in policy.hooks:
        task, before = _run_hook(name, task), task
        changes += _differences(before, task, f"the policy hook `{name}`")
    if objection := policy.task_objection(task):
        raise Rejected(objection)
    return task, changes


def _differences(before: Task, after: Task, author: str) -> Iterator[str]:
    for field in Task.__struct_fields__:
        old, new = getattr(before, field), getattr(after, field)
        if old == new:
            continue
        name = field.removesuffix("_seconds").replace("_", " ")
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            keys = [key for key in {**old, **new} if old.get(key) != new.get(key)]
            yield f"{name} {', '.join(keys)} changed by {author}"
        elif isinstance(new, str | int | float) and field not in ("setup", "run"):
            yield f"{name} set to {exact_duration(int(new)) if field == 'lease_seconds' else new} by {author}"
        else:
            yield f"{name} changed by {author}"


def _overlap(one: str, other: str) -> bool:
    """Whether some card is both, as an A100-80GB-SXM is an `A100-80GB` and an `A100-SXM`."""
    return any(
        gpus.matches(one, card) and gpus.matches(other, card) for card in (one, other, *gpus.known_names())
    )


def _not_among(value: str, rule: str, allowed: tuple[str, ...]) -> str:
    return f"{value} is not in policy.{rule} ({', '.join(allowed) or 'none'})"


def _label(task: Task) -> str:
    cards = f"{task.gpu_model or 'any'}:{task.gpus:g}" if task.gpus else "the alternative with no GPU"
    return f"{cards} on {task.infra}" if task.infra else cards


def _run_hook(name: str, task: Task) -> Task:
    """The task with the changes of a policy written in Python. Raises Rejected if the hook refuses it."""
    hook = load_hook(name)
    changed = _call_hook(name, hook, task)
    # The form applies policy at every key, and a recent launch passes through it again.
    if _call_hook(name, hook, changed) != changed:
        raise HookFailed(
            f"The policy hook `{name}` changes the task again each time that it runs",
            "Have it leave alone a task that it has already changed.",
        )
    return changed


def load_hook(name: str) -> Callable[[Task], object]:
    from importlib.metadata import entry_points  # It is slow to import, and few have hooks.

    installed = entry_points(group=HOOKS_GROUP)
    if name not in installed.names:
        raise HookFailed(
            f"The policy hook `{name}` is not installed",
            suggest(name, installed.names) if installed else "Install its package beside gpufleet.",
        )
    try:
        hook: Callable[[Task], object] = installed[name].load()
    except (Exception, SystemExit) as error:
        raise HookFailed(f"The policy hook `{name}` cannot be loaded: {explain(error)}") from error
    return hook


def _call_hook(name: str, hook: Callable[[Task], object], task: Task) -> Task:
    given = copy.deepcopy(task)  # A task is frozen, but its mappings are not.
    try:
        result = hook(given)
    except (Rejected, UsageError) as error:
        raise Rejected(f"{error.cause} (the policy hook `{name}`)", error.fix) from error
    except (Exception, SystemExit) as error:
        raise HookFailed(f"The policy hook `{name}` failed: {explain(error)}", "Tell its author.") from error
    if result is not None and not isinstance(result, Task):
        raise HookFailed(f"The policy hook `{name}` returned {type(result).__name__}, not a Task or None")
    return result or given
