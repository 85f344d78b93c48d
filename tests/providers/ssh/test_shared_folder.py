"""Every login can write to a host's shared folder, so nothing in it is taken on trust."""

import os
import shutil
from pathlib import Path

import pytest

from gpufleet.errors import ProviderError, Rejected
from tests.support.ssh_user import soon
from tests.support.waiting import wait_for


@pytest.fixture
def user(driver, ssh_user):
    return ssh_user("localhost")


def folder_of(job, root):
    return root / f"gpufleet-job-{job.launch_id}"


def test_a_log_that_is_a_link_is_not_read(user, tmp_path):
    job = user.launch(command=("true",))
    (tmp_path / "diary").write_text("not a log")
    (folder_of(job, tmp_path) / "log").unlink()
    (folder_of(job, tmp_path) / "log").symlink_to(tmp_path / "diary")
    with pytest.raises(ProviderError, match="log is gone"):
        user.log(job)


def test_links_and_lookalike_names_are_no_jobs_and_hide_none(user, tmp_path):
    job = user.launch(command=("sleep", "1000"))
    try:
        real = folder_of(job, tmp_path)
        (tmp_path / "gpufleet-job-0123456789ab").symlink_to(real)
        lookalike = shutil.copytree(real, f"{real}\nagain")
        with Path(lookalike, "state").open("a") as state:
            state.write("exit 0\n")
        assert [(listed.id, listed.status) for listed in user.inventory().jobs] == [(job.id, "running")]
    finally:
        user.end(job)


def test_pipes_in_place_of_the_locks_block_nothing(user, tmp_path):
    for lock in ("gpufleet-lock", "gpufleet-stuck"):
        os.mkfifo(tmp_path / lock)
    assert user.node().counts.free == 2
    with pytest.raises(Rejected, match="cannot open the folder"):
        user.launch(command=("true",))


def test_nothing_is_written_to_a_folder_that_took_a_jobs_name(user, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "bundle").write_text("the task's files")
    plan = user.plan(workdir=tmp_path / "code", run="true")
    launched = user.provider.submit(plan, soon())
    job = user.job()
    try:
        real = folder_of(job, tmp_path).rename(tmp_path / "real")
        (tmp_path / "other/private").mkdir(parents=True)
        folder_of(job, tmp_path).symlink_to(tmp_path / "other")
        with pytest.raises(ProviderError, match="torn down"):
            user.provider.hand_over(plan, launched, tmp_path / "bundle", lambda *_: None, soon())
        assert [path.name for path in (tmp_path / "other").rglob("*")] == ["private"]
    finally:
        folder_of(job, tmp_path).unlink()
        real.rename(folder_of(job, tmp_path))
        user.end(job)


def test_a_supervisor_records_the_end_in_its_own_folder(user, tmp_path):
    job = user.launch(run="until [ -e ~/go ]; do sleep 0.1; done")
    real = folder_of(job, tmp_path).rename(tmp_path / "real")
    folder_of(job, tmp_path).mkdir()
    (Path.home() / "go").touch()
    wait_for(lambda: "exit 0" in (real / "state").read_text(), "the job to end")
    assert not list(folder_of(job, tmp_path).iterdir())


def test_a_jobs_log_and_files_are_private(user, tmp_path, home):
    job = user.launch(command=("true",))
    paths = (folder_of(job, tmp_path) / "log", home / "gpufleet-jobs" / job.launch_id)
    assert [path.stat().st_mode & 0o077 for path in paths] == [0, 0]
