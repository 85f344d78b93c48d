"""What is typed into the launch form, and the request and placement that follow from it."""

import math
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from msgspec import structs

from gpufleet.errors import FleetError, UsageError
from gpufleet.fleet.actions.launch import Placement
from gpufleet.fleet.fleet import Fleet
from gpufleet.fleet.store import StateError
from gpufleet.model import Job, Offer, Snapshot, Task
from gpufleet.secret import MASK
from gpufleet.tasks.accelerators import Accelerator
from gpufleet.tasks.ranking import Candidate
from gpufleet.tasks.request import LaunchRequest, Overrides, build_request, parse_request
from gpufleet.units import exact_duration

DEFAULT_GPUS = "1"
_CORRECT_FIRST = "First correct what is named below."
_MASKED = f"The earlier launch was stored with {MASK} where its text held a secret's value. Check it with ^p."


@dataclass(frozen=True)
class Base:
    """A task file, or an earlier launch, that the fields override."""

    label: str
    source: Path | str


@dataclass(frozen=True)
class Draft:
    texts: Mapping[str, str] = field(default_factory=dict)  # by field
    switches: Mapping[str, bool] = field(default_factory=dict)  # those that were set, and do not inherit
    base: Base | None = None
    pick: Offer | None = None  # None: the best place
    provider: str | None = None  # in place of the one that the base names
    replacing: frozenset[str] = frozenset()  # the fields whose inherited text was taken up for editing

    def on(self, offer: Offer) -> "Draft":
        gpus = _gpus_text(offer.gpu_model, 1 if offer.owned else offer.gpus)
        spot = {} if offer.owned else {"spot": offer.tier == "spot"}
        return replace(
            self, texts={**self.texts, "gpus": gpus}, switches={**self.switches, **spot}, pick=offer
        )

    def request(self) -> LaunchRequest:
        typed = self.texts.get
        overrides = Overrides(
            name=typed("name"),
            gpus=typed("gpus", "").strip() or (None if self.base else DEFAULT_GPUS),
            nodes=typed("nodes"),
            cpus=typed("cpus"),
            memory=typed("memory"),
            image=typed("image"),
            run=typed("command"),
            env=_words(typed("env", "")),
            secrets=typed("secrets", "").replace(",", " ").split(),
            lease=typed("lease"),
            idle=typed("idle"),
            max_price=typed("max_price"),
            spot=self.switches.get("spot"),
            down=self.switches.get("down"),
            provider=self.provider,
        )
        source = self.base.source if self.base else None
        request = (
            parse_request(source, overrides) if isinstance(source, str) else build_request(source, overrides)
        )
        tasks = tuple(self._without_deleted_variables(task, overrides) for task in request.tasks)
        masked = (_MASKED,) if isinstance(source, str) and MASK in source else ()
        return structs.replace(request, tasks=tasks, warnings=(*masked, *request.warnings))

    def _without_deleted_variables(self, task: Task, typed: Overrides) -> Task:
        """Typed variables are added to the base's, as flags are, unless the base's own list was edited."""
        names = {*(item.partition("=")[0] for item in typed.env), *typed.secrets}
        if "env" in self.replacing:
            task = structs.replace(task, env={name: it for name, it in task.env.items() if name in names})
        if "secrets" in self.replacing:
            task = structs.replace(
                task, secrets={name: it for name, it in task.secrets.items() if name in names}
            )
        return task


@dataclass(frozen=True)
class Assessment:
    draft: Draft
    snapshot: Snapshot | None = None
    request: LaunchRequest | None = None  # as typed, before policy
    placement: Placement | None = None
    error: str = ""

    @property
    def places(self) -> list[Candidate]:
        ranking = self.placement.ranking if self.placement else None
        return [*ranking.candidates, *ranking.sold_out] if ranking else []

    @property
    def selected(self) -> Candidate | None:
        return (self.placement.chosen or self.placement.expected) if self.placement else None

    def require_request(self) -> LaunchRequest:
        if self.request is None:
            raise FleetError(_CORRECT_FIRST)
        return self.request

    def require_placement(self) -> Placement:
        if self.placement is None:
            raise FleetError(_CORRECT_FIRST)
        if self.placement.expected is None:
            fix = "Switch Wait on, or choose another place." if self.places else "See why below."
            raise FleetError("There is no room for it now", fix)
        return self.placement

    def picking(self, offer: Offer | None) -> "Assessment":
        """The pick holds while the count of GPUs is edited, and while the ranking moves."""
        picked = replace(self, draft=replace(self.draft, pick=offer))
        if offer is None or self.placement is None:
            return picked
        alike = [one for one in self.places if _place_of(one.offer) == _place_of(offer)]
        chosen = min(alike, key=lambda one: one.offer.id != offer.id, default=None)
        return replace(picked, placement=replace(self.placement, chosen=chosen))

    def implied(self) -> dict[str, str]:
        """What each field comes to when it is left empty: the base's exact value, or a default."""
        request = self.placement.request if self.placement else self.request
        if request is None:
            return {}
        task = request.tasks[0]
        cards = (
            Accelerator(one.gpus, one.gpu_model, one.gpu_memory_gib, one.gpu_vendor) for one in request.tasks
        )
        return {
            "name": task.name,
            "gpus": " or ".join(dict.fromkeys(map(str, cards))) if task.gpus else "none",
            "nodes": str(task.nodes),
            "cpus": f"{task.cpus:g}" if task.cpus else "",
            "memory": f"{task.memory_gib:g}GB" if task.memory_gib else "",
            "image": task.image or "",
            "command": shlex.join(task.command) or (task.run or "").rstrip("\n"),
            "env": shlex.join(f"{name}={value}" for name, value in task.env.items()),
            "secrets": " ".join(task.secrets),
            "lease": exact_duration(task.lease_seconds) if task.lease_seconds else "",
            "idle": exact_duration(task.idle_seconds) if task.idle_seconds else "",
            "max_price": "" if request.max_price is None else f"{request.max_price:.2f}",
        }


def draft_like(fleet: Fleet, job: Job, offer: Offer | None) -> Draft:
    """The user's own launch is repeated whole. Of any other job, only the size and image are known."""
    name = _next_name(job.name)
    with suppress(StateError):
        if task_file := fleet.store.task_file_of(job):
            return _on_picked_provider(Draft({"name": name}, base=Base(job.name, task_file), pick=offer))
    per_node, nodes = _shape(job)
    texts = {
        "name": name,
        "gpus": _gpus_text(job.gpu_model, per_node),
        "nodes": str(nodes) if nodes > 1 else "",
        "image": job.image or "",
    }
    return Draft(texts, pick=offer)


def _on_picked_provider(draft: Draft) -> Draft:
    """The picked offer overrides a provider that the copied task names."""
    with suppress(FleetError):  # The form shows it.
        if draft.pick and any(task.infra for task in draft.request().tasks):
            return replace(draft, provider=draft.pick.provider)
    return draft


def _next_name(name: str) -> str:
    """`train-2` after `train`, and `train-3` after that."""
    numbered = re.fullmatch(r"(.+)-([1-9]\d?)", name)
    return f"{numbered[1]}-{int(numbered[2]) + 1}" if numbered else f"{name}-2"


def _shape(job: Job) -> tuple[float, int]:
    """GPUs per node, and nodes. A launcher or a head that has no GPU does not count."""
    if not job.gpus:
        return 1 if job.gpus is None else 0, 1
    sizes = [job.demand.gpus if job.demand else 0, *(replica.gpus for replica in job.replicas)]
    per_node = max(sizes) or job.gpus / max(1, len({replica.rank for replica in job.replicas}))
    return per_node, math.ceil(job.gpus / per_node)


def assess(fleet: Fleet, draft: Draft) -> Assessment:
    """Blocks: it reads the task file and runs the policy's hooks."""
    snapshot, request = fleet.snapshot(), None
    try:
        request = draft.request()
        placement = fleet.launcher.place(request, snapshot, wait=draft.switches.get("wait", False))
    except FleetError as error:
        return Assessment(draft, snapshot, request, error=str(error))
    return Assessment(draft, snapshot, request, placement).picking(draft.pick)


def _place_of(offer: Offer) -> tuple[str | None, ...]:
    return offer.provider, offer.gpu_model, None if offer.owned else offer.region, offer.tier


def _gpus_text(model: str | None, count: float) -> str:
    return f"{model}:{count:g}" if model and count else f"{count:g}"


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UsageError(f"Env: {str(error).lower()}", "Write it as A=1 B='two words'.") from error
