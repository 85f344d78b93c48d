"""The pace of snapshots, on a clock that moves only while the feed waits."""

from types import SimpleNamespace

import pytest

from gpufleet.tui import feed
from tests.support.dashboard import Scripted, fleet_of


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ([0, 0, 0], [0.1, 0.2, 0.3]),
        ([5, 5, 5, 5], [5, 5, 5.1, 5.2]),
        ([0.16, 0.16, 0.16], [0.16, 0.2, 0.3]),
    ],
    ids=["without a break", "after a long break, only one comes at once", "after a short break"],
)
def test_idle_time_counts_as_the_next_pause(folders, monkeypatch, changes, shown):
    clock, times = SimpleNamespace(now=0), []
    monkeypatch.setattr(feed, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def pause(seconds):
        clock.now += seconds

    with fleet_of(Scripted(), folders) as fleet:
        snapshots = feed.Feed(fleet, lambda _: times.append(clock.now), pytest.fail)
        monkeypatch.setattr(snapshots._stopped, "wait", pause)
        monkeypatch.setattr(snapshots._changed, "wait", lambda _: None)
        for changed_at in (0, *changes):
            clock.now = max(clock.now, changed_at)
            snapshots._step()
    assert times[1:] == pytest.approx(shown)
