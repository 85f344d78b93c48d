"""Every spelling of `accelerators`, in a task file or after `--gpus`."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gpufleet.catalogs import gpus
from gpufleet.documents import Located
from gpufleet.errors import UsageError

MAX_GPUS_PER_NODE = 1024  # so a larger bare number, as in `--gpus 4090`, is a model

_NUMBER = r"(?:[0-9]{1,9}(?:\.[0-9]+)?|\.[0-9]+)"
_BY_MEMORY = re.compile(rf"(?:([a-z]+):)?({_NUMBER}) ?gi?b\+?(?::(.*))?", re.IGNORECASE)
_COUNT_FIRST = re.compile(rf"({_NUMBER}) ?x ?([a-z][^:]*)", re.IGNORECASE)
_TPU_VM = re.compile(r"tpu-v[0-9][a-z]*-[0-9]+", re.IGNORECASE)
_ANY_MODEL = ("", "any", "*")
_HOW = "Write a model and a count per node, as in H100:8."


class Accelerator(NamedTuple):
    """The GPUs that one node needs."""

    number: float = 0
    model: str | None = None
    memory_gib: float | None = None
    vendor: str | None = None

    def __str__(self) -> str:
        """As `read_accelerators` reads it."""
        by_memory = f"{self.memory_gib:.12g}GB+" if self.memory_gib else None
        kind = self.model or ":".join(filter(None, (self.vendor, by_memory))) or "any"
        return f"{kind}:{self.number:.12g}"


class Choices(NamedTuple):
    accelerators: tuple[Accelerator, ...] = (Accelerator(),)
    ordered: bool = False  # the first is preferred, rather than the cheapest


def read_accelerators(field: Located) -> Choices:
    if isinstance(field.value, Mapping | tuple):
        ordered = isinstance(field.value, tuple)
        texts = [text for item in (field.items() if ordered else [field]) for text in _spellings_in(item)]
    else:
        text = field.text().strip()
        texts, ordered = text.strip("{}[]").split(","), text.startswith("[")
    if not texts:
        return Choices()
    accelerators = tuple(dict.fromkeys(map(_parse, texts)))
    return Choices(accelerators, ordered and len(accelerators) > 1)


def _spellings_in(item: Located) -> list[str]:
    if isinstance(item.value, Mapping):
        # YAML reads `{A100:8, H100:8}` as two keys with no values.
        return [key if count.value is None else f"{key}:{count.text()}" for key, count in item.value.items()]
    return [item.text()]


def _parse(written: str) -> Accelerator:
    text = re.sub(r" ?: ?", ":", " ".join(written.split()))
    if text.lower() == "none":
        return Accelerator()
    if by_memory := _BY_MEMORY.fullmatch(text):
        vendor, memory, count = by_memory.groups()
        return _counted(Accelerator(memory_gib=float(memory) or None, vendor=_vendor(vendor)), count)
    if count_first := _COUNT_FIRST.fullmatch(text):
        text = f"{count_first[2]}:{count_first[1]}"
    elif re.fullmatch(_NUMBER, text) and float(text) <= MAX_GPUS_PER_NODE:
        text = f":{text}"
    model, colon, count = text.partition(":")
    if not text or not re.fullmatch(r"\*|[\w .()/+-]{0,100}", model):
        raise UsageError(f"{text[:60]!r} does not name a GPU", _HOW)
    if _TPU_VM.fullmatch(model):
        raise UsageError(
            f"{model} is a Cloud TPU VM, which gpufleet cannot rent",
            "On a cluster with TPU nodes, ask for chips per node, as in TPU-v6e:4.",
        )
    name = None if model.lower() in _ANY_MODEL else gpus.canonical_name(model)
    return _counted(Accelerator(model=name), count if colon else None)


def _counted(kind: Accelerator, count: str | None) -> Accelerator:
    if count is None:
        return kind._replace(number=1)
    if not re.fullmatch(_NUMBER, count) or float(count) > MAX_GPUS_PER_NODE:
        raise UsageError(f"{count[:60]!r} is not a GPU count from 0 to {MAX_GPUS_PER_NODE}", _HOW)
    number = round(float(count), 3)
    if number != float(count) or (number > 1 and not number.is_integer()):
        raise UsageError(f"{count[:60]} GPUs cannot be had", "Ask for whole cards, or a share such as 0.5.")
    return kind._replace(number=int(number) if number.is_integer() else number) if number else Accelerator()


def _vendor(written: str | None) -> str | None:
    if written is None:
        return None
    vendors = {card.vendor.lower(): card.vendor for card in map(gpus.spec, gpus.known_names()) if card}
    if written.lower() not in vendors:
        raise UsageError(f"{written!r} is not a maker of GPUs", f"Use one of: {', '.join(sorted(vendors))}.")
    return vendors[written.lower()]
