"""One name for each accelerator, however its source spells it. The cards are listed in `gpus.toml`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gpufleet.model import Node

_LONGEST_SPELLING = 6  # in words
# Drivers report less than the marketed size: 38.6 GiB of an A100's 40.
_MEMORY_TOLERANCE = 0.15
_BRAND_WORDS = frozenset({"nvidia", "geforce", "tesla", "quadro", "amd", "instinct", "radeon", "intel"})
# After a known name, these make it another product: an "RTX 4090 Laptop GPU" is no RTX 4090.
_OTHER_PRODUCT_WORDS = frozenset({"ti", "super", "d", "ada", "laptop", "mobile", "embedded"})
_SIZE = re.compile(r"(\d{1,4})g(?:i?b)?")
_MIG_PROFILE = re.compile(r"(?:([1-9])c\.)?([1-9])g\.(\d{1,4})gb")


class GpuSpec(NamedTuple):
    name: str
    vendor: str
    memory_gib: float | None  # None where the name leaves it open, as `A100` does


class _Variant(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    words: frozenset[str]
    memory: int | None = None


class _Family(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    vendor: str
    memory: tuple[int, ...] = ()
    spellings: tuple[str, ...] = ()
    variants: Mapping[str, _Variant] = {}
    standard: str | None = None
    series: str | None = None


class _Card(NamedTuple):
    """A family, with the size and variant where the name gives them."""

    family: _Family
    size: int | None = None
    variant: str | None = None
    mig_size: int | None = None  # set for a MIG slice that is rented out as if it were a card

    @property
    def name(self) -> str:
        family = self.family
        size = f"{self.size}GB" if self.size and len(family.memory) > 1 else None
        variant = self.variant if self.variant != family.standard else None
        mig = f"MIG-{self.mig_size}GB" if self.mig_size else None
        return "-".join(part for part in (family.name, size, variant, mig) if part)

    @property
    def memory_gib(self) -> int | None:
        family = self.family
        of_variant = family.variants[self.variant].memory if self.variant else None
        of_family = family.memory[0] if len(family.memory) == 1 else None
        return self.mig_size or of_variant or self.size or of_family

    def is_met_by(self, other: "_Card") -> bool:
        return (
            self.family.name in (other.family.name, other.family.series)
            and self.mig_size == other.mig_size
            and (self.size is None or self.memory_gib == other.memory_gib)
            and self.variant in (None, other.variant or other.family.standard)
        )


@lru_cache(maxsize=4096)
def canonical_name(raw: str, memory_gib: float | None = None) -> str:
    """`H100-SXM` for `NVIDIA H100 80GB HBM3`. An unknown card keeps its own name.

    `memory_gib`, per card, tells sizes apart where the name does not.
    """
    card = _identify(raw)
    if card is None:
        return raw.strip()
    if card.size is None and memory_gib and not card.mig_size:
        sizes = card.family.memory
        near = (size for size in sizes if abs(memory_gib - size) <= size * _MEMORY_TOLERANCE)
        card = card._replace(size=next(near, None))
    return card.name


@lru_cache(maxsize=4096)
def matches(wanted: str | None, model: str | None) -> bool:
    """Whether a `model` card is sure to be what was asked for. None asks for any, `H100` for any variant."""
    if wanted is None:
        return True
    if model is None:
        return False
    asked, offered = _identify(wanted), _identify(model)
    if asked and offered:
        return asked.is_met_by(offered)
    if asked or offered:
        return False
    same_text = wanted.strip().casefold() == model.strip().casefold()
    return same_text or "".join(_words(wanted)) in accumulate(_words(model))


@lru_cache(maxsize=4096)
def spec(model: str | None) -> GpuSpec | None:
    card = _identify(model) if model else None
    return GpuSpec(card.name, card.family.vendor, card.memory_gib) if card else None


def rate_for(model: str | None, rates: Mapping[str, float]) -> float | None:
    """The user's price per GPU-hour. The most specific name wins: `A100-80GB` over `A100`."""
    fitting = [name for name in rates if matches(name, model)]
    narrowest = max(fitting, key=lambda name: sum(matches(wider, name) for wider in fitting), default=None)
    return None if narrowest is None else rates[narrowest]


def with_rates(node: Node, rates: Mapping[str, float]) -> Node:
    """A node of several models, with each card at its own rate. Its price is known only if all are."""
    cards = tuple(replace(it, cost_per_hour=rate_for(node.model_of(it), rates)) for it in node.cards or ())
    prices = [card.cost_per_hour for card in cards]
    if None in prices:
        return replace(node, cards=cards, cost_per_hour=None, cost_source=None)
    cost = round(sum(filter(None, prices), 0.0), 6)
    return replace(node, cards=cards, cost_per_hour=cost, cost_source="rate")


class MigSize(NamedTuple):
    compute: int  # slices of the card
    memory_gib: int
    part: float  # of the instance that has this memory


def mig_size(profile: str) -> MigSize | None:
    """Of `3g.40gb`, or of `1c.3g.40gb`, which is a third of it."""
    found = _MIG_PROFILE.search(profile)
    if found is None:
        return None
    compute = int(found[1] or found[2])
    return MigSize(compute, int(found[3]), compute / int(found[2]))


@cache
def known_names() -> Sequence[str]:
    """Every name that the catalog can give to a whole card."""
    names = (
        _Card(family, size, variant).name
        for family in _families()
        for size in (None, *family.memory)
        for variant in (None, *family.variants)
    )
    return tuple(dict.fromkeys(names))


@lru_cache(maxsize=4096)
def _identify(raw: str) -> _Card | None:
    words = _words(raw)
    mig_at = words.index("mig") if "mig" in words else len(words)
    words, mig_words = words[:mig_at], words[mig_at:]
    found = max(_known_runs(words), key=lambda run: len(run[0]), default=None)
    if found is None or _OTHER_PRODUCT_WORDS.intersection(found[1]):
        return None
    spelling, rest = found
    family, glued = _spellings()[spelling]
    size = next((size for size in _sizes(rest) if size in family.memory), None)
    variants = family.variants.items()
    variant = next((name for name, proof in variants if proof.words & {glued, *rest}), None)
    return _Card(family, size, variant, max(_sizes(mig_words), default=None))


def _words(text: str) -> list[str]:
    text = re.sub(r"(?<=\d) (?=gi?b\b)|(?<=max)[-_ ](?=q)", "", text.casefold())
    return [word for word in re.findall(r"[^\W_]+", text) if word not in _BRAND_WORDS]


def _sizes(words: Sequence[str]) -> list[int]:
    return [int(found[1]) for word in words if (found := _SIZE.fullmatch(word))]


def _known_runs(words: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Each run of whole words that spells a card, joined, with the words around it."""
    for start in range(len(words)):
        for end, spelling in enumerate(accumulate(words[start : start + _LONGEST_SPELLING]), start + 1):
            if spelling in _spellings():
                yield spelling, [*words[:start], *words[end:]]


@cache
def _spellings() -> Mapping[str, tuple[_Family, str]]:
    """Each spelling without punctuation, alone and with a variant's word glued on, as in `RTXPRO6000WS`."""
    return {
        "".join(_words(spelling)) + glued: (family, glued)
        for family in _families()
        for spelling in (family.name, *family.spellings)
        for glued in ("", *(word for variant in family.variants.values() for word in variant.words))
    }


@cache
def _families() -> Sequence[_Family]:
    vendors = msgspec.toml.decode(Path(__file__).with_suffix(".toml").read_bytes())
    cards = [{"name": name, "vendor": it, **card} for it in vendors for name, card in vendors[it].items()]
    return msgspec.convert(cards, list[_Family])
