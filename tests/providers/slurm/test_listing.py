"""What is free, and who holds the rest, on a real Slurm."""

import pytest

from gpufleet.providers.slurm import cluster
from gpufleet.sdk import ProviderError
from tests.support.command import write_config
from tests.support.slurm import Listed, jobs_by_name, on_login_node, soon
from tests.support.waiting import wait_for


@pytest.fixture(params=["detailed", "inferred"])
def either_way(request, monkeypatch):
    """On a large cluster, scontrol is not asked which cards each job has."""
    if request.param == "inferred":
        monkeypatch.setattr(cluster, "MOST_JOBS_DETAILED", 0)


def test_a_job_holds_what_slurm_gave_it(slurm, open_slurm, either_way):
    slurm.submit("-J whole --exclusive --gres=gpu:1 -w a100-1", until="RUNNING")
    slurm.submit("-J spread --gpus=3 -w h100-[1-2]", until="RUNNING")
    slurm.submit("-J tasks -n2 --gpus-per-task=1 -w h100-2 -N1", until="RUNNING")
    slurm.submit("-J het --gres=gpu:1 -w h100-1 : --gres=gpu:2 -w h100-2", until="RUNNING")
    slurm.submit("-J cpu -w h100-1", until="RUNNING")
    seen = Listed(open_slurm())
    assert {name: job.gpus for name, job in seen.jobs.items()} == {
        "whole": 4,
        "spread": 3,
        "tasks": 2,
        "het": 3,
        "cpu": 0,
    }
    assert all(job.gpus == job.gpus_held for job in seen.jobs.values())
    assert [it.name.partition("+")[2] for it in seen.jobs["het"].replicas] == ["0", "1"]
    assert all(card.jobs for node in seen.nodes.values() for card in node.cards if card.state == "used")


def test_cards_go_to_the_jobs_that_have_them(slurm, open_slurm):
    first = slurm.submit("-J first --gres=gpu:2 -w h100-1", until="RUNNING")
    slurm.submit("-J second --gres=gpu:1 -w h100-1", until="RUNNING")
    slurm.run(f"scancel {first}")
    slurm.await_job(first, "CANCELLED")
    slurm.submit("-J third --gres=gpu:1 -w h100-1", until="RUNNING")
    seen = Listed(open_slurm())
    assert (seen.cards_of("second"), seen.cards_of("third")) == ({"h100-1": [2]}, {"h100-1": [0]})
    assert (seen.jobs["first"].status, seen.jobs["first"].reason) == ("failed", "cancelled")


def test_free_means_free_for_this_user(slurm, open_slurm):
    slurm.submit("-c 32 -w h100-1", user="ben", until="RUNNING")
    slurm.submit("--mem=0 -w h100-2", user="ben", until="RUNNING")
    slurm.submit("--exclusive=user -w a100-1", user="ben", until="RUNNING")
    ana, ben = Listed(open_slurm()), Listed(open_slurm("ben"))
    assert {name: node.reason for name, node in ana.nodes.items()} == {
        "h100-1": "no CPU is left",
        "h100-2": "no memory is left",
        "a100-1": "ben has the node to themselves",
        "old-1": "partition staff is only for the group ben, root",
    }
    assert [(it.counts.free, it.gpus_reserved) for it in ana.nodes.values()] == [
        (0, 4),
        (0, 8),
        (0, 8),
        (0, 2),
    ]
    assert (ben.states("a100-1"), ben.states("old-1")) == ("ffff", "ff")


def test_reservations_and_partitions_that_are_down(slurm, open_slurm):
    create = "scontrol create reservation StartTime=now Duration=60"
    slurm.run(f"{create} ReservationName=deadline Users=ben Nodes=h100-1")
    slurm.run(f"{create} ReservationName=work Users=root,ben Flags=MAINT Nodes=h100-2")
    slurm.run("scontrol update PartitionName=main State=DOWN")
    ana, ben = Listed(open_slurm()), Listed(open_slurm("ben"))
    assert ana.nodes["h100-1"].reason.startswith("reserved for deadline until")
    assert (ana.nodes["a100-1"].reason, ana.queues["main"].reason) == ("partition main is down", "it is down")
    assert [ben.nodes[it].counts.free for it in ("h100-1", "h100-2")] == [8, 0]
    assert (ana.queues["deadline"].reason, ben.queues["deadline"].reason) == ("it is for ben", None)


def test_a_warning_from_scontrol_closes_no_partition(slurm, open_slurm):
    slurm.install("scontrol", 'echo "scontrol: Ignoring an obsolete option" >&2; exec /usr/bin/scontrol "$@"')
    assert Listed(open_slurm("ben")).states("old-1") == "ff"


def test_a_card_with_a_shard_in_use_is_not_free(slurm, open_slurm):
    if not slurm.has_shards:
        pytest.skip("shards came with Slurm 22.05")
    slurm.submit("-J part --gres=shard:1", until="RUNNING")
    seen = Listed(open_slurm())
    assert (seen.states("a100-1"), seen.jobs["part"].gpus) == ("ufff", 0.25)


def test_hidden_jobs_leave_the_counts_true(slurm, open_slurm):
    slurm.configure("PrivateData=jobs")
    slurm.submit("--gres=gpu:5 -w h100-1", user="ben", until="RUNNING")
    slurm.submit("-J own --gres=gpu:1 -w h100-1", until="RUNNING")
    slurm.submit("-J waits --gres=gpu:8 -w h100-1", until="Resources")
    seen = Listed(open_slurm())
    assert (sorted(seen.jobs), seen.states("h100-1")) == (["own", "waits"], "uuuuuuff")
    assert seen.cards_of("own") == {"h100-1": [5]}
    assert "number" not in (seen.jobs["waits"].hindrance.note or "")
    assert seen.queues["main"].gpus_used == 6


def test_hidden_nodes_are_unknown_capacity(slurm, run):
    slurm.configure("PrivateData=nodes,partitions,reservations")
    slurm.submit("-J own --gres=gpu:2", until="RUNNING")
    assert jobs_by_name(run)["own"]["gpus"] == 2
    assert "capacity unknown" in run("launch", "--gpus", "H100", "--dry-run", "--", "true").out


def test_waiting_is_explained_by_the_nodes_as_they_are(slurm, run):
    slurm.submit("-J held --hold --gres=gpu:1")
    slurm.submit("-J busy --gres=gpu:h100:3 -w h100-1", user="ben", until="RUNNING")
    slurm.run("scontrol update NodeName=h100-2 State=DRAIN Reason=fans")
    slurm.submit("-J eight --gres=gpu:h100:8", until="Resources")
    slurm.submit("-J long -p short -t 9:00:00 --gres=gpu:1", until="PartitionTimeLimit")
    failed = slurm.submit("", "exit 1", until="FAILED")
    slurm.submit(f"-J after --gres=gpu:1 -d afterok:{failed}", until="DependencyNeverSatisfied")
    jobs = wait_for(lambda: (found := jobs_by_name(run))["eight"]["starts_at"] and found)
    assert jobs["eight"]["reason"].startswith(
        "needs 8 H100 on one node; only 5 free; number 1 in the queue of main"
    )
    assert jobs["held"]["reason"] == "its owner holds it"
    assert jobs["long"]["reason"].endswith("partition short allows 4h. Give it a lease of 4h or less")
    assert jobs["after"]["reason"].startswith("it can never start")
    details = run("describe", "eight").out
    assert "Ending 1 job would make room: busy (ben)" in details
    assert "h100-2: is cordoned" in details
    queues = run("--once", "--view", "queues", "--format", "json").json["queues"]
    assert [(it["name"], it["gpus_used"], it["gpus_queued"]) for it in queues] == [
        ("main", 3, 10),
        ("short", 3, 1),
        ("staff", 0, 0),
    ]


def test_on_a_login_node_it_needs_no_config_and_ignores_the_users_filters(slurm):
    slurm.submit("-J 'a|b\nJobId=9 \x1b[31m' --gres=gpu:1", user="ben", until="RUNNING")
    filters = {
        "SQUEUE_USERS": "ana",
        "SINFO_PARTITION": "staff",
        "SLURM_TIME_FORMAT": "relative",
        "TZ": "Asia/Tokyo",
    }
    found = on_login_node(slurm, "ana", "--once", "--provider", "slurm", "--format", "json", **filters).json
    assert [(job["name"], job["owner"]) for job in found["jobs"]] == [("a|b JobId=9", "ben")]
    assert len(found["nodes"]) == 4
    assert found["jobs"][0]["created_at"]


def test_slurm_may_be_on_the_path_of_a_login_shell_only(slurm, open_slurm):
    plain = slurm.home("ana") / "plain"
    slurm.run(f"mkdir {plain}; ln -s /usr/bin/* {plain}; cd {plain}; rm squeue sinfo scontrol sbatch", "ana")
    (slurm.home("ana") / ".bashrc").write_text(f"PATH={plain}\nunset SLURM_CONF\n")
    profile = slurm.home("ana") / ".bash_profile"
    profile.write_text(f"echo Welcome; PATH={plain}\n")
    with pytest.raises(ProviderError, match="squeue is not on the PATH"):
        open_slurm().inventory(soon())
    profile.write_text(f"echo Welcome; PATH=/usr/bin; export SLURM_CONF={slurm.conf}\n")
    assert len(Listed(open_slurm()).nodes) == 4


def test_a_controller_that_is_down_is_an_error(slurm, open_slurm):
    slurm.stop_controller()
    try:
        with pytest.raises(ProviderError, match=r"Unable to contact slurm controller.*scontrol ping"):
            open_slurm().inventory(soon())
    finally:
        slurm.start_controller()


def test_one_cluster_through_two_providers_is_counted_once(slurm, run, home):
    slurm.submit("--gres=gpu:1", until="RUNNING")
    write_config(home, {name: {"type": "slurm", "host": name} for name in ("ana", "ben")})
    found = run("--once", "--format", "json").json
    assert (len(found["nodes"]), len(found["jobs"]), len(found["queues"])) == (4, 1, 3)


def test_doctor(slurm, run, home):
    assert "You may submit to main, short" in run("doctor").out
    write_config(home, {"hpc": {"type": "slurm", "host": "ana", "job_folder": "/proc/jobs"}})
    assert "You cannot write to /proc/jobs/lab" in run("doctor", expect=None).out
