"""QOS, accounts and the past, on a real Slurm with its database."""

import pytest

from gpufleet.providers.slurm import ended
from tests.support.command import write_config
from tests.support.slurm import Listed, jobs_by_name
from tests.support.waiting import wait_for


@pytest.fixture
def slurm(slurm_with_accounts):
    return slurm_with_accounts


def configure(home, **settings):
    write_config(home, {"hpc": {"type": "slurm", "host": "ana", **settings}})


def launch(run, name, *flags, expect=0):
    return run("launch", "--name", name, *flags, "--yes", "--", "sleep", "600", expect=expect).err


def test_the_limits_of_a_qos(slurm, run, home):
    configure(home, qos="small", account="research")
    assert "QOS small allows 2 GPUs a user, and it asks for 3" in launch(
        run, "big", "--gpus", "H100:3", expect=None
    )
    assert "QOS small allows 1h" in launch(run, "long", "--lease", "2h", expect=None)
    launch(run, "first", "--gpus", "H100:2")
    wait_for(lambda: slurm.run("squeue -h -t running -o '%q %a'") == "small research")
    assert "It will wait: QOS small allows 2 GPUs a user, and ana holds 2" in launch(
        run, "second", "--gpus", "H100"
    )
    wait_for(lambda: "QOSMax" in slurm.run("squeue -h -o %r"))
    assert (
        jobs_by_name(run)["second"]["reason"] == "over quota: QOS small allows 2 GPUs a user, and ana holds 2"
    )
    queues = run("--once", "--view", "queues", "--format", "json").json["queues"]
    (small,) = (it for it in queues if it["name"] == "small")
    assert (small["kind"], small["gpus_limit"], small["gpus_used"], small["gpus_queued"]) == ("QOS", 2, 2, 1)


def test_partitions_that_want_another_account_or_qos(slurm, run, home, open_slurm):
    slurm.run("scontrol update PartitionName=main AllowAccounts=teaching")
    slurm.run("scontrol update PartitionName=short AllowQos=small")
    seen = Listed(open_slurm())
    assert (seen.nodes["a100-1"].reason, seen.states("h100-1")) == (
        "partition main admits none of your accounts",
        "f" * 8,
    )
    assert "Set `qos` to small" in launch(run, "train", "--queue", "short", expect=None)
    configure(home, account="teaching")
    assert "Set `account` to research" in launch(run, "train", "--queue", "short", expect=None)


def test_a_new_user_sees_last_month_at_once(slurm, run, home):
    jobs = [
        slurm.submit("-J fit --gres=gpu:h100:4", "true"),
        slurm.submit("-J 'bad\nname' --gres=gpu:a100:1", "exit 3", user="ben"),
        slurm.submit("-J untyped -p staff --gres=gpu:2", user="ben", until="RUNNING"),
        slurm.submit("-J cpu", "true"),
    ]
    slurm.run(f"scancel {jobs[2]}", "ben")
    slurm.await_accounts(jobs)
    times = ", ".join(f"time_{it} = unix_timestamp() - 864000" for it in ("submit", "eligible", "start"))
    slurm.sql(f"update lab_job_table set {times}, time_end = time_start + 36000")
    configure(home, rates={"H100": 2, "A100": 1})
    for _ in range(2):  # The second time adds nothing.
        usage = run("usage", "--since", "30d", "--format", "json").json
        found = {
            it["name"]: (it["gpu_hours"], it["cost"], it["unpriced_gpu_hours"]) for it in usage["groups"]
        }
        assert found == {"ana": pytest.approx((40, 80, 0)), "ben": pytest.approx((30, 10, 20))}
    assert usage["coverage"] > 0.99
    by_model = run("usage", "--group-by", "model", "--format", "json").json["groups"]
    assert {it["name"] for it in by_model} == {"H100", "A100", "V100"}
    events = run("events", "--since", "30d", "--format", "json").json["events"]
    assert sorted(
        (it["name"], it["message"]) for it in events if it["kind"] not in ("job-started", "gap")
    ) == [
        ("bad", "It failed after 10h: exit code 3"),
        ("fit", "It succeeded after 10h."),
        ("untyped", "It failed after 10h: cancelled by ben"),
    ]


def test_without_accounts_the_past_stays_unobserved(slurm_lab, home, run):
    slurm_lab.write_ssh_config(home / ".ssh/config")
    configure(home)
    ran = run("usage", "--format", "json")
    assert (ran.json["coverage"], "cannot be filled in" in ran.err) == (0, False)


def test_a_database_that_hangs_does_not_hold_up_the_listing(slurm, run, monkeypatch):
    monkeypatch.setattr(ended, "ACCOUNTS_SECONDS", 1)
    slurm.submit("-J train --gres=gpu:1", until="RUNNING")
    slurm.signal("slurmdbd", "STOP")
    try:
        assert list(jobs_by_name(run)) == ["train"]
        assert "The accounts cannot be read: timed out" in run("doctor", expect=None).out
    finally:
        slurm.signal("slurmdbd", "CONT")
