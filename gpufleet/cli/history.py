"""`gpufleet history`."""

from argparse import Namespace

from gpufleet.cli import exit_codes, records
from gpufleet.cli.console import say
from gpufleet.cli.formats import as_columns, as_csv, as_json
from gpufleet.fleet.fleet import Fleet
from gpufleet.fleet.store import HistoryEntry
from gpufleet.text import describe_gpus
from gpufleet.units import dollars

_KEYS = HistoryEntry.__struct_fields__


def history(fleet: Fleet, arguments: Namespace) -> int:
    """Reads only the journal, so it works when no provider does."""
    entries = fleet.store.history()
    rows = [{key: records.tidy(getattr(entry, key)) for key in _KEYS} for entry in entries]
    if arguments.format == "json":
        print(as_json({"schema": records.SCHEMA, "history": rows}))
    elif arguments.format == "csv":
        print(as_csv(_KEYS, rows))
    elif entries:
        titles = ["WHEN", "ACTION", "NAME", "PROVIDER", "GPUS", "PER HOUR", "EST. COST", "OUTCOME"]
        print(as_columns([titles, *map(_cells, entries)]))
    else:
        say("Nothing has been launched or torn down from here yet.")
    return exit_codes.OK


def _cells(entry: HistoryEntry) -> list[str]:
    costed_elsewhere = entry.action == "teardown" and entry.estimated_cost is None
    cause = "" if entry.cause in (None, "user") else f" ({entry.cause})"
    return [
        f"{entry.at.astimezone():%Y-%m-%d %H:%M}",
        entry.action + cause * (entry.action == "teardown"),
        entry.name,
        entry.provider,
        "?" if entry.gpus is None else describe_gpus(entry.gpus, entry.gpu_model),
        dollars(entry.price_per_hour, "?"),
        "-" if costed_elsewhere else dollars(entry.estimated_cost, "?"),
        entry.outcome + cause * (entry.action == "launch") + _job_result(entry),
    ]


def _job_result(entry: HistoryEntry) -> str:
    code = f", exit code {entry.exit_code}" if entry.exit_code else ""
    return f" (job {entry.job_status}{code})" if entry.job_status else ""
