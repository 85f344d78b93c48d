"""Generic resources: a node's cards, slices and shares, which of them are in use, and what a job asks for."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from gpufleet.providers.slurm import notation
from gpufleet.sdk import canonical_name
from gpufleet.sdk.catalog import matches, mig_size, spec

GPU = "gpu"
SHARES = ("shard", "mps")  # of the same cards, never more cards
MOST_CARDS = 1024  # of one type, on one node
MIG_COMPUTE_SLICES = 7

_GRES = re.compile(r"(?:gres[:/])?([^:=(]+)((?:[:=](?:\(null\)|[^:=(]*))*)(?:\((.*)\))?")
_COUNT = re.compile(r"[0-9]+[KMG]?")


class Gres(NamedTuple):
    name: str
    type: str | None
    number: int
    detail: str  # what is in brackets

    @property
    def cards(self) -> tuple[int, ...] | None:
        """Those that it is on, from `IDX:0-2,5` or `5/8,0/8`. None where it does not say."""
        if self.detail.startswith("IDX:"):
            return notation.indices(self.detail)
        if "/" not in self.detail:
            return None
        return tuple(index for index, part in enumerate(self.detail.split(",")) if notation.count(part))


class Unit(NamedTuple):
    """What Slurm counts as one `gpu`: a card, or a MIG slice."""

    type: str | None
    model: str | None
    feature: str | None  # the node's feature that names the model, where the type does not
    slice: str | None


class Layout(NamedTuple):
    units: tuple[Unit, ...]  # by Slurm's index
    shares: tuple[tuple[str, int], ...]

    @property
    def cards(self) -> list[int]:
        return [index for index, unit in enumerate(self.units) if not unit.slice]

    def per_card(self, share: str) -> float:
        return dict(self.shares).get(share, 0) / max(1, len(self.units)) or 1


class Use(NamedTuple):
    """Indices of units."""

    whole: frozenset[int]
    shared: frozenset[int]
    perhaps_shared: frozenset[int]
    shares: tuple[tuple[str, int | None], ...]  # how many of each kind are taken
    is_exact: bool  # Slurm said which, and not only how many


class Request(NamedTuple):
    """What a job asks for, or was given."""

    name: str
    type: str | None
    total: int
    per_node: int | None  # None where Slurm may spread them as it likes
    nodes: int
    cpus: int
    memory_mib: int


@lru_cache(maxsize=4096)
def parse(text: str) -> tuple[Gres, ...]:
    """Only GPUs and their shares, in the spelling of any release."""
    found = []
    for match in filter(None, map(_GRES.fullmatch, notation.items(text))):
        parts = [it for it in re.split("[:=]", match[2]) if it not in ("", "(null)", "no_consume")]
        number = notation.count(parts.pop()) if parts and _COUNT.fullmatch(parts[-1]) else 1
        if match[1] in (GPU, *SHARES):
            found.append(Gres(match[1], parts[0] if parts else None, number, match[3] or ""))
    return tuple(found)


def slice_of(type: str | None) -> str | None:
    found = re.search(r"(?:[1-9]c\.)?[1-9]g\.[0-9]+gb.*", type or "")
    return f"mig-{found[0]}" if found else None


@lru_cache(maxsize=256)
def slice_fraction(type: str | None) -> float:
    size = mig_size(type or "")
    return min(1, size.compute / MIG_COMPUTE_SLICES) if size else 1


def model_of(word: str | None, models: Mapping[str, str]) -> str | None:
    return canonical_name(models.get(word, word)) or None if word else None


def layout_of(gres: str, features: str, models: Mapping[str, str]) -> Layout:
    named = {
        it: model for it in notation.items(features) if spec(model := model_of(it, models)) or it in models
    }
    units, shares = list[Unit](), dict[str, int]()
    for one in parse(gres):
        if one.name == GPU:
            units += [_unit(one.type, named, models)] * min(one.number, MOST_CARDS)
        else:
            shares[one.name] = shares.get(one.name, 0) + one.number
    return Layout(tuple(units), tuple(shares.items()))


def _unit(type: str | None, features: Mapping[str, str | None], models: Mapping[str, str]) -> Unit:
    if part := slice_of(type):
        return Unit(type, None, None, part)
    model, feature = model_of(type, models), None
    for name, narrower in features.items():  # `a100` with the feature `a100-80gb`, or no type at all
        if narrower != model and (not (spec(model) or type in models) or matches(model, narrower)):
            model, feature = narrower, name
    return Unit(type, model, feature, None)


@lru_cache(maxsize=4096)
def use_of(layout: Layout, gres_used: str) -> Use:
    whole, is_exact, every = set[int](), True, range(len(layout.units))
    for one in (it for it in parse(gres_used) if it.name == GPU and it.number):
        able = [it for it in every if one.type in (None, layout.units[it].type)] or list(every)
        named = set(one.cards or ())
        if len(named) != one.number or not named <= set(able) - whole:
            named, is_exact = set([it for it in able if it not in whole][: one.number]), False
        whole |= named
    shared, perhaps, shares = set[int](), set[int](), dict[str, int | None]()
    for one in (it for it in parse(gres_used) if it.name != GPU and it.number):
        counts_cards = one.detail.startswith("IDX:")  # as 22.05 does
        shares[one.name] = None if counts_cards else (shares.get(one.name) or 0) + one.number
        left = [it for it in every if it not in whole]
        if named := set(one.cards or ()).intersection(left):
            shared |= named
        else:
            least, is_exact = math.ceil(one.number / layout.per_card(one.name)), False
            shared.update(left[:least])
            perhaps.update(left[least : one.number])
    return Use(
        frozenset(whole), frozenset(shared), frozenset(perhaps - shared), tuple(shares.items()), is_exact
    )


@lru_cache(maxsize=8192)
def request_of(tres: str, per_node: str, per_job: str, per_task: str, nodes: str, tasks: str) -> Request:
    """`tres` has GPUs only where the site accounts for them, but then has those that were really given."""
    amounts, node_count = notation.pairs(tres), max(1, notation.count(nodes))
    cpus = notation.count(amounts.get("cpu", ""))
    factors = ((per_job, 1), (per_node, node_count), (per_task, notation.count(tasks) or cpus or 1))
    asked, factor = next(((parse(text), factor) for text, factor in factors if parse(text)), ((), 0))
    counted = parse(tres)
    name = (asked or counted)[0].name if asked or counted else GPU
    untyped = sum(it.number for it in counted if it.name == name and not it.type)
    total = untyped or sum(it.number for it in asked if it.name == name) * factor
    total = total or sum(it.number for it in counted if it.name == name)
    types = {it.type for it in (*asked, *counted) if it.name == name and it.type}
    each = sum(it.number for it in parse(per_node) if it.name == name)
    return Request(
        name,
        types.pop() if len(types) == 1 else None,
        total,
        each if each * node_count == total else None,
        node_count,
        cpus,
        notation.mebibytes(amounts.get("mem", "")),
    )
