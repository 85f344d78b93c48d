"""The state files, on disks that fail and in formats old and new."""

import os
import resource
import socket
import sqlite3
import subprocess
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec
import pytest

from gpufleet.fleet.store.database import Database
from gpufleet.fleet.store.entries import Launch, Lease, Process, Teardown
from gpufleet.fleet.store.journal import Journal
from gpufleet.fleet.store.load_history import LoadHistory
from gpufleet.model import NO_SAMPLE
from gpufleet.threads import in_parallel
from tests.support.command import COMMAND, gpufleet
from tests.support.requirements import missing
from tests.support.spending import LAUNCH, finish, id_of, next_run, outcomes, start
from tests.support.waiting import wait_for

FORMATS = Path(__file__).with_name("formats")


@pytest.fixture
def journal_file(home):
    return home / ".local/state/gpufleet/journal.db"


def execute(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def fill_the_disk(pid=0):
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, 0))


@pytest.mark.slow
def test_on_a_full_disk_nothing_is_rented_but_machines_are_still_torn_down_and_reaped(pods, run):
    for name in "ab":
        pods.add_machine(name)
    run("lease", "b", "1s", "--yes")
    assert "Free some space" in gpufleet(*LAUNCH, expect=1, preexec_fn=fill_the_disk).err
    assert "is not in the journal" in gpufleet("down", "a", "--yes", preexec_fn=fill_the_disk).err
    wait_for(lambda: run("reap", "--dry-run").out)
    assert "b is gone" in gpufleet("reap", preexec_fn=fill_the_disk).out
    assert (pods.created, pods.machines) == ([], {})


def test_a_disk_that_fills_after_the_paid_call_hides_neither_the_machine_nor_its_lease(pods):
    pods.fail("launch", after=True, hook=lambda call: fill_the_disk(process.pid))
    ran = finish(process := start(*LAUNCH, "--lease", "1h"))
    assert ran.out.strip() == id_of(pods, pods.created[0])
    assert "The journal could not be updated" in ran.err
    assert next_run().nodes[0].lease_expires_at


@pytest.mark.slow
def test_on_a_read_only_home_leases_are_shown_and_nothing_is_rented(pods, run, home):
    def read_only(*arguments):
        script = 'mount --bind -o ro "$HOME" "$HOME" && exec "$@"'
        return subprocess.run(["unshare", "-rm", "sh", "-c", script, "-", *arguments], capture_output=True)

    if read_only("true").returncode:
        missing("a mount namespace, for a read-only folder")
    pods.add_machine("box")
    run("lease", "box", "4h", "--yes")
    assert b"Its lease ends in" in read_only(*COMMAND, "--once", "--format", "json").stdout
    assert b"Cannot use" in read_only(*COMMAND, *LAUNCH).stderr
    assert read_only(*COMMAND, "down", "box", "--yes").returncode == 0
    assert (pods.created, pods.machines) == ([], {})


@pytest.mark.parametrize("damage", [lambda data: b"not a database" * 99, lambda data: data[:6000]])
def test_a_damaged_journal_is_set_aside_with_a_warning_and_the_machine_is_still_shown(
    pods, run, journal_file, damage
):
    run(*LAUNCH, "--lease", "1h")
    journal_file.write_bytes(damaged := damage(journal_file.read_bytes()))
    ran = run("--once", "--format", "json")
    assert "leases and --down orders no longer hold" in ran.err
    assert ran.json["totals"]["cost_per_hour"] == 35.12
    assert [path.read_bytes() for path in journal_file.parent.glob("journal.db.damaged-*")] == [damaged]
    run("down", "train", "--yes")
    assert outcomes(run) == [("teardown", "done")]


@pytest.mark.slow
def test_a_damaged_entry_costs_only_itself(pods, run, journal_file):
    run(*LAUNCH, "--lease", "1h")
    execute(journal_file, "INSERT INTO leases VALUES ('x', 1, '{\"id\": 7'), ('y', 1, CAST(x'ff' AS TEXT))")
    assert next_run().nodes[0].lease_expires_at
    assert "is damaged and ignored" in run("down", "train", "--yes").err


def test_a_copy_that_saw_the_damage_late_leaves_the_new_file_alone(tmp_path):
    def open_database():
        return Database(tmp_path / "a.db", [["CREATE TABLE t (x)"]], lambda warning: None)

    def overtaken(database):
        if not list(tmp_path.glob("*.damaged-*")):
            (tmp_path / "a.db").write_bytes(b"not a database" * 99)
            open_database().write(lambda other: other.execute("INSERT INTO t VALUES (1)"))
        return database.execute("SELECT x FROM t").fetchall()

    open_database().write(lambda database: None)
    assert open_database().read(overtaken) == [(1,)]
    assert len(list(tmp_path.glob("*.damaged-*"))) == 1


def test_a_newer_journal_is_left_as_it_is_and_stops_launches_but_not_teardowns(pods, run, journal_file):
    run(*LAUNCH)
    execute(journal_file, "PRAGMA user_version = 99")
    before = journal_file.read_bytes()
    for command in (LAUNCH, ("reap",), ("history",)):
        assert "written by a newer gpufleet" in run(*command, expect=1).err
    run("down", "train", "--yes")
    assert (journal_file.read_bytes(), len(pods.created), pods.machines) == (before, 1, {})


def test_copies_that_start_together_lose_none_of_each_others_entries(tmp_path):
    def write(copy):
        journal = Journal(tmp_path, pytest.fail, lambda: None)
        for number in range(10):
            names = dict.fromkeys(("id", "provider", "account", "name"), f"{copy}-{number}")
            journal.put(Teardown(**names, at=datetime.now(UTC), rented=True))

    in_parallel(write, range(4))
    assert len(Journal(tmp_path, pytest.fail, lambda: None).ledger.teardowns) == 40


def test_work_counts_as_cut_off_once_its_process_is_a_zombie_or_has_had_its_time():
    now = datetime.now(UTC)

    def launch_by(process):
        names = dict.fromkeys(("id", "provider", "account", "name"), "a")
        return Launch(**names, at=now, rented=True, process=process)

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        here = launch_by(Process(socket.gethostname(), child.pid))
        assert here.in_progress(now)
        child.kill()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert not here.in_progress(now)
    elsewhere = launch_by(Process("another-host", 1))
    assert [elsewhere.in_progress(now + timedelta(minutes=late)) for late in (1, 4)] == [True, False]


def test_state_is_private_whatever_the_umask(pods, home):
    gpufleet(*LAUNCH, "--lease", "1h", preexec_fn=lambda: os.umask(0))
    paths = [*(home / ".local").rglob("*"), *(home / ".cache").rglob("*")]
    assert "journal.db" in [path.name for path in paths]
    assert [path for path in paths if path.stat().st_mode & 0o077] == []


def test_a_version_1_journal_opens_whole(tmp_path):
    execute(tmp_path / "journal.db", (FORMATS / "journal-1.sql").read_text())
    with closing(sqlite3.connect(tmp_path / "journal.db")) as database:
        tables = {Launch: "launches", Teardown: "teardowns", Lease: "leases"}
        stored = {
            kind: {
                key: msgspec.json.decode(text) for key, _, text in database.execute(f"SELECT * FROM {table}")
            }
            for kind, table in tables.items()
        }
    journal = Journal(tmp_path, pytest.fail, lambda: None)
    for kind, entries in stored.items():
        read = {entry.id: msgspec.json.decode(msgspec.json.encode(entry)) for entry in journal.entries(kind)}
        assert read.keys() == entries.keys()
        assert all(entries[key].items() <= read[key].items() for key in entries)
    ledger, then = journal.ledger, datetime(2026, 12, 1, 9, tzinfo=UTC)
    assert sorted(launch.state for launch in ledger.launches) == ["created", "sending"]
    assert (len(ledger.teardowns), len(ledger.leases), len(ledger.snoozed_until)) == (1, 1, 1)
    assert ledger.is_enforced(["0a1b2c3d"], then)


def test_a_version_1_load_history_opens_whole(tmp_path):
    execute(tmp_path / "load.db", (FORMATS / "load-1.sql").read_text())
    cards = LoadHistory(tmp_path, pytest.fail).cards
    assert list(cards) == [("lambda/node/i-1", 0), ("lambda/node/i-1", 1)]
    recent, long = (past := cards["lambda/node/i-1", 0]).recent, past.long
    assert (recent.last_step * recent.step_seconds, long.last_step * long.step_seconds) == (1796115600,) * 2
    assert (list(recent.load), list(recent.memory)) == ([90, NO_SAMPLE, 0], [50, NO_SAMPLE, 1])
    assert (list(long.load), list(long.memory)) == ([90, 0], [50, 1])


def test_a_journal_that_cannot_be_reached_is_not_taken_for_an_empty_one(pods, run, journal_file):
    run(*LAUNCH, "--lease", "1h")
    journal = Journal(folder := journal_file.parent, (warnings := []).append, lambda: None)
    assert journal.ledger.leases
    folder.rename(folder.with_name("away"))
    folder.symlink_to(folder)  # It fails as a lost NFS home does, and for root too.
    assert journal.reload().leases
    assert "cannot be read" in warnings[0]
    assert "Cannot use" in run("reap", expect=1).err


def test_a_jobs_end_leaves_alone_the_launch_and_lease_of_a_later_job_of_its_name(tmp_path):
    journal, now = Journal(tmp_path, pytest.fail, lambda: None), datetime.now(UTC)
    usual = {"provider": "prod", "account": "a", "name": "train", "rented": False}
    journal.put(teardown := Teardown(id="t", target="prod/job/train", at=now, **usual))
    later = Launch(id="l", at=now + timedelta(seconds=3), lease_seconds=60, **usual)
    journal.begin_launch(later, lambda open_launches: None)
    journal.record_created("l", "job", ["train"])
    journal.record_gone([teardown], now + timedelta(seconds=5))
    ledger = journal.ledger
    assert (len(ledger.teardowns), len(ledger.launches), len(ledger.leases)) == (0, 1, 1)
