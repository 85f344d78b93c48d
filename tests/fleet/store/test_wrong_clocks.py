"""The load history when a clock is wrong. Each `once` is one run of `gpufleet --once`."""

import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest

from gpufleet.fleet.store import load_history
from gpufleet.fleet.store.load_history import LoadHistory
from gpufleet.model import Reading
from tests.support.analysis import analysed
from tests.support.rows import NOW, node

NODE = node("vm", used=1, load=0, rented=True, cost_per_hour=2.0)
CARD = NODE.id, 0
MINUTE, HOUR, DAY = timedelta(minutes=1), timedelta(hours=1), timedelta(days=1)
ERRORS = [sign * size for size in (20 * MINUTE, 2 * HOUR, DAY, 3 * DAY, 7300 * DAY) for sign in (1, -1)]


def reading(load=0, node=NODE.id, at=None):
    return Reading(node=node, index=0, load=load, at=at)


def idle_hours(cards, now):
    problems = analysed([NODE], history=cards, at=now).problems
    return round((now - problems[0].since) / HOUR) if problems else None


@pytest.fixture
def once(tmp_path):
    def run(now, *readings):
        history = LoadHistory(tmp_path, pytest.fail)
        history.add(readings or [reading()], now)
        shown = history.cards
        history.save(now)
        return shown

    return run


@pytest.fixture
def before(once):
    """Two days of load, of which the last three hours are idle."""
    past = [reading(0 if minutes < 180 else 70, at=NOW - minutes * MINUTE) for minutes in range(2880)]
    return once(NOW, *past)[CARD]


@pytest.mark.parametrize("error", ERRORS, ids=str)
def test_one_run_with_a_wrong_clock_costs_no_history_and_no_later_reading(once, before, error):
    once(NOW + error)
    cards = once(NOW + 4 * MINUTE)
    assert idle_hours(cards, NOW + 4 * MINUTE) == 3
    assert cards[CARD].long.loads(570, NOW) == before.long.loads(570, NOW)
    assert cards[CARD].recent.loads(10, NOW) == before.recent.loads(10, NOW)
    past = once(NOW + 8 * MINUTE, reading(55))[CARD]
    assert past.recent.loads(1, NOW + 8 * MINUTE) == past.long.loads(1, NOW + 8 * MINUTE) == [55]


def test_cards_that_the_wrong_run_did_not_read_keep_their_history(once, before):
    once(NOW + 3 * DAY, reading(node="other"))
    assert idle_hours(once(NOW + 4 * MINUTE), NOW + 4 * MINUTE) == 3


def test_a_clock_that_is_wrong_in_several_ways_in_turn(once, before):
    for error in (3 * DAY, -10 * HOUR, -5 * HOUR, 400 * DAY, 3 * DAY + HOUR):
        once(NOW + error)
    assert idle_hours(once(NOW + 4 * MINUTE), NOW + 4 * MINUTE) == 3


@pytest.mark.parametrize("error", ERRORS, ids=str)
def test_two_copies_whose_clocks_disagree_both_find_idleness(once, error):
    for minutes in range(0, 121, 4):
        shown = {now: once(now) for now in (NOW + minutes * MINUTE, NOW + minutes * MINUTE + error)}
    assert all(idle_hours(cards, now) >= 2 for now, cards in shown.items())


@pytest.mark.parametrize("saves", [True, False])
def test_the_clock_of_an_open_dashboard_jumps_and_returns(tmp_path, once, before, saves):
    dashboard = LoadHistory(tmp_path, pytest.fail)
    for now in (NOW + MINUTE, NOW + 3 * DAY, NOW + 2 * MINUTE):
        dashboard.add([reading()], now)
        if saves:
            dashboard.save(now)
    assert idle_hours(dashboard.cards, now) == 3
    dashboard.save(now)
    assert idle_hours(once(now), now) == 3


def test_a_reading_that_its_source_dates_in_the_future_is_dropped(once, before):
    assert once(NOW, reading(90, at=NOW + 3 * DAY))[CARD] == before


def test_a_real_gap_is_not_idle_time(once, before):
    assert idle_hours(once(NOW + 2 * HOUR), NOW + 2 * HOUR) is None


def test_displaced_histories_are_bounded_and_leave_the_version_alone(tmp_path, once, monkeypatch):
    monkeypatch.setattr(load_history, "MIN_DISPLACED_ROWS", 5)
    for days in range(20):
        once(NOW + days * DAY)
    with closing(sqlite3.connect(tmp_path / "load.db")) as database:
        assert database.execute("SELECT count(*) FROM displaced").fetchone() == (5,)
        assert database.execute("PRAGMA user_version").fetchone() == (1,)
