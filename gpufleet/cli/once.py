"""`--once`: the dashboard's views, printed."""

import gc
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from gpufleet.cli import exit_codes, records
from gpufleet.cli.charset import wants_ascii
from gpufleet.cli.console import output_width, say
from gpufleet.cli.formats import as_csv, as_json
from gpufleet.cli.session import no_providers, report_providers
from gpufleet.cli.streams import only_data_on_stdout, write_output
from gpufleet.fleet.fleet import Fleet
from gpufleet.fleet.problems import KINDS
from gpufleet.model import Problem, Snapshot
from gpufleet.text import counted, plain
from gpufleet.views import GROUP_KEYS, TABS, grouped_tab
from gpufleet.views.cells import Cell, text_of
from gpufleet.views.context import ViewContext
from gpufleet.views.glyphs import to_ascii
from gpufleet.views.layout import table_text
from gpufleet.views.table import Row, View, why_empty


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
    names = _chosen_views(arguments)
    views = [TABS[name].load(arguments.group_by) for name in names]
    with only_data_on_stdout():
        snapshot = fleet.collect(
            arguments.timeout,
            offers=any(view.needs_offers for view in views),
            load=arguments.check or names != ["prices"],
        )
        for part in filter(None, (TABS[name].past for name in names)):
            snapshot = fleet.past.read_into(snapshot, part, arguments.group_by or GROUP_KEYS[0])
    context = ViewContext(snapshot, arguments.filter, arguments.all)
    # The bundled price list is worth printing to someone who has no key yet.
    nothing_to_ask = not fleet.provider_names and (names != ["prices"] or arguments.check)
    # A script gets a well-formed document even then, as it does when every provider fails.
    prints = not nothing_to_ask or arguments.format not in (None, "table")
    if prints and (text := _output(views, context, arguments)):
        write_output(f"{text}\n")
    if arguments.check and arguments.format in (None, "table"):  # Cron may mail only what is on stdout.
        unread = (it for it in snapshot.providers if it.error and it.status != "ok")
        write_output("".join(f"{it.name} ({it.status}): {plain(it.error or '')}\n" for it in unread))
    if nothing_to_ask:
        raise no_providers(fleet)
    of_providers = _judge_providers(snapshot, names)
    return exit_codes.first_that_applies(of_providers, _judge_problems(context, views, arguments))


def _chosen_views(arguments: Namespace) -> list[str]:
    """JSON and Prometheus can hold several; a table or CSV has exactly one."""
    view, holds_all = arguments.view, arguments.format in ("json", "prometheus")
    if holds_all and (view == "overview" or not (view or arguments.group_by)):
        names = [name for name, tab in TABS.items() if not (tab.grouped or tab.past) and tab.load().export]
    elif view or arguments.group_by:
        names = ["nodes" if view == "overview" and arguments.format == "csv" else view] if view else []
    else:
        names = ["problems" if arguments.check else "nodes" if arguments.format == "csv" else "overview"]
    return list(dict.fromkeys([*names, grouped_tab(view)])) if arguments.group_by else names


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


def _judge_problems(context: ViewContext, views: list[View[Any]], arguments: Namespace) -> int:
    failing = sum(map(_fails_check, context.problems)) if arguments.check else 0
    if not failing:
        return exit_codes.OK
    if not any(view.lists_problems for view in views):
        say(f"--check found {counted(failing, 'problem')}: see --view problems")
    return exit_codes.PROBLEMS


def _fails_check(problem: Problem) -> bool:
    return KINDS[problem.kind].fails_check and not problem.snoozed_until


def _output(views: list[View[Any]], context: ViewContext, arguments: Namespace) -> str:
    def rows(view: View[Any]) -> list[Row]:
        only_failing = arguments.check and view.lists_problems
        return [row for row in view.rows(context) if not only_failing or _fails_check(row.record)]

    if arguments.format == "prometheus":
        return records.as_prometheus(context, views)
    if arguments.format in (None, "table"):
        text = _table(views[0], rows(views[0]), context, arguments)
        return to_ascii(text) if wants_ascii(arguments) else text
    exports = [(view.export, [row.record for row in rows(view)]) for view in views if view.export]
    lists = {export.list_name: records.exported(export, found, context) for export, found in exports}
    if arguments.format == "csv":
        return as_csv(exports[0][0].keys.split(), *lists.values())
    report = context.snapshot.usage
    return as_json(records.envelope(context) | (records.period(report) if report else {}) | lists)


def _table(view: View[Any], rows: list[Row], context: ViewContext, arguments: Namespace) -> str:
    if view.name == "overview":
        from gpufleet.views.overview import printed_sections

        if rows or context.nodes or context.jobs or not context.filtered:
            return "\n\n".join(map(_text, filter(None, printed_sections(context, output_width()))))
    elif rows:
        return table_text(view, context, rows, output_width())
    # The reason goes to stderr, but not under `--check` from cron, which would mail it.
    if sys.stderr.isatty() or not arguments.check:
        say(why_empty(context, view.empty))
    return ""


def _text(lines: Iterable[Cell]) -> str:
    return "\n".join(text_of(line).rstrip() for line in lines)
