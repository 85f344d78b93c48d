"""`--once`: the dashboard's views, printed."""

import gc
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpufleet.cli import exit_codes, records
from gpufleet.cli.charset import wants_ascii
from gpufleet.cli.console import output_width, say
from gpufleet.cli.formats import as_csv, as_json
from gpufleet.cli.prometheus import as_prometheus
from gpufleet.cli.session import no_providers, report_providers
from gpufleet.cli.streams import only_data_on_stdout, write_output
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Snapshot
from gpufleet.text import counted
from gpufleet.views.catalog import VIEWS, select_rows
from gpufleet.views.filtering import narrow
from gpufleet.views.grouping import GROUP_VIEWS
from gpufleet.views.plain import render_overview, render_table
from gpufleet.views.table import Row, View

_GROUPS_VIEW = "groups"
_NEED_OFFERS = {"overview", "prices", "problems"}  # A waiting job's problem names where it would fit.


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """One listing leaves next to no cycles, and looking for them takes a twentieth of its time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # All is now old, and the next collection passes it over.
        gc.enable()


@_without_cycle_collection()
def print_once(fleet: Fleet, arguments: Namespace) -> int:
    views = _chosen_views(arguments)
    with only_data_on_stdout():
        whole = fleet.collect(
            arguments.timeout,
            offers=not _NEED_OFFERS.isdisjoint(views),
            load=arguments.check or views != ["prices"],
        )
    report = _Report(whole, views, arguments)
    # The bundled price list is worth printing to someone who has no key yet.
    nothing_to_ask = not fleet.provider_names and (views != ["prices"] or arguments.check)
    # A script gets a well-formed document even then, as it does when every provider fails.
    if not (nothing_to_ask and arguments.format in (None, "table")):
        report.print()
    if nothing_to_ask:
        raise no_providers(fleet)
    return exit_codes.first_that_applies(_judge_providers(whole, views), _judge_problems(report, arguments))


def _chosen_views(arguments: Namespace) -> list[str]:
    """JSON and Prometheus can hold several; a table or CSV has exactly one."""
    holds_all = arguments.format in ("json", "prometheus")
    view = arguments.view
    if view == "overview" and arguments.format not in (None, "table"):
        views = list(records.BY_VIEW) if holds_all else ["nodes"]
    elif view or arguments.group_by:
        views = [view] if view else []
    elif holds_all:
        views = list(records.BY_VIEW)
    else:
        views = ["problems" if arguments.check else "nodes" if arguments.format == "csv" else "overview"]
    return [*views, _GROUPS_VIEW] if arguments.group_by and view != _GROUPS_VIEW else views


def _judge_providers(snapshot: Snapshot, views: list[str]) -> int:
    report_providers(snapshot)
    unpriced = [one for one in snapshot.providers if one.offers_error and "prices" in views]
    for provider in unpriced:
        if provider.offers_error != provider.error:
            say(f"{provider.name} (prices): {provider.offers_error}")
    statuses = {provider.status for provider in snapshot.providers}
    if statuses and statuses <= {"error", "stale"}:
        return exit_codes.FAILED
    # Missing prices make no provider partial, unless prices are all that was asked for.
    return exit_codes.PARTIAL if statuses - {"ok"} or (unpriced and views == ["prices"]) else exit_codes.OK


def _judge_problems(report: "_Report", arguments: Namespace) -> int:
    if not (arguments.check and (problems := report.rows("problems"))):
        return exit_codes.OK
    if {"overview", "problems"}.isdisjoint(report.views):
        say(f"--check found {counted(len(problems), 'problem')}: see --view problems")
    return exit_codes.PROBLEMS


class _Report:
    def __init__(self, whole: Snapshot, views: list[str], arguments: Namespace) -> None:
        self.views = views
        self._whole = whole
        self._shown = narrow(whole, arguments.filter, arguments.all)
        self._arguments = arguments

    def print(self) -> None:
        formats = {"json": self._json, "csv": self._csv, "prometheus": self._prometheus}
        if text := formats.get(self._arguments.format, self._table)():
            write_output(f"{text}\n")

    def rows(self, name: str) -> list[Row]:
        arguments = self._arguments
        rows = select_rows(
            self._view(name), self._whole, filter_text=arguments.filter, show_all=arguments.all
        )
        if name == "problems" and arguments.check:
            return [row for row in rows if row.record.snoozed_until is None]
        return rows

    def _json(self) -> str:
        lists = {self._layout(name).list_name: self._data(name) for name in self.views}
        return as_json(records.envelope(self._shown) | lists)

    def _csv(self) -> str:
        (name,) = self.views
        return as_csv(self._layout(name).keys, self._data(name))

    def _prometheus(self) -> str:
        groups = [row.record for row in self.rows(_GROUPS_VIEW)] if _GROUPS_VIEW in self.views else []
        return as_prometheus(self._shown, self.views, groups)

    def _table(self) -> str:
        (name,) = self.views
        width, ascii = output_width(), wants_ascii(self._arguments)
        if name == "overview":
            return render_overview(self._shown, width=width, ascii=ascii)
        rows = self.rows(name)
        text = render_table(self._view(name), self._whole, rows, width=width, ascii=ascii)
        if rows:
            return text
        # Why it is empty is a message, not data; and cron would mail an all-clear.
        if sys.stderr.isatty() or not self._arguments.check:
            say(text)
        return ""

    def _data(self, name: str) -> list[dict[str, Any]]:
        return self._layout(name).rows((row.record for row in self.rows(name)), self._whole)

    def _layout(self, name: str) -> records.Layout[Any]:
        return records.GROUPS if name == _GROUPS_VIEW else records.BY_VIEW[name]

    def _view(self, name: str) -> View[Any]:
        return GROUP_VIEWS[self._arguments.group_by or "owner"] if name == _GROUPS_VIEW else VIEWS[name]
