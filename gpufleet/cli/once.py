"""`--once`: the dashboard's views, printed."""

from argparse import Namespace
from typing import Any

from gpufleet.cli import exit_codes, records
from gpufleet.cli.console import output_width, say, wants_ascii
from gpufleet.cli.formats import as_csv, as_json
from gpufleet.cli.prometheus import as_prometheus
from gpufleet.cli.session import no_providers, report_providers
from gpufleet.errors import UsageError
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Snapshot
from gpufleet.views.catalog import VIEWS, select_rows
from gpufleet.views.filtering import narrow
from gpufleet.views.grouping import GROUP_VIEWS, group_by
from gpufleet.views.plain import render_overview, render_table
from gpufleet.views.table import Row, View


def print_once(fleet: Fleet, arguments: Namespace) -> int:
    if arguments.view and arguments.group_by:
        raise UsageError("--group-by is a view of its own", "Leave --view out.")
    # The bundled price list is worth printing to someone who has no key yet.
    if not fleet.sources and arguments.view != "prices":
        raise no_providers(fleet)
    view = _chosen_view(arguments)
    needs_offers = not arguments.group_by and view not in ("nodes", "gpus", "jobs")
    whole = fleet.collect(arguments.timeout, offers=needs_offers, load=view != "prices")
    shown = narrow(whole, arguments.filter, arguments.all)
    print(_Report(whole, shown, view, arguments).text())
    report_providers(whole)
    prices_failed = [one for one in whole.providers if one.offers_error and view in (None, "prices")]
    for provider in prices_failed:
        if provider.offers_error != provider.error:
            say(f"{provider.name} (prices): {provider.offers_error}")
    statuses = {provider.status for provider in whole.providers}
    found_problems = arguments.check and any(problem.snoozed_until is None for problem in shown.problems)
    return exit_codes.first_that_applies(
        exit_codes.FAILED if statuses and statuses <= {"error", "stale"} else exit_codes.OK,
        exit_codes.PROBLEMS if found_problems else exit_codes.OK,
        exit_codes.PARTIAL if statuses - {"ok"} or (prices_failed and view) else exit_codes.OK,
    )


def _chosen_view(arguments: Namespace) -> str | None:
    """None is everything, which only JSON and Prometheus can hold."""
    if arguments.view or arguments.group_by or arguments.format in ("json", "prometheus"):
        view: str | None = arguments.view
        return view
    if arguments.check:
        return "problems"
    return "nodes" if arguments.format == "csv" else "overview"


class _Report:
    def __init__(self, whole: Snapshot, shown: Snapshot, view: str | None, arguments: Namespace) -> None:
        self._whole = whole
        self._shown = shown
        self._view = view
        self._arguments = arguments

    def text(self) -> str:
        match self._arguments.format:
            case "json":
                return self._json()
            case "csv":
                layout, rows = self._data(self._view)
                return as_csv(layout.keys, rows)
            case "prometheus":
                key = self._arguments.group_by
                return as_prometheus(self._shown, group_by(self._shown, key) if key else [])
            case _:
                return self._table()

    def _json(self) -> str:
        document = records.envelope(self._shown)
        everything = self._view in (None, "overview") and not self._arguments.group_by
        for view in records.BY_VIEW if everything else [self._view]:
            layout, rows = self._data(view)
            document[layout.list_name] = rows
        return as_json(document)

    def _table(self) -> str:
        width, ascii = output_width(), wants_ascii(self._arguments)
        if self._view == "overview":
            return render_overview(self._shown, width=width, ascii=ascii)
        view, rows = self._rows(self._view)
        return render_table(view, self._whole, rows, width=width, ascii=ascii)

    def _data(self, name: str | None) -> tuple[records.Layout[Any], list[dict[str, Any]]]:
        name = "nodes" if name == "overview" else name
        layout = records.BY_VIEW[name] if name else records.GROUPS
        return layout, layout.rows((row.record for row in self._rows(name)[1]), self._whole)

    def _rows(self, name: str | None) -> tuple[View[Any], list[Row]]:
        arguments = self._arguments
        view = VIEWS[name] if name else GROUP_VIEWS[arguments.group_by]
        return view, select_rows(view, self._whole, filter_text=arguments.filter, show_all=arguments.all)
