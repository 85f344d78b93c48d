from datetime import timedelta

import pytest
from rich.cells import cell_len

from gpufleet.model import NO_SAMPLE, ProviderState, cards
from gpufleet.views import TABS
from gpufleet.views.cells import text_of, text_width
from gpufleet.views.context import ViewContext
from gpufleet.views.glyphs import to_ascii
from gpufleet.views.layout import table_lines
from gpufleet.views.table import Sort, why_empty
from tests.support.rows import NOW, history, job, node, offer, problem, select_rows, snapshot

VIEWS = {name: tab.load() for name, tab in TABS.items()}


def cells(view, fleet):
    """The text of each row, by column."""
    context = ViewContext(fleet)
    rows = VIEWS[view].rows(context)
    return [{it.title: text_of(it.cell(row.record, context)) for it in VIEWS[view].columns} for row in rows]


def table(view, fleet, width=None):
    return "\n".join(
        map(text_of, table_lines(VIEWS[view], ViewContext(fleet), select_rows(view, fleet), width))
    )


def test_what_is_not_known_is_a_question_mark_and_never_zero():
    (row,) = cells("nodes", snapshot([node("n", cards=cards(unknown=4))]))
    assert (row["FREE"], row["LOAD"], row["$/H"], row["AGE"]) == ("?",) * 4
    assert row["CARDS"].endswith("?/4")


def test_a_node_whose_cards_cannot_be_counted_is_still_listed():
    (row,) = cells("nodes", snapshot([node("n", cards=None)]))
    assert (row["CARDS"], row["FREE"]) == ("?", "?")


def test_a_node_shows_its_cards_load_cost_and_jobs():
    host = node("n", used=2, free=2, holder="llama", load=90, cost_per_hour=8.4)
    (row,) = cells("nodes", snapshot([host], [job("llama", [host])]))
    assert (row["CARDS"], row["LOAD"], row["$/H"], row["JOBS"]) == ("■■□□     2/4", "90%", "8.40", "llama")


def test_an_unknown_status_is_shown_as_its_source_gave_it():
    (row,) = cells("nodes", snapshot([node("n", status="unknown", raw_status="frobnicating")]))
    assert row["STATUS"] == "frobnicating"


def test_a_gap_in_the_readings_is_a_gap_in_the_sparkline():
    host = node("n", used=1, free=0)
    (row,) = cells("nodes", snapshot([host], history={(host.id, 0): history([100, NO_SAMPLE, 0])}))
    assert row["TREND"].endswith(" ▆ ▁")


def test_a_jobs_sparkline_leaves_out_what_its_cards_did_before_it():
    host = node("n", used=1, free=0, holder="new")
    new = job("new", [host], started_at=NOW - timedelta(seconds=45))
    (row,) = cells("jobs", snapshot([host], [new], history={(host.id, 0): history([0, 0, 0, 100, 100])}))
    assert row["TREND"].strip() == "▆▆"


@pytest.mark.parametrize("view", ["nodes", "gpus", "jobs", "problems"])
def test_stale_rows_say_how_old_they_are(view):
    host = node("n", used=1, free=0)
    stale = ProviderState(name="prod", type="test", status="stale", as_of=NOW - timedelta(minutes=3))
    assert "stale 3m" in table(
        view, snapshot([host], [job("j", [host])], providers=[stale], problems=[problem(host)])
    )


def test_a_waiting_job_says_why_and_costs_nothing():
    waiting = job("sft", status="queued", gpus=8)
    why = problem(waiting, "pending", summary="19 are free, at most 5 together")
    (row,) = cells("jobs", snapshot(jobs=[waiting], problems=[why]))
    assert (row["NOTE"], row["$/H"], row["LOAD"]) == ("▲ 19 are free, at most 5 together", "-", "-")


@pytest.mark.parametrize(("seconds", "shown"), [(11_100, "3h05m left"), (45, "45s left"), (-1, "expired")])
def test_a_lease_counts_down(seconds, shown):
    (row,) = cells("jobs", snapshot(jobs=[job("j", lease_expires_at=NOW + timedelta(seconds=seconds))]))
    assert row["LEASE"] == shown


def test_the_cheapest_offer_per_gpu_that_is_in_stock_is_starred():
    offers = [offer("H100", 3.0), offer("H100", 16.0, gpus=8), offer("H100", 2.0, gpus=2, available=False)]
    rows = cells("prices", snapshot(offers=offers))
    assert [(row["$/GPU-H"], row["$/H"]) for row in rows] == [
        ("★ 2.00", "16.00"),
        ("3.00", "3.00"),
        ("1.00", "2.00"),
    ]


def test_prices_that_are_not_live_say_how_old_they_are():
    old = NOW - timedelta(hours=3)
    offers = [offer("A10", 1.0, source="cache", as_of=old), offer("L4", 1.0, source="bundled", as_of=old)]
    assert [row["SOURCE"] for row in cells("prices", snapshot(offers=offers))] == [
        "cache 3h old",
        "bundled 2026-03-01",
    ]


def test_long_names_that_differ_at_the_end_can_be_told_apart():
    text = table("nodes", snapshot([node(f"gke-{'pool-' * 20}{end}") for end in ("x7k2", "m3q9")]), 76)
    assert "x7k2" in text
    assert "m3q9" in text


def test_a_failed_provider_does_not_give_a_table_that_is_simply_empty():
    failed = ProviderState(name="prod", type="test", status="error")
    for filter_text in ("", "h100"):
        context = ViewContext(snapshot(providers=[failed]), filter_text)
        assert "prod could not be fully read" in why_empty(context, "No nodes.")


def test_names_sort_naturally():
    rows = cells("nodes", snapshot([node("gpu-10"), node("gpu-2")]))
    assert [row["NAME"] for row in rows] == ["gpu-2", "gpu-10"]


@pytest.mark.parametrize(("descending", "expected"), [(False, "cba"), (True, "bca")])
def test_unknown_values_sort_last_in_both_directions(descending, expected):
    fleet = snapshot([node("a"), node("b", cost_per_hour=9.0), node("c", cost_per_hour=0.0)])
    rows = select_rows("nodes", fleet, sort=Sort("$/H", descending))
    assert "".join(row.record.name for row in rows) == expected


WIDE = node("学习-" + "n" * 60, used=4, free=4, holder="llama", load=50, region="dc-1", created_at=NOW)
MIXED = snapshot(
    [WIDE, node("bare", cards=None, gpu_model=None)],
    [job("llama", [WIDE], owner="speech", reason="because\n" * 100), job("bare", gpus=None)],
    offers=[offer("H100", 3.0, region="x"), offer(None, None, available=None)],
    problems=[problem(WIDE, cost_per_hour=1.0, since=NOW), problem(WIDE, "lease")],
)


@pytest.mark.parametrize("view", VIEWS)
def test_every_column_sorts_rows_with_missing_values(view):
    everything = {row.id for row in select_rows(view, MIXED)}
    for column in VIEWS[view].columns:
        assert {row.id for row in select_rows(view, MIXED, sort=Sort(column.title))} == everything


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("width", [50, 76, 120, 200])
def test_a_table_keeps_to_its_width_with_one_line_a_row(view, width):
    lines = table(view, MIXED, width).splitlines()
    assert len(lines) == 1 + len(select_rows(view, MIXED))
    assert max(map(text_width, lines)) <= width


def test_columns_are_dropped_by_priority_and_only_for_a_width():
    assert "REGION" not in table("nodes", MIXED, 76)
    assert "STATUS" in table("nodes", MIXED, 50)
    assert "REGION" in table("nodes", MIXED)
    assert WIDE.name in table("nodes", MIXED)


@pytest.mark.parametrize("view", VIEWS)
def test_ascii_tables_hold_nothing_else(view):
    assert to_ascii(table(view, MIXED)).isascii()


@pytest.mark.parametrize("width", [None, 50])
@pytest.mark.parametrize("ascii", [False, True])
def test_columns_line_up_after_emoji(width, ascii):
    names = ["plain", "⚠️-hot", "👩‍💻-dev", "👩‍💻" * 30, "1️⃣⚠️" * 15, "dangling\u200d", "学习"]
    text = table("nodes", snapshot([node(name) for name in names]), width)
    rows = (to_ascii(text) if ascii else text).splitlines()[1:]
    assert len({cell_len(row[: row.index("ready")]) for row in rows}) == 1
    assert all(row.count("👩") == row.count("💻") for row in rows)


@pytest.mark.parametrize(
    ("status", "minutes", "starts", "note"),
    [
        ("queued", 9, "in 9m", "queue gpu"),
        ("queued", -1, "due", "queue gpu"),
        ("running", 9, "", ""),
    ],
)
def test_a_waiting_job_shows_its_queue_and_estimated_start(status, minutes, starts, note):
    one = job("sft", status=status, queue="gpu", starts_at=NOW + timedelta(minutes=minutes))
    (row,) = cells("jobs", snapshot(jobs=[one]))
    assert (row["STARTS"], row["NOTE"]) == (starts, note)
    assert "STARTS" in table("jobs", snapshot(jobs=[one]))
    assert "STARTS" not in table("jobs", snapshot(jobs=[job("other")]))


def test_the_estimated_start_never_displaces_another_column():
    def titles(width, **estimate):
        waiting = job("sft", status="queued", namespace="ml", created_at=NOW, **estimate)
        return set(table("jobs", snapshot(jobs=[waiting]), width).split("\n")[0].split())

    assert "STARTS" in titles(200, starts_at=NOW)
    for width in range(40, 200):
        assert titles(width, starts_at=NOW) - {"STARTS"} == titles(width)


def test_a_symbol_is_drawn_in_the_form_whose_width_terminals_agree_on():
    assert "\u26a0-hot " in table("nodes", snapshot(nodes=[node("\u26a0\ufe0f-hot")]))
