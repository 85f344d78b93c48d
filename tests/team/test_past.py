"""What is recorded, and what `events` and `usage` make of it."""

import csv
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from benchmarks import month
from gpufleet.secret import Secret
from tests.support.dashboard import Scripted, fleet_of
from tests.support.rows import job, node
from tests.support.spending import LAUNCH

START = datetime(2026, 3, 1, tzinfo=UTC)


class Recording:
    def __init__(self, folders):
        self.provider, self.now = Scripted(), START
        self.fleet = fleet_of(self.provider, folders, clock=lambda: self.now)

    def shows(self, *nodes, jobs=(), minutes=1):
        """The first round counts the minute before it."""
        self.provider.nodes, self.provider.jobs = nodes, jobs
        for _ in range(minutes):
            self.fleet.recorder.record(self.fleet.collect(120))
            self.now += timedelta(minutes=1)

    def events(self):
        return self.fleet.past.events(START, self.now, 1000)[::-1]

    def usage(self, key, since=START):
        report = self.fleet.past.usage(key, since, self.now)
        return {it.name: (round(it.gpu_hours, 3), it.cost and round(it.cost, 3)) for it in report.groups}


@pytest.fixture
def recording(folders):
    with (made := Recording(folders)).fleet:
        yield made


def test_what_was_seen_to_happen_is_in_the_timeline_once(recording):
    busy, extra = node("a", used=8, free=0, holder="train"), node("b", cost_per_hour=80.0)
    train = job("train", [busy], image="trainer:1")
    recording.shows(node("a"), minutes=2)
    recording.shows(busy, jobs=[train], minutes=2)
    recording.shows(node("a"), jobs=[replace(train, status="failed", reason="OOMKilled")], minutes=2)
    recording.shows(node("a", status="down"), minutes=2)
    recording.shows(node("a"), minutes=2)
    recording.shows(node("a"), extra, minutes=2)
    recording.shows(node("a"), minutes=2)
    assert sorted((it.at.minute, it.kind, it.name) for it in recording.events()) == [
        (2, "job-started", "train"),
        (4, "job-oom", "train"),
        (6, "node-failed", "a"),
        (8, "node-recovered", "a"),
        (10, "node-added", "b"),
        (10, "spend", "prod"),
        (12, "node-gone", "b"),
    ]
    assert recording.events()[1].facts["Image"] == "trainer:1"


def test_the_time_before_the_first_recording_is_a_gap(recording):
    recording.shows(node("a"), minutes=2)
    found = recording.fleet.past.events(START - timedelta(hours=2), recording.now, 10)
    assert [it.message for it in found] == ["Nothing was watching for 2h."]


def test_a_recorder_with_an_older_listing_sees_no_jump_in_spend(recording, folders):
    recording.shows(node("a", cost_per_hour=8.0), node("b", cost_per_hour=80.0), minutes=2)
    with fleet_of(recording.provider, folders, clock=lambda: recording.now) as behind:
        behind.collect(120)
        recording.now += timedelta(seconds=10)
        recording.shows(node("a", cost_per_hour=8.0))
        behind.recorder.record(behind.snapshot())
    assert [it.kind for it in recording.events()] == ["node-gone"]


@pytest.mark.parametrize("action", ["stop", "down"])
def test_a_job_that_went_with_its_machine_is_not_told_as_removed_by_someone_else(ann, runpod, action):
    runpod.add_machine("box")
    with ann.fleet() as recording:
        recording.recorder.record(recording.collect(120))
        ann(action, "box", "--yes")
        recording.recorder.record(recording.collect(120))
    assert [(it["kind"], it["actor"]) for it in ann.events()] == [(action, "ann")]


def test_a_provider_that_cannot_be_read_makes_nothing_gone_and_is_not_counted(recording):
    recording.shows(node("a"), minutes=31)
    recording.provider.failure = OSError("no route")
    recording.shows(minutes=29)
    recording.provider.failure = None
    recording.shows(node("a"), minutes=31)
    assert [(it.kind, it.message) for it in recording.events()] == [("gap", "Nothing was watching for 30m.")]
    assert recording.usage("model") == {"H100-SXM": (8, None)}


@pytest.mark.slow
def test_groups_add_up_to_the_fleet_at_the_price_in_force_at_the_time(recording):
    for price, minutes in ((8.0, 61), (16.0, 60)):
        host = node("a", used=2, free=6, holder="train", cost_per_hour=price)
        train = job("train", [host], owner="ana", namespace="vision", labels={"team": "red"})
        recording.shows(host, jobs=[train], minutes=minutes)
    for key, name in (
        ("owner", "ana"),
        ("namespace", "vision"),
        ("label:team", "red"),
        ("label:x", "(none)"),
    ):
        assert recording.usage(key) == {name: (4, 6), "(not held)": (12, 18)}
    assert recording.usage("provider") == {"prod": (16, 24)}


def test_a_label_that_tells_single_jobs_apart_is_not_kept(recording):
    hosts = [node(f"n{it}", used=1, free=0, holder=f"j{it}") for it in range(301)]
    jobs = [job(f"j{n}", [it], labels={"run": str(n), "team": "red"}) for n, it in enumerate(hosts)]
    recording.shows(*hosts, jobs=jobs, minutes=2)
    assert (list(recording.usage("label:run")), list(recording.usage("label:team"))) == (["(none)"], ["red"])


def test_days_are_kept_for_thirteen_months(recording):
    recording.shows(node("a"), minutes=61)
    for days, left in ((390, {"H100-SXM": (8, None)}), (10, {})):
        recording.now += timedelta(days=days)
        recording.shows(node("a"))
        assert recording.usage("model") == left


@pytest.mark.slow
def test_a_simulated_day_with_two_recorders_is_within_one_percent(store, tmp_path):
    location = store.location_for("ann")
    lines, worst = month.simulate(1, 1, tmp_path, Secret(location) if "://" in location else store.folder)
    assert worst < month.TOLERANCE, lines


@pytest.mark.slow
def test_each_action_is_in_the_timeline_with_its_actor_under_the_readers_provider_name(ann, bob):
    ann(*LAUNCH)
    for arguments in (("stop", "train"), ("start", "train"), ("lease", "train", "2h")):
        bob(*arguments, "--yes")
    ann("down", "train", "--yes")
    told = [(it["kind"], it["actor"], it["provider"]) for it in bob.events()]
    actors = {"launch": "ann", "stop": "bob", "start": "bob", "lease": "bob", "down": "ann"}
    assert told == [(*it, "bob-cloud") for it in actors.items()]
    assert [it["kind"] for it in bob.events("--filter", "actor:ann")] == ["launch", "down"]


def test_the_vendors_bill_stands_beside_the_estimate(member, runpod):
    ann = member("ann", None)
    assert "ann-cloud billed $12.34; the estimate is $0.00" in ann("usage").out
    runpod.fail("get_bill", 403)
    report = ann("usage", "--format", "json").json
    assert (report["coverage"], report["bills"][0]["billed"]) == (0, None)


@pytest.mark.slow
def test_the_demo_has_a_month_behind_it_and_each_grouping_gives_one_total(run):
    totals = set()
    for key in ("owner", "namespace", "provider", "model", "label:team"):
        asked = ("--demo", "usage", "--since", "28d", "--until", "2d", "--group-by", key)
        rows = list(csv.DictReader(run(*asked, "--format", "csv").out.splitlines()))
        totals.add(sum(float(it["gpu_hours"]) for it in rows))
    assert min(totals) > 50_000
    assert min(totals) == pytest.approx(max(totals), rel=0.005)


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (("usage", "--since", "lately"), "lately"),
        (("usage", "--since", "1d", "--until", "2d"), "The period is empty"),
        (("usage", "--group-by", "label:"), "label:KEY"),
        (("events", "--since", "2999-01-01"), "The period is empty"),
        (("events", "--filter", "colour:red"), "colour"),
    ],
)
def test_a_period_or_key_that_makes_no_sense_is_refused(run, arguments, why):
    assert why in run("--demo", *arguments, expect=2).err
