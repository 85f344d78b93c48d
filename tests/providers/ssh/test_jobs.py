import shutil
import subprocess
import sys

import pytest

from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled, ProviderError, Rejected
from gpufleet.providers.ssh import provider
from gpufleet.sdk.ssh import jobs
from gpufleet.secret import Secret
from tests.lab.image import IMAGE
from tests.support.requirements import REPOSITORY
from tests.support.ssh_user import soon
from tests.support.waiting import wait_for

UNTIL_TOLD = "until [ -e ~/go ]; do sleep 0.1; done"


def kill_supervisor(host, job):
    host.run(f"kill -KILL {job.handle.hosted.supervisor}")


@pytest.mark.parametrize("image", [None, IMAGE])
def test_exit_codes_are_kept_for_a_later_run(hosts, ssh_user, image):
    hosts.start(image=bool(image))
    user = ssh_user("gpu-01")
    for name, command in {"good": ("true",), "bad": ("sh", "-c", "exit 7"), "typo": ("no-such",)}.items():
        user.launch(name, image=image, command=command)
    user.provider.close()
    later = ssh_user("gpu-01")
    good, bad, typo = map(later.finished, ("good", "bad", "typo"))
    assert (good.status, good.exit_code, bad.status, bad.exit_code) == ("succeeded", 0, "failed", 7)
    assert (typo.status, "no-such" in later.log(typo)) == ("failed", True)
    assert later.node().counts.free == 4


def test_a_container_that_ran_out_of_memory_says_so(hosts, ssh_user):
    host = hosts.start(image=True)
    limited = "create --memory=16m --memory-swap=16m"
    host.install("podman", f'[ "$1" != create ] || {{ shift; set -- {limited} "$@"; }}; /usr/bin/podman "$@"')
    user = ssh_user("gpu-01")
    user.launch(image=IMAGE, command=("tail", "/dev/zero"))
    job = user.finished()
    assert (job.status, job.exit_code, job.reason) == ("failed", 137, "out of memory")


def test_following_survives_a_dropped_connection_without_repeats_and_ends_with_the_job(
    hosts, ssh_user, monkeypatch
):
    monkeypatch.setattr(jobs, "RECONNECT_SECONDS", 0.05)
    monkeypatch.setattr(jobs, "FOLLOW_SECONDS", 1)
    host = hosts.start()
    user = ssh_user("gpu-01")
    stream = user.stream(
        user.launch(run=f"printf 'one\\r\\303'; {UNTIL_TOLD}; printf '\\251 two'"), follow=True
    )
    assert next(stream) == b"one\r\xc3"
    host.drop_connections()
    (host.home() / "go").touch()
    assert b"".join(stream) == b"\xa9 two"


def test_a_watch_learns_at_once_that_a_followed_job_has_ended(hosts, ssh_user, monkeypatch):
    host = hosts.start()
    user = ssh_user("gpu-01")
    monkeypatch.setattr(user.provider, "refresh_seconds", 1000)
    monkeypatch.setattr(provider, "LONGEST_PAUSE_SECONDS", 1000)
    job = user.launch(run=UNTIL_TOLD)
    watch = user.provider.watch(soon())
    assert not next(watch).jobs[0].finished
    (host.home() / "go").touch()
    user.log(job, follow=True)
    assert any(inventory.jobs[0].finished for inventory in watch)


def test_a_tail_gives_the_last_lines(hosts, ssh_user):
    hosts.start()
    user = ssh_user("gpu-01")
    user.launch(command=("seq", "100000"))
    job = user.finished()
    assert user.log(job, tail=2) == "99999\n100000\n"
    assert user.log(job, tail=0, follow=True) == ""
    assert user.log(job).split() == [str(number) for number in range(1, 100001)]


def test_following_ends_on_cancel_and_on_teardown(hosts, ssh_user):
    hosts.start()
    user, deadline = ssh_user("gpu-01"), Deadline()
    job = user.launch(run="echo up; sleep 1000")
    cancelled, followed = user.stream(job, deadline, follow=True), user.stream(job, follow=True)
    assert next(cancelled) == next(followed) == b"up\n"
    deadline.cancel()
    with pytest.raises(Cancelled):
        next(cancelled)
    user.end(job)
    assert b"up" not in b"".join(followed)
    with pytest.raises(ProviderError, match="log is gone"):
        user.log(job)


def test_teardown_ends_all_of_a_job_and_nothing_else_and_keeps_its_files(hosts, ssh_user):
    host = hosts.start()
    user = ssh_user("gpu-01")
    user.launch("other", command=("sleep", "1004"))
    escapees = "setsid sleep 1001 & env -i sleep 1002 & (trap '' TERM; sleep 1003) &"
    job = user.launch(run=f"{escapees} touch checkpoint; echo up; wait")
    user.await_log(job, "up")
    [note] = user.end(job)
    left = [line for line in host.run("ps -e -o args=").splitlines() if line.startswith("sleep 100")]
    assert left == ["sleep 1004"]
    assert (host.home() / "gpufleet-jobs" / job.launch_id / "checkpoint").exists()
    assert job.launch_id in note


def test_teardown_spares_a_job_that_this_one_launched(driver, ssh_user, tmp_path, home, monkeypatch):
    user = ssh_user("localhost")
    sweep = user.launch("sweep", command=("true",))
    with monkeypatch.context() as inside_the_sweep:
        inside_the_sweep.setenv("GPUFLEET_JOB", f"{tmp_path}/gpufleet-job-{sweep.launch_id}")
        user.launch("trial", run=UNTIL_TOLD)
    try:
        user.end(sweep)
    finally:
        (home / "go").touch()
    assert user.finished("trial").exit_code == 0


def test_a_job_that_is_still_starting_can_be_torn_down(hosts, ssh_user, tmp_path):
    host = hosts.start()
    user = ssh_user("gpu-01")
    user.provider.submit(user.plan(workdir=tmp_path, run="true"), soon())
    supervisor = user.job().handle.hosted.supervisor
    user.end(user.job())
    wait_for(lambda: str(supervisor) not in host.run("ps -e -o pid=").split())


def test_a_container_that_outlives_its_supervisor_keeps_its_cards(hosts, ssh_user):
    host = hosts.start(image=True)
    user = ssh_user("gpu-01")
    job = user.launch(image=IMAGE, run="echo up; until [ -e /tmp/go ]; do sleep 0.1; done; exit 5")
    user.await_log(job, "up")
    kill_supervisor(host, job)
    wait_for(lambda: "supervisor" in (user.job().reason or ""))
    assert (user.job().status, user.node().counts.used) == ("running", 1)
    teammate = ssh_user("team-a@gpu-01")
    assert (teammate.job().status, teammate.node().counts.used) == ("unknown", 1)
    host.run(f"podman exec gpufleet-{job.launch_id} touch /tmp/go || true")
    assert user.finished().exit_code == 5


def test_a_process_that_outlives_its_supervisor_keeps_its_cards_and_can_be_ended(hosts, ssh_user):
    host = hosts.start()
    user = ssh_user("gpu-01")
    job = user.launch(run="echo up; sleep 1000")
    user.await_log(job, "up")
    kill_supervisor(host, job)
    assert (user.job().status, user.node().counts.used) == ("running", 1)
    user.end(job)
    assert "sleep 1000" not in host.run("ps -e -o args=")


def test_other_peoples_work_is_listed_and_cannot_be_ended(hosts, ssh_user):
    host = hosts.start(image=True)
    as_team = "setpriv --reuid 61001 sleep 1000 >/dev/null 2>&1 & echo $!"
    pid = int(host.run(as_team))
    host.run(f"podman run -d --network none --name notebook {IMAGE}")
    host.driver.add_process(0, pid, "/opt/a, b/python")
    host.driver.add_process(1, pid, "/opt/a, b/python")
    host.driver.add_process(1, int(host.run("podman inspect -f '{{.State.Pid}}' notebook")))
    user = ssh_user("gpu-01")
    process, container = user.inventory().jobs
    assert (process.name, process.owner, process.gpus, process.gpus_held) == (
        f"python-{pid}",
        "team-a",
        2,
        1.5,
    )
    assert (container.name, container.kind, container.image) == ("notebook", "container", IMAGE)
    assert process.actions == container.actions == frozenset()
    facts = user.provider.describe(process, soon()).facts
    assert [fact.value for fact in facts] == ["python of team-a on GPU 0,1"]
    for target in (process, user.node()):
        with pytest.raises(Rejected):
            user.provider.terminate(target, soon())
    host.run(f"kill -0 {pid}")


@pytest.mark.parametrize("image", [None, IMAGE])
def test_a_jobs_own_processes_are_not_listed_twice(hosts, ssh_user, image):
    host = hosts.start(image=bool(image))
    user = ssh_user("gpu-01")
    job = user.launch(image=image, run="setsid sleep 1000 & wait")
    rows = wait_for(
        lambda: [row for row in host.run("ps -e -o pid=,args=").split("\n") if row.endswith(" sleep 1000")]
    )
    host.driver.add_process(0, rows[0].split()[0])
    assert [listed.id for listed in user.inventory().jobs] == [job.id]


@pytest.mark.parametrize(
    ("image", "target", "typed", "shown"),
    [
        (None, "nodes", "whoami", "root"),
        (None, "jobs", "pwd", "gpufleet-jobs/"),
        (IMAGE, "jobs", "env", "SKYPILOT_NUM_NODES=1"),
    ],
)
def test_a_shell_opens_on_the_host_or_inside_the_job(hosts, ssh_user, tmp_path, image, target, typed, shown):
    hosts.start(image=bool(image))
    user = ssh_user("gpu-01")
    user.await_log(user.launch(image=image, run="echo up; sleep 1000"), "up")
    program = f"""
import pathlib, sys
from gpufleet.storage import Folders
from tests.support.ssh_user import SshUser
user = SshUser(Folders(*[pathlib.Path({str(tmp_path)!r})] * 2), hosts=("gpu-01",))
sys.exit(user.provider.shell(user.inventory().{target}[0], None))
"""
    done = subprocess.run(
        [sys.executable, "-c", program],
        input=f"{typed}\nexit 4\n",
        capture_output=True,
        text=True,
        cwd=REPOSITORY,
    )
    assert (done.returncode, shown in done.stdout) == (4, True), done.stderr


@pytest.mark.parametrize("shell", ["bash", "busybox"])
def test_everything_works_where_sh_is_not_dash(hosts, ssh_user, tmp_path, shell):
    host = hosts.start()
    (host.folder / "bin/sh").symlink_to(shutil.which(shell))
    host.driver.unknown_fields = {"gpu_recovery_action"}
    host.driver.set(0, {"remapped_rows.failure": "Yes"})
    (tmp_path / "code").mkdir()
    (tmp_path / "code/word").write_text("hello")
    user = ssh_user("gpu-01")
    job = user.launch(workdir=tmp_path / "code", run="cat word; sleep 1000", secrets={"K": Secret("v")})
    stream = user.stream(job, follow=True)
    assert next(stream) == b"hello"
    assert [card.state for card in user.node().cards] == ["unavailable", "used", "free", "free"]
    user.end(job)
    assert b"hello" not in b"".join(stream)
    assert "sleep 1000" not in host.run("ps -e -o args=")


def test_following_ends_with_a_job_that_left_a_process_behind(hosts, ssh_user):
    hosts.start()
    user = ssh_user("gpu-01")
    assert user.log(user.launch(run="sleep 1000 & echo done"), follow=True) == "done\n"
