"""The dashboard updates its views from what changed. The result, and the work, must not depend on that."""

import random
import sys
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from gpufleet.model import Rows
from gpufleet.tui.header import header_lines
from gpufleet.tui.keys import Keymap
from gpufleet.tui.navigation import Navigator
from gpufleet.tui.preferences import Preferences
from gpufleet.views import GROUP_KEYS, TABS
from gpufleet.views.context import ViewContext
from gpufleet.views.fleet_map import fleet_map
from gpufleet.views.overview import capacities
from gpufleet.views.sorting import SortedRows
from gpufleet.views.table import Sort
from tests.support.rows import NOW, job, node, problem, snapshot

pytestmark = pytest.mark.slow

VIEWS = list({(view := tab.load(key)).name: view for tab in TABS.values() for key in GROUP_KEYS}.values())
FILTERS = [
    "",
    "h100",
    "!owner:ann",
    "node:n1,n2",
    "problem:idle",
    "idle",
    "status:ready,running",
    "j3",
    "card:free",
]


def edited(fleet, nodes=(), jobs=(), gone=(), **more):
    removed = dict.fromkeys(gone)
    return replace(
        fleet,
        nodes=fleet.nodes.updated(removed | {it.id: it for it in nodes}),
        jobs=fleet.jobs.updated(removed | {it.id: it for it in jobs}),
        **more,
    )


def changed_at_random(fleet, chance):
    pick, some = chance.choice, lambda rows: chance.sample(list(rows), min(len(rows), chance.randrange(3)))
    created = pick([None, fleet.taken_at])
    host = node(
        f"n{chance.randrange(6)}",
        used=pick([0, 1, 4]),
        free=pick([0, 2]),
        holder=f"j{chance.randrange(6)}",
        load=pick([None, 0, 37.5, 90]),
        gpu_model=pick(["H100", "L4", None]),
        cost_per_hour=pick([None, 0.7, 16.1]),
        status=pick(["ready", "down"]),
        rented=pick([False, True]),
        created_at=created,
    )
    work = job(
        f"j{chance.randrange(6)}",
        some(fleet.nodes),
        owner=pick([None, "ann", "bo"]),
        namespace=pick([None, "ml"]),
        status=pick(["running", "queued", "failed"]),
        gpus=pick([0, 1, 8, None]),
        created_at=created,
    )
    rows = [*fleet.nodes, *fleet.jobs]
    return edited(
        fleet,
        pick([[], [host]]),
        pick([[], [work]]),
        [it.id for it in some(rows) if chance.random() < 0.2],
        problems=pick([fleet.problems, [problem(it, pick(["idle", "stuck"])) for it in some(rows)]]),
        taken_at=fleet.taken_at + timedelta(minutes=7),
    )


def comparable(rows):
    """A group's sums are rounded, so they may differ in the last digit."""
    return [
        (row.id, pytest.approx(row.record, abs=1e-5) if hasattr(row.record, "share") else row.record)
        for row in rows
    ]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(), st.sampled_from(FILTERS), st.booleans())
def test_updated_views_equal_those_built_from_scratch(seed, filter_text, show_all):
    chance = random.Random(seed)
    fleet = snapshot([node("n0")])
    context = ViewContext(fleet, filter_text, show_all)
    sorts = [(view, Sort(chance.choice(view.columns).title, chance.random() < 0.5)) for view in VIEWS]
    tables = [(view, sort, SortedRows(view, sort)) for view, sort in (*sorts, *((it, None) for it in VIEWS))]
    for _ in range(40):
        fleet = changed_at_random(fleet, chance)
        context = context.next(fleet, filter_text, show_all)
        fresh = ViewContext(
            replace(fleet, nodes=Rows(fleet.nodes), jobs=Rows(fleet.jobs)), filter_text, show_all
        )
        for view, sort, table in chance.sample(tables, len(tables) // 2):  # The rest are out of sight.
            scratch = SortedRows(view, sort)
            table.update(context)
            if chance.random() < 0.1:
                table.sort_by(Sort(chance.choice(view.columns).title), context)
                table.sort_by(sort, context)
            scratch.update(fresh)
            assert [(row.id, row.record) for row in table.rows] == comparable(scratch.rows), view.name
            assert [table.position_of(row) for row in scratch.rows] == list(range(len(scratch.rows)))
        assert context.totals == fresh.totals
        assert capacities(context) == capacities(fresh)
        assert [fleet_map(context, width, 1) for width in (6, 80)] == [
            fleet_map(fresh, width, 1) for width in (6, 80)
        ]


def calls_made(work):
    """Python's and C's alike."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


def calls_for_changes(size, tab, filter_text, sort):
    def busy(number, name):
        host = node(
            f"n{number}", used=4, free=4, holder=name, load=number % 97, cost_per_hour=16.0, created_at=NOW
        )
        return host, job(name, [host], owner=f"team{number % 5}", namespace="ml", created_at=NOW)

    hosts, jobs = zip(*(busy(number, f"j{number}") for number in range(size)), strict=True)
    fleets = [snapshot(hosts, jobs)]
    for number in range(7):  # A job ends, and another takes its node. The first also warms the caches.
        host, new = busy(number, f"a{number}")
        fleets.append(edited(fleets[-1], [host], [new], [jobs[number].id]))
    keymap = Keymap({}, read_only=False)
    start = Preferences(view=tab, sorts={tab: sort} if sort else {})
    navigator = Navigator(fleets[0], keymap, start, filter_text=filter_text, show_all=False)
    navigator.page.move(size // 2)

    def draw(fleets):
        for fleet in fleets:
            navigator.show(fleet, watched=frozenset())
            header_lines(navigator, keymap, read_only=False, width=100)
            navigator.page.lines((), 100, 20)

    draw(fleets[:2])
    return calls_made(lambda: draw(fleets[2:]))


@pytest.mark.parametrize("filter_text", ["", "h100 !owner:team3"])
@pytest.mark.parametrize(
    ("tab", "sort"), [*((tab, None) for tab in TABS), ("nodes", Sort("LOAD", True)), ("jobs", Sort("$/H"))]
)
def test_work_per_change_does_not_grow_with_the_fleet(tab, sort, filter_text):
    small, large = (calls_for_changes(size, tab, filter_text, sort) for size in (200, 2000))
    assert large < 1.1 * small
