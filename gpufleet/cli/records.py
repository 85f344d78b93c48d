"""Records as the data of `--format json` and `csv`. Each view names its own keys."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from gpufleet.model import ProviderState
from gpufleet.views.context import ViewContext
from gpufleet.views.table import Export

SCHEMA = 1

_QUOTAS: Export[Any] = Export("quotas", "namespace name resource limit used")
PROVIDERS: Export[ProviderState] = Export(
    "providers",
    "name type status error as_of simulated offers_error load_error balance hours_of_credit quotas",
    {
        "balance": lambda it, _: it.credit.balance if it.credit else None,
        "hours_of_credit": lambda it, _: it.credit.hours_left if it.credit else None,
        "quotas": lambda it, context: exported(_QUOTAS, it.quotas, context),
    },
)


def exported(export: Export[Any], records: Iterable[Any], context: ViewContext) -> list[dict[str, Any]]:
    keys, derived = export.keys.split(), export.derived
    return [
        {key: tidy(derived[key](record, context) if key in derived else getattr(record, key)) for key in keys}
        for record in records
    ]


def tidy(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 4) if value - value == 0 else None  # JSON has no NaN or infinity.
    if isinstance(value, datetime):
        return value.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return value


def envelope(context: ViewContext) -> dict[str, Any]:
    """The first four keys, with the totals of the nodes that pass the filter."""
    totals = context.totals
    return {
        "schema": SCHEMA,
        "taken_at": tidy(context.now),
        "providers": exported(PROVIDERS, context.snapshot.providers, context),
        "totals": {key: tidy(getattr(totals, key)) for key in totals.__struct_fields__},
    }
