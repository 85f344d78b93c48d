"""What cannot be set up on the lab's Slurm: other releases, other hardware, and other sites' habits."""

from pathlib import Path

import pytest

from gpufleet.providers.slurm import plugin
from gpufleet.providers.slurm.logs import log_path
from gpufleet.sdk import ProviderError, Search, Slice
from tests.support.command import write_config
from tests.support.requirements import third_party
from tests.support.slurm import MARK, Listed, jobs_by_name, soon

RUNNING = {"State": "RUNNING", "Reason": "None", "NodeList": "n1", "StartTime": "1798217690"}


@pytest.fixture
def listed(recorded_slurm, open_slurm):
    def show(nodes=(), jobs=(), **settings):
        recorded_slurm.show(nodes, jobs)
        return Listed(open_slurm(None, **settings))

    return show


@pytest.mark.parametrize("detailed", [True, False])
@pytest.mark.parametrize("release", ["20.11", "22.05", "24.11"])
def test_the_captures_of_three_releases(release, detailed, recorded_slurm, open_slurm):
    def capture(name):
        return third_party(f"data/slurm/lab/{release}__{name}.txt").read_text()

    recorded_slurm.replay("sinfo", capture("sinfo"), 10)
    recorded_slurm.replay("squeue", capture("squeue"), 26)
    texts = {name: capture(f"scontrol-{name}") for name in ("partitions", "reservations", "jobs")}
    recorded_slurm.write(**texts | ({} if detailed else {"jobs": ""}), login="alice", now=1798217700)
    seen = Listed(open_slurm(None))

    assert [seen.states(it).count("u") for it in ("a100-1", "h100-1", "h100-2")] == [4, 5, 2]
    assert [seen.states(it).count("f") for it in ("a100-1", "h100-1", "h100-2")] == [0, 3, 0]
    assert seen.nodes["a100-1"].reason == "draining: Xid 79 | a=b"
    assert seen.nodes["h100-2"].reason.startswith("reserved for maintenance until")
    held = {"two": 4, "a|b JobId=9 c é": 3, "sweep": 2, "het": 2}
    assert {name: (job.gpus, job.gpus_held) for name, job in seen.jobs.items() if job.gpus_held} == {
        name: (gpus, gpus) for name, gpus in held.items()
    }
    assert seen.jobs["sweep"].reason == "tasks: 2 running, 19 queued (2 at a time)"
    assert (seen.jobs["fail"].status, seen.jobs["fail"].exit_code) == ("failed", 3)
    assert [seen.jobs[it].gpus for it in ("big", "held", "toolong")] == [16, 2, 0]
    assert seen.jobs["big"].starts_at
    assert seen.jobs["held"].hindrance.remedy == "release"
    assert (
        "never start: it asks for 9h, and partition h100 allows 4h" in seen.jobs["toolong"].hindrance.message
    )
    assert seen.queues["staff"].reason == "it is only for the group bob"
    assert len(seen.jobs) == 8


@pytest.mark.parametrize("release", sorted(it.name for it in Path(__file__).with_name("captures").glob("*")))
def test_our_own_captures_of_other_releases(release, recorded_slurm, open_slurm):
    """`python -m tests.providers.slurm.capture` makes them."""
    for path in (Path(__file__).with_name("captures") / release).iterdir():
        recorded_slurm.write(**{path.stem: path.read_text().removesuffix("\n")})
    seen = Listed(open_slurm(None))
    assert {name: job.gpus_held for name, job in seen.jobs.items() if job.gpus_held} == {
        "spread": 3,
        "whole": 4,
        "sweep": 2,
    }
    assert [seen.states(it).count("f") for it in ("h100-1", "h100-2", "a100-1", "old-1")] == [4, 0, 0, 0]
    assert seen.nodes["h100-2"].reason == "draining: fans"
    assert seen.jobs["tasks"].gpus == 3
    assert seen.jobs["crash"].exit_code == 3


@pytest.mark.parametrize(
    ("gres", "used", "states", "model"),
    [
        ("gpu:l40s:8(S:0,2),nic:2", "gpu:l40s:0(IDX:N/A),nic:1", "ffffffff", "L40S"),
        ("gpu:h200:8", "gpu:h200:5(IDX:0-2,5,7),shard:0", "uuuffufu", "H200"),
        ("gpu:4", "gpu:(null):2(IDX:1,3)", "fufu", None),
        ("gpu:4", "gpu:2", "uuff", None),
        ("gpu:t4:1", "gpu:t4:0(IDX:N/A)", "f", "T4"),
        ("gpu:a40:2,shard:a40:16", "gpu:a40:0(IDX:N/A),shard:a40:5(5/8,0/8)", "uf", "A40"),
        ("gpu:a40:2,shard:a40:16", "gpu:a40:0(IDX:N/A),shard:a40:1(IDX:1)", "fu", "A40"),
        ("gpu:a40:3,mps:300", "gpu:a40:0(IDX:N/A),mps:2", "u?f", "A40"),
        ("gpu:nvidia_a100-pcie-40gb:1(S:0)", "gpu:0", "f", "A100-40GB-PCIe"),
        ("(null)", "(null)", "", None),
    ],
)
def test_cards(gres, used, states, model, listed):
    seen = listed([{"Gres": gres, "GresUsed": used}])
    assert (seen.states("n1"), seen.nodes["n1"].gpu_model) == (states, model)


def test_a_model_may_come_from_a_feature_or_the_config(listed):
    nodes = [("gpu:4", "ib,v100"), ("gpu:a100:1", "a100-80gb"), ("gpu:volta:1", "ib"), ("gpu:l4:1", "t4")]
    seen = listed(
        [{"Gres": gres, "Features": features} for gres, features in nodes], models={"volta": "V100"}
    )
    assert [node.gpu_model for node in seen.nodes.values()] == ["V100", "A100-80GB", "V100", "L4"]


def test_slices_are_not_cards(listed):
    node = {"Gres": "gpu:a100:2,gpu:3g.40gb:4(S:1)", "GresUsed": "gpu:a100:0(IDX:N/A),gpu:3g.40gb:1(IDX:3)"}
    seen = listed([node], [RUNNING | {"tres-per-node": "gres/gpu:3g.40gb:1"}], rates={"A100": 2})
    assert (seen.states("n1"), seen.nodes["n1"].cost_per_hour) == ("ff", 4)
    assert seen.nodes["n1"].slices == (Slice(name="mig-3g.40gb", total=4, used=1),)
    assert seen.jobs["j1"].gpus == pytest.approx(3 / 7, abs=0.001)


def test_each_card_of_a_mixed_node_has_its_own_model_and_price(listed):
    (node,) = listed([{"Gres": "gpu:t4:1,gpu:l4:2"}], rates={"T4": 0.25, "L4": 1}).nodes.values()
    assert ([node.model_of(card) for card in node.cards], node.cost_per_hour) == (["T4", "L4", "L4"], 2.25)


@pytest.mark.parametrize(
    ("state", "status", "states"),
    [
        ("idle*", "down", "x"),
        ("idle~", "stopped", "x"),
        ("drained~", "cordoned", "x"),
        ("mixed-", "ready", "f"),
        ("planned", "ready", "f"),
        ("idle#", "starting", "x"),
        ("maint", "cordoned", "x"),
        ("inval", "down", "x"),
        ("failing", "cordoned", "x"),
        ("mixed@", "ready", "f"),
        ("reboot^", "starting", "x"),
    ],
)
def test_node_states(state, status, states, listed):
    seen = listed([{"Gres": "gpu:t4:1", "StateLong": state}])
    assert (seen.nodes["n1"].status, seen.states("n1")) == (status, states)
    assert seen.inventory.pools[0].grows == (("T4",) if state == "idle~" else ())


def test_memory_that_a_node_keeps_for_itself_is_not_free(listed, recorded_slurm):
    recorded_slurm.write(
        nodes="NodeName=n1 RealMemory=9000 MemSpecLimit=1000 State=MIXED",
        config="SelectTypeParameters = CR_CORE_MEMORY",
    )
    seen = listed([{"Gres": "gpu:1", "Memory": "9000", "AllocMem": "8000"}] * 2)
    assert [node.reason for node in seen.nodes.values()] == ["no memory is left", None]


def test_an_array_does_not_succeed_with_a_task_that_ended_unseen(recorded_slurm, open_slurm):
    provider, task = open_slurm(None), RUNNING | {"ArrayJobID": "2", "Name": "sweep"}
    recorded_slurm.show(jobs=[task | {"ArrayTaskID": "0"}, task | {"ArrayTaskID": "1"}])
    assert Listed(provider).jobs["sweep"].status == "running"
    recorded_slurm.show(jobs=[task | {"JobID": "2", "ArrayTaskID": "1", "State": "COMPLETED"}])
    job = Listed(provider).jobs["sweep"]
    assert (job.status, job.reason) == ("failed", "tasks: 1 succeeded, 1 ended unseen")


def test_of_a_vast_array_only_the_first_waiting_tasks_can_be_ended_singly(recorded_slurm, run):
    recorded_slurm.show(jobs=[{"ArrayTaskID": "0-999998:2%4", "tres-per-node": "gpu:1"}])
    replicas = jobs_by_name(run)["j1"]["replicas"]
    assert [(it["name"], it["rank"]) for it in replicas[199:]] == [("1_398", 398), ("1_[0-999998:2%4]", 400)]
    assert "stands for many tasks" in run("delete-replica", "1", "--rank", "400", "--yes", expect=1).err


def test_a_number_means_an_id_and_never_a_name(recorded_slurm, run):
    recorded_slurm.show(jobs=[{"Name": "2"}, {"Name": "7"}])
    assert run("describe", "2", "--format", "json").json["id"] == "hpc/job/2"
    assert "no node or job named" in run("down", "7", "--yes", expect=1).err


def test_a_job_that_ended_between_the_two_calls_holds_nothing(listed):
    seen = listed(
        [{"Gres": "gpu:t4:2", "GresUsed": "gpu:t4:0(IDX:N/A)"}], [RUNNING | {"tres-per-node": "gpu:2"}]
    )
    assert (seen.states("n1"), seen.jobs["j1"].gpus_held) == ("ff", 0)


@pytest.mark.parametrize(
    ("reason", "kind", "words"),
    [
        ("Priority", "placement", "higher priority come first"),
        ("ReqNodeNotAvail, UnavailableNodes:n[1-2]", "placement", "drained, down or reserved"),
        ("JobHeldAdmin", "admission", "only they can release"),
        ("launch failed requeued held", "admission", "failed to start on a node"),
        ("DependencyNeverSatisfied", "admission", "can never start"),
        ("QOSMaxWallDurationPerJobLimit", "admission", "never start: it asks for more time than QOS low"),
        ("AssocMaxGRESPerJob", "admission", "never start: it asks for more GPUs than account lab"),
        ("QOSMinGRES", "admission", "fewer GPUs"),
        ("AssocGrpGRES", "quota", "account lab is at its limit on GPUs"),
        ("QOSMaxJobsPerUserLimit", "quota", "QOS low is at its limit on jobs"),
        ("AssocGrpBillingMinutes", "quota", "too little of its allowance"),
        ("Something{new}", "admission", "Slurm's reason: Something{new}"),
    ],
)
def test_reasons(reason, kind, words, listed):
    hindrance = listed(jobs=[{"Reason": reason, "QOS": "low", "Account": "lab"}]).jobs["j1"].hindrance
    assert hindrance.kind == kind
    assert words in hindrance.message


def test_only_a_believable_estimate_is_shown(listed, recorded_slurm):
    cases = [("Priority", 600), ("Priority", -3600), ("Resources", 365 * 86_400), ("JobHeldUser", 600)]
    seen = listed(jobs=[{"Reason": why, "StartTime": str(recorded_slurm.now + wait)} for why, wait in cases])
    assert [job.starts_at is not None for job in seen.jobs.values()] == [True, False, False, False]


def test_places_follow_priority_within_a_partition(listed):
    jobs = [
        ("main", 5, "Priority"),
        ("main", 9, "Resources"),
        ("other", 1, "Priority"),
        ("main", 99, "Dependency"),
    ]
    seen = listed(
        jobs=[{"Partition": at, "PriorityLong": str(rank), "Reason": why} for at, rank, why in jobs]
    )
    assert [job.hindrance.note for job in seen.jobs.values()] == [
        "number 2 in the queue of main",
        "number 1 in the queue of main",
        "number 1 in the queue of other",
        None,
    ]


def test_a_requeue_does_not_make_it_another_job(recorded_slurm, open_slurm):
    provider = open_slurm(None)
    recorded_slurm.show(jobs=[{}])
    before = Listed(provider).jobs["j1"]
    recorded_slurm.show(jobs=[{"SubmitTime": "1798299999"}])
    assert Listed(provider).jobs["j1"].created_at == before.created_at


def test_what_is_remembered_is_of_one_job_on_one_cluster(recorded_slurm, open_slurm):
    ended = RUNNING | {"State": "FAILED", "EndTime": str(recorded_slurm.now)}
    recorded_slurm.show(jobs=[ended, ended])
    provider = open_slurm(None)
    provider.terminate(Listed(provider).jobs["j1"], soon())
    recorded_slurm.show()
    assert list(Listed(open_slurm(None)).jobs) == ["j2"]
    recorded_slurm.show(jobs=[ended | {"SubmitTime": "1798299999"}])  # The ids have started again.
    assert list(Listed(open_slurm(None)).jobs) == ["j1", "j2"]
    recorded_slurm.show()
    recorded_slurm.write(config="ClusterName = other")
    assert not Listed(open_slurm(None)).jobs


def test_the_account_is_the_cluster_on_whichever_login_node(open_slurm, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    accounts = set()
    for text in ("ClusterName=one", "# ClusterName=two\n clustername=one\n", "ClusterName=two"):
        (tmp_path / "slurm.conf").write_text(text)
        accounts.add(open_slurm(None).account())
    assert len(accounts) == 2


def test_a_job_in_another_launchs_folder_is_not_that_launch(listed):
    folder = {"WorkDir": "/home/ana/gpufleet-jobs/lab/gpufleet-0123456789ab"}
    seen = listed(jobs=[folder | {"JobID": "10", "UserName": "ben"}, folder | {"JobID": "9"}])
    assert [job.launch_id for job in seen.jobs.values()] == [None, "0123456789ab"]
    assert log_path(seen.jobs["j1"].handle[0]).endswith("/slurm-10.out")


@pytest.mark.slow
def test_a_listing_is_a_few_calls_however_much_there_is_and_later_ones_are_fewer(recorded_slurm, open_slurm):
    recorded_slurm.show([{"Gres": "gpu:t4:8"}] * 300, [{"tres-per-node": "gpu:1"}] * 3000)
    provider = open_slurm(None)
    first = Listed(provider)
    calls = [it for it in recorded_slurm.calls if it.startswith("s")]
    second = Listed(provider)
    later = [it for it in recorded_slurm.calls if it.startswith("s")][len(calls) :]
    assert len(calls) < 15
    assert [it.split()[0] for it in later] == ["scontrol", "scontrol", "scontrol", "squeue", "sinfo"]
    assert second.jobs["j7"] is first.jobs["j7"]


def test_a_reply_in_another_format_is_an_error_and_not_an_empty_cluster(recorded_slurm, open_slurm):
    recorded_slurm.write(squeue=f"1{MARK}2{MARK}")
    with pytest.raises(ProviderError, match="not in the format"):
        open_slurm(None).inventory(soon())


def test_mine_means_the_login_on_the_cluster(recorded_slurm, run):
    recorded_slurm.show(jobs=[{"tres-per-node": "gpu:1", "UserName": it} for it in ("ana", "ben")])
    assert list(jobs_by_name(run, "--mine")) == ["j1"]
    problems = run("--once", "--view", "problems", "--mine", "--format", "json").json["problems"]
    assert [it["name"] for it in problems] == ["j1"]


def test_only_your_own_time_limits_are_problems(recorded_slurm, run):
    ending = RUNNING | {"tres-per-node": "gpu:1", "EndTime": str(recorded_slurm.now + 120)}
    recorded_slurm.show([{"Gres": "gpu:2", "GresUsed": "gpu:2"}], [ending, ending | {"UserName": "ben"}])
    problems = run("--once", "--view", "problems", "--format", "json").json["problems"]
    assert [it["name"] for it in problems if it["kind"] == "lease"] == ["j1"]


def test_a_name_means_your_own_live_job_or_else_your_latest(recorded_slurm, run):
    ended = {"State": "FAILED", "Name": "train"}
    recorded_slurm.show(
        jobs=[ended, ended | {"SubmitTime": "1798217999"}, {"Name": "train", "UserName": "ben"}]
    )
    assert run("describe", "train", "--format", "json").json["id"] == "hpc/job/2"
    recorded_slurm.show(jobs=[{"Name": "train"}, ended | {"SubmitTime": "1798217999"}])
    assert run("describe", "train", "--format", "json").json["id"] == "hpc/job/1"
    recorded_slurm.show(jobs=[{"Name": "train"}] * 2)
    assert "ambiguous" in run("describe", "train", expect=2).err


def test_it_is_discovered_where_squeue_is(recorded_slurm, monkeypatch, tmp_path):
    assert list(plugin.discover(Search())) == ["slurm"]
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not plugin.discover(Search())


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"host": "-oProxyCommand=x"}, "not a host name"),
        ({"job_folder": "jobs"}, "not a whole path"),
        ({"rates": {"H100": -1}}, "H100"),
        ({"prometheus_url": "prom:9090"}, "not a URL"),
        ({"runtime": "docker"}, "pyxis"),
    ],
)
def test_bad_settings(setting, words, home, run):
    write_config(home, {"hpc": {"type": "slurm", **setting}})
    assert words in run("--once", expect=2).err
