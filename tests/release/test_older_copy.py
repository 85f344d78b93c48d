"""The release may still run from cron, beside this version. It must act on what this version stores."""

import io
import subprocess
import tarfile
from datetime import UTC, datetime, timedelta

import pytest

from tests.release.test_plugin import launch
from tests.support.command import gpufleet
from tests.support.requirements import REPOSITORY
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

RELEASE = "19365d4"


@pytest.fixture(scope="module")
def released_source(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE, "gpufleet"], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the commit {RELEASE}: fetch the whole history")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.fixture
def released(released_source, acme, home):
    """Runs the released command in the test's home folder."""
    acme.configure("cloud", "cluster")

    def run_released(*arguments, **options):
        ran = gpufleet(*arguments, cwd=released_source, **options)  # `python -m` looks there first.
        assert "warning" not in ran.err
        assert not list(home.rglob("*.damaged-*"))
        return ran

    return run_released


def test_it_reads_the_history(run, released):
    launch(run, "ended", "--lease", "1h")
    launch(run, "wide", "--nodes", "2", gpus="H100:8")
    run("down", "ended", "--yes")
    ours, theirs = (
        [
            (it["action"], it["name"], it["outcome"])
            for it in command("history", "--format", "json").json["history"]
        ]
        for command in (run, released)
    )
    assert len(ours) == 3
    assert theirs == ours


def test_it_enforces_the_orders_that_are_due_and_no_others(run, acme, released):
    for name, *flags in (("due", "--lease", "1s"), ("moved", "--lease", "1s"), ("done", "--down"), ("kept",)):
        launch(run, name, *flags)
    run("lease", "moved", "4h", "--yes")
    acme.cloud.put("done", job="succeeded")
    wait_for(lambda: "due" in run("reap", "--dry-run").out)
    released("reap")
    assert set(acme.cloud.rows) == {"key-moved", "key-kept"}


def test_it_finds_idleness_in_the_load_history(run, acme, released):
    acme.cloud.put("idle", status="ready", load=0, measured_minutes=180)
    run("--once")
    acme.cloud.put("idle", measured_minutes=0)
    (problem,) = released("--format", "json").json["problems"]
    assert problem["kind"] == "idle"
    assert round((datetime.now(UTC) - datetime.fromisoformat(problem["since"])) / timedelta(hours=1)) == 3
