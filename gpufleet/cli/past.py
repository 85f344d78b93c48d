"""`gpufleet events` and `gpufleet usage`. They read the store, so they work when no provider does."""

from argparse import Namespace
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from gpufleet.cli import exit_codes, records
from gpufleet.cli.charset import wants_ascii
from gpufleet.cli.console import output_width, say
from gpufleet.cli.formats import as_csv, as_json
from gpufleet.cli.streams import only_data_on_stdout, write_output
from gpufleet.errors import UsageError
from gpufleet.fleet.filter_terms import parse_filter
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import UsageReport
from gpufleet.units import dollars, parse_moment
from gpufleet.views import GROUP_KEYS, TABS
from gpufleet.views.context import ViewContext
from gpufleet.views.glyphs import to_ascii
from gpufleet.views.layout import table_text
from gpufleet.views.table import Row, View
from gpufleet.views.usage import period_of

MOST_EVENTS = 200_000


def events(fleet: Fleet, arguments: Namespace) -> int:
    parse_filter(arguments.filter)
    with only_data_on_stdout():
        found = fleet.past.events(*_period(fleet, arguments), MOST_EVENTS)
    context = ViewContext(replace(fleet.snapshot(), events=found), arguments.filter)
    view = TABS["timeline"].load()
    _print(view, view.rows(context)[::-1], context, arguments, {})
    if len(found) < MOST_EVENTS:
        return exit_codes.OK
    say(f"These are of the newest {MOST_EVENTS:,} only. Ask for a shorter period.")
    return exit_codes.PARTIAL


def usage(fleet: Fleet, arguments: Namespace) -> int:
    with only_data_on_stdout():
        report = fleet.past.usage(arguments.group_by or GROUP_KEYS[0], *_period(fleet, arguments))
        bills = {} if arguments.format == "csv" else fleet.past.bills(report)
    context, view = ViewContext(replace(fleet.snapshot(), usage=report)), TABS["usage"].load(report.key)
    billed = [_bill(report, provider, bill) for provider, bill in bills.items()]
    _print(view, view.rows(context), context, arguments, records.period(report) | {"bills": billed})
    if arguments.format in (None, "table"):
        write_output("\n".join(["", period_of(report) + ".", *map(_said_of, billed), ""]))
    elif arguments.format == "csv" and report.coverage < 0.999:
        say(f"{period_of(report)}.")
    return exit_codes.OK


def _period(fleet: Fleet, arguments: Namespace) -> tuple[datetime, datetime]:
    now = fleet.clock()
    since = parse_moment(arguments.since, now)
    until = parse_moment(arguments.until, now) if arguments.until else now
    if since >= min(until, now):
        raise UsageError("The period is empty: --since is not before its end", "Give an earlier --since.")
    return since, until


def _print(
    view: View[Any], rows: list[Row], context: ViewContext, arguments: Namespace, heading: dict[str, Any]
) -> None:
    assert view.export is not None
    data = records.exported(view.export, (row.record for row in rows), context)
    if arguments.format == "json":
        text = as_json({"schema": records.SCHEMA, **heading, view.export.list_name: data})
    elif arguments.format == "csv":
        text = as_csv(view.export.keys.split(), data)
    elif rows:
        text = table_text(view, context, rows, output_width())
        text = to_ascii(text) if wants_ascii(arguments) else text
    else:
        say("Nothing matches the filter." if context.filtered else view.empty)
        return
    write_output(f"{text}\n")


def _bill(report: UsageReport, provider: str, bill: float | str) -> dict[str, Any]:
    billed, error = (None, bill) if isinstance(bill, str) else (records.tidy(bill), None)
    estimated = records.tidy(report.costs_by_provider.get(provider, 0.0))
    return {"provider": provider, "billed": billed, "estimated": estimated, "error": error}


def _said_of(bill: dict[str, Any]) -> str:
    if bill["error"]:
        return f"The bill of {bill['provider']} cannot be read: {bill['error']}"
    return (
        f"{bill['provider']} billed {dollars(bill['billed'])}; the estimate is {dollars(bill['estimated'])}."
    )
