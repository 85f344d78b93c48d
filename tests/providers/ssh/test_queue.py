"""Jobs that wait on their host, with no gpufleet running."""

import pytest

from gpufleet.errors import NoCapacity
from gpufleet.secret import Secret
from tests.lab import amd_smi
from tests.lab.image import IMAGE
from tests.support.command import write_config
from tests.support.waiting import wait_for

SLEEP = ("sleep", "1000")


def running(user, name):
    return wait_for(lambda: (job := user.job(name)).status == "running" and job, f"{name} to run")


def test_twelve_jobs_of_two_logins_run_in_turn_on_four_cards_and_never_two_on_one(hosts, ssh_user):
    scene = hosts.start().shared
    users = [ssh_user(f"{login}@gpu-01", queue=True) for login in ("team-a", "team-b")]
    run = f"""mkdir {scene}/$CUDA_VISIBLE_DEVICES || exit 9
        until [ -e {scene}/go ]; do sleep 0.1; done; sleep 0.3
        rmdir {scene}/$CUDA_VISIBLE_DEVICES"""
    jobs = [users[number % 2].launch(f"job-{number}", run=run) for number in range(12)]
    assert [job.status for job in jobs] == ["running"] * 4 + ["queued"] * 8
    assert [job.reason.partition(" in ")[0] for job in jobs[4:]] == [f"place {at}" for at in range(1, 9)]
    for user in users:
        user.provider.close()
    (scene / "go").touch()
    states = [scene / f"gpufleet-job-{job.launch_id}/state" for job in jobs]
    wait_for(lambda: all("\nexit " in state.read_text() for state in states), "all to end")
    assert [job.exit_code for job in ssh_user("gpu-01").inventory().jobs] == [0] * 12
    claims = [(state.parent / "job.json").stat().st_mtime_ns for state in states[4:]]
    assert claims == sorted(claims)


def test_a_large_job_is_not_overtaken_until_it_is_cancelled(hosts, ssh_user):
    hosts.start(gpus=2)
    user, impatient = ssh_user("team-a@gpu-01", queue=True), ssh_user("team-b@gpu-01")
    user.launch("first", command=SLEEP)
    large, small = user.launch("large", gpus=2, command=SLEEP), user.launch("small", command=SLEEP)
    assert (large.gpus, large.gpus_held, small.status) == (2, 0, "queued")
    assert (user.node().counts.free, user.node().gpus_reserved) == (0, 1)
    with pytest.raises(NoCapacity, match="has 0 of 2 free, and 2 jobs queued"):
        impatient.launch(command=SLEEP)
    user.end(large)
    assert running(user, "small").gpus_held == 1


def test_a_job_waits_only_behind_those_that_could_use_its_cards(hosts, ssh_user, home, run):
    hosts.start(gpus=2).driver.set(1, {"name": "NVIDIA L4", "memory.total": "23034 MiB"})
    user = ssh_user("gpu-01", queue=True)
    jobs = [
        user.launch(f"{model}-{at}", gpu_model=model, command=SLEEP)
        for model in ("H100", "L4")
        for at in "12"
    ]
    assert [job.reason for job in jobs] == [None, "place 1 in the queue of gpu-01"] * 2
    write_config(home, {"lab": {"type": "ssh", "hosts": ["gpu-01"]}})
    assert "H100" not in run("ls", "--filter", "name:L4-2").out
    user.end(jobs[2])
    assert (running(user, "L4-2").gpu_model, user.job("H100-2").status) == ("L4", "queued")


@pytest.mark.parametrize("spoilt", [{"memory.used": "9000 MiB"}, {"remapped_rows.failure": "Yes"}])
def test_a_card_that_was_taken_by_hand_or_broke_meanwhile_is_passed_over(hosts, ssh_user, tmp_path, spoilt):
    host = hosts.start(gpus=2, image=True)
    user = ssh_user("gpu-01", queue=True)
    holder = user.launch("holder", gpus=2, command=SLEEP)
    (tmp_path / "work").mkdir()
    (tmp_path / "work/file").write_text("sent\n")
    run = "cat file; echo $TOKEN $MASTER_PORT; env | grep LAB_GPU"
    job = user.launch(image=IMAGE, workdir=tmp_path / "work", secrets={"TOKEN": Secret("tok-en")}, run=run)
    host.driver.set(0, spoilt)
    user.end(holder)
    assert user.log(job, follow=True) == "sent\ntok-en 29501\nLAB_GPU_1=yes\n"


def test_a_container_that_outlives_its_supervisor_keeps_its_card_from_the_queue(hosts, ssh_user):
    host = hosts.start(gpus=2, image=True)
    user = ssh_user("gpu-01", queue=True)
    orphan, other = user.launch("orphan", image=IMAGE), user.launch("other", command=SLEEP)
    wait_for(lambda: host.run("podman ps -q"), "its container")
    host.run(f"kill -KILL {orphan.handle.hosted.supervisor}")
    user.launch(command=SLEEP)
    user.end(other)
    job = running(user, "train")
    assert [card.jobs for card in user.node().cards] == [(orphan.id,), (job.id,)]


def test_a_job_that_can_no_longer_start_fails_and_lets_the_next_one_run(hosts, ssh_user):
    host = hosts.start(gpus=2)
    user = ssh_user("gpu-01", queue=True)
    holder = user.launch("holder", gpus=2, command=SLEEP)
    total_gib = int(host.run("grep MemTotal /proc/meminfo").split()[1]) / 2**20
    user.launch("greedy", memory_gib=total_gib - 0.06, command=SLEEP)
    user.launch("large", gpus=2, command=SLEEP)
    user.launch(command=SLEEP)
    host.driver.unknown_fields.add("remapped_rows.failure")
    host.driver.set(0, {"ecc.errors.uncorrected.volatile.total": "1"})
    user.end(holder)
    job = running(user, "train")
    assert user.node().cards[1].jobs == (job.id,)
    assert "too little memory" in user.job("greedy").reason
    assert "a card broke" in user.job("large").reason


def test_on_amd_cards_a_job_waits_for_memory_that_someone_else_uses(hosts, ssh_user):
    host, cards = hosts.start(), [amd_smi.device(f"0000:{bus}:00.0", used=9000) for bus in ("0c", "22")]
    amd_smi.install(host, cards)
    user = ssh_user("gpu-01", queue=True)
    job = user.launch(run="echo $ROCR_VISIBLE_DEVICES")
    host.run(f"echo 0 >{amd_smi.memory_file(cards[1])}")
    assert (job.status, user.log(job, follow=True)) == ("queued", "0\n")


def test_after_a_reboot_nothing_runs_or_waits_and_the_queue_works(hosts, ssh_user):
    host = hosts.start(gpus=1)
    user = ssh_user("gpu-01", queue=True)
    for name in ("runs", "waits"):
        user.launch(name, command=SLEEP)
    host.reboot()
    user = ssh_user("gpu-01", queue=True)
    assert {(job.status, job.reason) for job in user.inventory().jobs} == {
        ("failed", "the machine restarted")
    }
    holder = user.launch("holder", command=SLEEP)
    assert user.launch(command=SLEEP).reason == "place 1 in the queue of gpu-01"
    user.end(holder)
    running(user, "train")


def test_a_job_joins_the_shortest_queue_and_none_that_could_never_serve_it(hosts, ssh_user):
    hosts.start("gpu-01", 1)
    hosts.start("gpu-02", 1)
    user = ssh_user("gpu-[01-02]", queue=True)
    jobs = [user.launch(f"job-{number}", command=SLEEP) for number in range(4)]
    assert {job.queue for job in jobs[2:]} == {"gpu-01", "gpu-02"}
    for too_much in ({"gpus": 2}, {"memory_gib": 10**6}):
        with pytest.raises(NoCapacity):
            user.launch(command=SLEEP, **too_much)


def test_the_command_queues_only_with_the_setting_and_lists_and_cancels_what_waits(hosts, home, run):
    hosts.start(gpus=1)
    settings = {"type": "ssh", "hosts": ["gpu-01"]}
    write_config(home, {"lab": settings})
    run("launch", "--name", "first", "--gpus", "1", "--yes", "--", *SLEEP)
    second = ("launch", "--name", "second", "--gpus", "1", "--yes", "--", *SLEEP)
    run(*second, expect=1)
    write_config(home, {"lab": {**settings, "queue": True}})
    assert "will queue" in run(*second).err
    assert "place 1 in the queue of gpu-01" in run("describe", "second").out.lower()
    [queue] = run("--view", "queues", "--format", "json").json["queues"]
    assert (queue["name"], queue["gpus_used"], queue["jobs_queued"]) == ("gpu-01", 1, 1)
    run("down", "second", "--yes")
    assert [job["name"] for job in run("ls", "--format", "json").json["jobs"]] == ["first"]
