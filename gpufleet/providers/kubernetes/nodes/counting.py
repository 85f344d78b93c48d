"""The one rule by which a node's resources become physical cards.

Labels, the instance type and a register each claim a number of cards. Each resource, divided by the shares to
a card that the node states, implies one. Resources above the claim are shares; cards that are claimed and not
offered are lost. What neither explains is a conflict, and the count is then unknown.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct

from gpufleet.providers.kubernetes.conventions import INSTANCE_TYPE_KEYS
from gpufleet.providers.kubernetes.nodes.instance_types import instance_type
from gpufleet.providers.kubernetes.nodes.labels import Labels, first, number, single_mig_profile
from gpufleet.providers.kubernetes.nodes.registers import Register
from gpufleet.providers.kubernetes.resources import (
    MIG_COMPUTE_SLICES,
    NVIDIA_GPU,
    SHARED_SUFFIX,
    UNKNOWN_SIZE,
    Unit,
    amd_unit,
    mig_unit,
    nominal_unit,
)
from gpufleet.providers.kubernetes.schemes import CountScheme, ResourceScheme, resource_scheme, schemes
from gpufleet.sdk.catalog import mig_size, spec

MOST_CARDS = 1024  # A larger claim is taken as a mistake.
MOST_UNCLAIMED_CARDS = 16  # No cloud's machine has more, so more than this with no count are likelier shares.
# Several models on one node give a few times the cards that feature discovery counts. Sharing gives more.
LEAST_SUSPECT_MULTIPLE = 4
MOST_MIXED_CARDS = 8  # on a node with several models
_FEWER_COMPUTE_SLICES = {"A30": 4, "RTX-PRO-6000": 4}


class Conflict(Exception):
    """Why the number of cards is unknown."""


class Evidence(NamedTuple):
    labels: Labels
    capacity: Mapping[str, float]
    allocatable: Mapping[str, float]
    register: Register | None
    model: str | None


class Claim(NamedTuple):
    cards: int
    source: str
    exact: bool  # otherwise there may be more

    def __str__(self) -> str:
        return f"{self.source} gives {self.cards}"

    def less(self, cards: int) -> "Claim":
        source = f"{self.source}, less {cards} for other resources," if cards else self.source
        return Claim(self.cards - cards, source, self.exact)


class Tally(Struct, frozen=True):
    units: Mapping[str, Unit]
    count: int | None
    split: int = 0
    lost: int = 0
    limits: Mapping[str, int] = {}  # by resource: how much of it is real, where more is on offer
    doubt: str | None = None


def count_family(family: str, offered: Mapping[str, int], evidence: Evidence, *, is_first: bool) -> Tally:
    """`offered` are the resources of one family. What speaks of no family speaks of the node's first."""
    units = {resource: _undivided_unit(resource, evidence) for resource in offered}
    try:
        return _weigh(offered, dict(units), evidence, read_claim(family, evidence, is_first=is_first))
    except Conflict as conflict:
        sized = {name: _unit_without_count(name, unit, evidence.labels) for name, unit in units.items()}
        return Tally(sized, None, doubt=str(conflict))


def read_claim(family: str, evidence: Evidence, *, is_first: bool = True) -> Claim | None:
    """The best of the claims. Raises `Conflict` if they cannot all be true."""
    claims = [claim for claim in _claims(family, evidence, is_first) if 0 < claim.cards <= MOST_CARDS]
    best = max(claims, key=lambda claim: (claim.exact, claim.cards), default=None)
    for other in claims:
        if best and (other.cards > best.cards or (other.exact and other.cards != best.cards)):
            raise Conflict(f"{best}, but {other}")
    return best


def _claims(family: str, evidence: Evidence, is_first: bool) -> Iterator[Claim]:
    labels, register, found = evidence.labels, evidence.register, False
    name = first(labels, *INSTANCE_TYPE_KEYS) or ""
    if is_first and family not in ("tpu", "intel") and (machine := instance_type(name)):
        found = True
        yield Claim(machine.devices, f"the instance type {name}", exact=True)
    if register and register.cards and family == "nvidia":
        found = True
        yield Claim(len(register.cards), register.annotation, exact=False)  # Cards can be filtered out of it.
    for scheme in schemes().counts:
        applies = family in scheme.families if scheme.families else is_first
        if applies and not (scheme.fallback and found) and (cards := _claimed(scheme, evidence)):
            found = True
            source = "the device-id labels" if scheme.form == "sum" else scheme.label or scheme.resource
            yield Claim(cards, source, exact=not scheme.at_least)


def _claimed(scheme: CountScheme, evidence: Evidence) -> int | None:
    labels = evidence.labels
    if scheme.resource:
        return int(evidence.capacity.get(scheme.resource, 0) // scheme.per_card)
    if scheme.form == "sum":
        return sum(number(labels, key) or 0 for key in labels if re.fullmatch(scheme.label, key))
    if scheme.label not in labels or (scheme.counts_mig_slices and single_mig_profile(labels)):
        return None
    if scheme.form == "list":
        return len([it for it in labels[scheme.label].split(".") if it])
    return number(labels, scheme.label)


def _weigh(
    offered: Mapping[str, int], units: dict[str, Unit], evidence: Evidence, claim: Claim | None
) -> Tally:
    register = evidence.register
    if register and register.resource in offered:
        return _registered(register, offered, evidence, claim)
    own = _without_repeats(offered)
    for name in _remnants(own, units, evidence, claim):
        del own[name], units[name]
    sliced = {name: amount for name, amount in own.items() if units[name].partition}
    for name in sliced:
        if factor := _factor(name, evidence.labels, beside=sliced):
            units[name] = units[name]._replace(fraction=units[name].fraction / factor)
    split = _split_cards(sliced, units, evidence, claim)
    unsplit = {name: amount for name, amount in own.items() if name not in sliced}
    whole = _whole_cards(unsplit, units, evidence, claim, split)
    count = max(split + (whole.count or 0), claim.cards if claim else 0)
    # Slices need not fill their cards. Without slices, the cards that nothing offers are lost: a device
    # plugin that restarts forgets those that fell off the bus.
    split = count - (whole.count or 0) if split else 0
    healthy = (whole.count or 0) - whole.lost
    split -= _withdrawn_split_cards(sliced, units, evidence)
    repeats = {name: _divided(name, Unit(), offered[name], count) for name in units if name not in own}
    units |= {**whole.units, **repeats}
    kept = {name: unit for name, unit in units.items() if whole.limits.get(name) != 0}
    return Tally(kept, count, split, max(0, count - split - healthy), whole.limits)


def _without_repeats(offered: Mapping[str, int]) -> dict[str, int]:
    """If all are repeats, one stands for the others."""
    own = {name: amount for name, amount in offered.items() if not _scheme(name).repeats}
    return own or dict([min(offered.items(), key=lambda it: _scheme(it[0]).unit != "card")])


def _remnants(
    own: Mapping[str, int], units: Mapping[str, Unit], evidence: Evidence, claim: Claim | None
) -> list[str]:
    """What is left of an earlier setup stays in a node's capacity, with nothing allocatable."""
    idle = [name for name in own if not evidence.allocatable.get(name)]
    if len(idle) in (0, len(own)):
        return []
    implied = sum(n * units[name].fraction / (_factor(name, evidence.labels) or 1) for name, n in own.items())
    return idle if claim is None or implied > claim.cards else []


def _registered(
    register: Register, offered: Mapping[str, int], evidence: Evidence, claim: Claim | None
) -> Tally:
    if not (register.cards and claim):
        raise Conflict(f"{register.annotation} cannot be understood")
    units = {name: _divided(name, Unit(), amount, len(register.cards)) for name, amount in offered.items()}
    # The register stays as it was when its device plugin stops.
    served = _healthy(register.resource, offered[register.resource], units[register.resource], evidence)
    healthy = min(served, sum(card.health for card in register.cards))
    # A pod that names no part gets whole cards.
    units[register.resource] = Unit(1, units[register.resource].slice)
    return Tally(units, claim.cards, lost=claim.cards - healthy)


def is_outdated(register: Register, amount: int, labels: Labels) -> bool:
    """It stays on the node when NVIDIA's own device plugin takes over, and offers `amount`."""
    if not register.cards or amount == sum(card.count for card in register.cards):
        return False
    cards = max(len(register.cards), number(labels, f"{NVIDIA_GPU}.count") or 0)
    return register.resource == NVIDIA_GPU and (amount <= cards or _factor(NVIDIA_GPU, labels) is not None)


def _split_cards(
    sliced: Mapping[str, int], units: Mapping[str, Unit], evidence: Evidence, claim: Claim | None
) -> int:
    """The fewest cards that the partitions need."""
    if not sliced:
        return 0
    if any(units[name].fraction == UNKNOWN_SIZE for name in sliced) and claim is None:
        raise Conflict("the size of its vGPUs' card is not known")
    split = max(1, _fewest_cards(sliced, units, evidence.model))
    if claim is None and any((units[name].slice or "").startswith("mig-") for name in sliced):
        raise Conflict("MIG slices need not fill their cards, and no label counts those")
    if claim and split > claim.cards:
        raise Conflict(f"{claim}, but its slices need at least {split}")
    if claim is None and split > MOST_UNCLAIMED_CARDS:
        raise Conflict(f"its slices would need {split} cards, and no label counts those")
    return split


def _fewest_cards(sliced: Mapping[str, float], units: Mapping[str, Unit], model: str | None) -> int:
    """MIG slices must fit in a card's compute and in its memory, and none spans two cards."""
    card, slots = spec(model), _compute_slices(model)
    needs = [sum(amount * units[name].fraction for name, amount in sliced.items())]
    eighths = 0.0
    for name, amount in sliced.items():
        if size := mig_size(units[name].slice or ""):
            compute = min(size.compute, slots)
            instances = amount * units[name].fraction * slots / compute  # Each may be offered as shares.
            needs.append(instances / (slots // compute))
            if card and card.memory_gib and size.memory_gib:
                share = 8 * size.memory_gib / card.memory_gib
                # A profile is a whole number of eighths. One that is not belongs to some other model.
                if math.isclose(share, round(share), rel_tol=0.08):
                    eighths += instances * size.part * min(8, round(share))
    return math.ceil(round(max(*needs, eighths / 8), 6))


def _withdrawn_split_cards(sliced: Mapping[str, int], units: Mapping[str, Unit], evidence: Evidence) -> int:
    """A profile with nothing allocatable, beside others that have some, may be left of an earlier layout."""
    left = {
        name: min(n, evidence.allocatable[name])
        for name, n in sliced.items()
        if evidence.allocatable.get(name)
    }
    before = {name: sliced[name] for name in left or sliced}
    return _fewest_cards(before, units, evidence.model) - _fewest_cards(left, units, evidence.model)


def _whole_cards(
    offered: Mapping[str, int], units: Mapping[str, Unit], evidence: Evidence, claim: Claim | None, split: int
) -> Tally:
    """The cards behind the resources that are no partitions, where `split` cards are spoken for."""
    whole, healthy, divided, limits = 0, 0, {}, {}
    # The plain resource comes last: it is the one that stays behind when its cards are split or renamed.
    for name in sorted(offered, key=lambda name: (_scheme(name).unit == "card", name == NVIDIA_GPU)):
        amount, unit, left = offered[name], units[name], claim and claim.less(split + whole)
        is_renamed = name + SHARED_SUFFIX in offered  # The labels of sharing then speak of those cards.
        may_be_left_over = name == NVIDIA_GPU and (
            is_renamed or (split and not _factor(name, evidence.labels))
        )
        if claim and left and may_be_left_over and left.cards < amount <= claim.cards:
            cards = amount = limits[name] = left.cards
        elif is_renamed and amount <= (left.cards if left else MOST_UNCLAIMED_CARDS):
            cards = amount
        else:
            beside = sum(n for it, n in offered.items() if it != name and _scheme(it).unit == "card")
            cards = _cards_behind(name, amount, evidence.labels, left, 0 if whole else beside)
            unit = divided[name] = _divided(name, unit, amount, cards)
        whole += cards
        healthy += _healthy(name, amount, unit, evidence)
    return Tally(divided, whole, lost=max(0, whole - healthy), limits=limits)


def _cards_behind(resource: str, amount: int, labels: Labels, claim: Claim | None, beside: int) -> int:
    """`beside` is how many whole cards other resources offer."""
    scheme, factor = _scheme(resource), _factor(resource, labels)
    offer = f"{amount} of {resource} {'is' if amount == 1 else 'are'} on offer"
    is_shared = scheme.unit == "share" or factor is not None or _has_sign_of_sharing(resource, labels)
    if claim is None:
        factor = factor or scheme.usual_shares
        if factor and amount % factor == 0 and amount // factor <= MOST_UNCLAIMED_CARDS:
            return amount // factor
        if amount == 1 or not (is_shared or scheme.unit == "doubtful" or amount > MOST_UNCLAIMED_CARDS):
            return amount
        why = "they are shares" if is_shared else "they may be shares"
        raise Conflict(f"{offer}; {why}, and no label counts the cards")
    cards = claim.cards
    if scheme.unit == "share" and beside and not factor and beside < cards:
        cards -= beside
    if amount == cards and scheme.unit != "share":
        return cards  # Whatever a label still says of sharing.
    if factor and amount % factor == 0 and amount // factor <= cards:
        return amount // factor
    if amount <= cards:
        return amount
    is_multiple = cards > 0 and amount % cards == 0
    if factor and amount < cards * factor:
        return cards  # Only some of them are shared.
    if is_multiple and (claim.exact or (is_shared and not factor)):
        return cards
    if scheme.unit == "share" and not resource.endswith(SHARED_SUFFIX) and cards > 0:
        return cards  # Units of memory, of cards that differ in size.
    is_suspect = is_multiple and (amount // cards >= LEAST_SUSPECT_MULTIPLE or amount > MOST_MIXED_CARDS)
    if claim.exact or is_shared or is_suspect or amount > MOST_UNCLAIMED_CARDS:
        raise Conflict(f"{claim}, but {offer}" + (f", at {factor} to a card" if factor else ""))
    return amount


def _healthy(resource: str, amount: int, unit: Unit, evidence: Evidence) -> int:
    allocatable = min(evidence.allocatable.get(resource, 0), amount)
    return math.ceil(round(allocatable * unit.fraction, 6))


def _undivided_unit(resource: str, evidence: Evidence) -> Unit:
    unit, labels = nominal_unit(resource) or Unit(), evidence.labels
    if resource == "amd.com/gpu":
        return amd_unit(labels.get("amd.com/compute-memory-partition", "")) or unit
    scheme = _scheme(resource)
    profile = scheme.profile(resource) if scheme.unit == "mig" else None
    if resource.removesuffix(SHARED_SUFFIX) == NVIDIA_GPU:
        profile = single_mig_profile(labels)
    return mig_unit(profile, _compute_slices(evidence.model)) if profile else unit


def _compute_slices(model: str | None) -> int:
    return _FEWER_COMPUTE_SLICES.get(model or "", MIG_COMPUTE_SLICES)


def _divided(resource: str, unit: Unit, amount: int, cards: int) -> Unit:
    if amount <= cards and _scheme(resource).unit != "share":
        return unit
    return Unit(min(1, cards / amount), _slice_name(resource))


def _unit_without_count(resource: str, unit: Unit, labels: Labels) -> Unit:
    factor = _factor(resource, labels)
    if unit.partition:
        return unit._replace(fraction=unit.fraction / (factor or 1))
    return Unit(UNKNOWN_SIZE, _slice_name(resource) if factor else resource.partition("/")[2])


def _slice_name(resource: str) -> str:
    name = resource.partition("/")[2]
    return name if _scheme(resource).unit == "share" else name + SHARED_SUFFIX


def _factor(resource: str, labels: Labels, beside: Mapping[str, int] | None = None) -> int | None:
    """Into how many shares the node says that each device is divided, if into several."""
    if not resource.startswith("nvidia.com/") or resource + SHARED_SUFFIX in (beside or ()):
        return None
    plain = resource.removesuffix(SHARED_SUFFIX)
    stated = (number(labels, key.format(resource=plain)) or 1 for key in schemes().sharing.factors)
    return next((factor for factor in stated if factor > 1), None)


def _has_sign_of_sharing(resource: str, labels: Labels) -> bool:
    signs = schemes().sharing.signs.items()
    return any(re.fullmatch(value, labels.get(key.format(resource=resource), "")) for key, value in signs)


def _scheme(resource: str) -> ResourceScheme:
    scheme = resource_scheme(resource)
    assert scheme is not None  # Only accelerators are counted.
    return scheme
