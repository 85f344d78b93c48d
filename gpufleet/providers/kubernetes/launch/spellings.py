"""The labels that a node with a given GPU is likely to carry. They are listed in `spellings.toml`."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import msgspec

from gpufleet.providers.kubernetes.launch.names import is_label_value
from gpufleet.sdk import canonical_name
from gpufleet.sdk.catalog import matches


class _Scheme(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    patterns: tuple[str, ...] = ()
    values: tuple[str, ...] = ()


def likely_labels(models: Sequence[str]) -> dict[str, list[str]]:
    """By label key, the values that stand for one of these models."""
    names = [re.sub(r"^NVIDIA\W+", "", canonical_name(model)).replace(" ", "-") for model in models]
    labels = {}
    for key, scheme in _schemes().items():
        built = (
            pattern.format(name=name, lower=name.lower()) for name in names for pattern in scheme.patterns
        )
        listed = (value for value in scheme.values if any(matches(model, value) for model in models))
        if values := sorted(filter(is_label_value, {*built, *listed})):
            labels[key] = values
    return labels


@cache
def _schemes() -> Mapping[str, _Scheme]:
    document = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return msgspec.convert(document, dict[str, _Scheme])
