import pytest

from gpufleet.errors import Rejected
from gpufleet.model import Totals
from gpufleet.providers.kubernetes.load import Measurement, parse_samples
from gpufleet.sdk.dcgm import Metric
from tests.support.analysis import analysed, mapped_rows
from tests.support.kubernetes_plans import plan_on, pod_spec, ranking_on, task_of
from tests.support.manifests import GPU, H100, Mapped, annotated, node, pod, with_condition
from tests.support.rows import select_rows


def problems(mapped):
    return analysed(**mapped_rows(mapped)).problems


@pytest.mark.parametrize(
    ("type", "status", "more", "said"),
    [
        ("KernelDeadlock", "True", {"message": "task docker:7 blocked"}, "task docker:7 blocked"),
        ("AcceleratedHardwareReady", "False", {"reason": "NvidiaXID79Error"}, "XID 79: fallen off the bus"),
        ("XidCriticalError", "True", {"reason": '{"48":true}', "message": "boot"}, "double-bit ECC"),
        ("GPUMissing", "True", {"message": "Expected 8 GPUs, found 7"}, "Expected 8 GPUs, found 7"),
        ("GpuMemWatch", "True", {"message": "ErrorCode:95 on GPU 2"}, "uncontained ECC error"),
    ],
)
def test_a_condition_that_shows_a_fault_raises_a_problem_and_keeps_launches_off(type, status, more, said):
    mapped = Mapped(with_condition(node(), type, status, **more), pod(limits=2))
    (problem,) = problems(mapped)
    assert (problem.kind, problem.action) == ("unhealthy", "cordon")
    assert type in problem.message
    assert said in problem.message
    assert (mapped.node.status, mapped.node.counts, mapped.node.gpus_reserved) == (
        "ready",
        (8, 2, 0, 6, 0),
        0,
    )
    assert ranking_on(mapped, task_of(1)).candidates == []
    with pytest.raises(Rejected, match=f"n is faulty .{type}"):
        plan_on(mapped, task_of(1))


@pytest.mark.parametrize(
    ("type", "status"),
    [("KernelDeadlock", "False"), ("AcceleratedHardwareReady", "True"), ("Ours", "True"), ("Ours", "False")],
)
def test_other_conditions_are_no_fault(type, status):
    mapped = Mapped(with_condition(node(), type, status))
    assert (list(problems(mapped)), mapped.node.counts.free) == ([], 8)


@pytest.mark.parametrize(
    ("type", "status"), [("IBLinkFlapping", "True"), ("GPUProblem", "True"), ("GpuHealthy", "False")]
)
def test_a_lesser_fault_is_a_problem_and_leaves_the_cards_free(type, status):
    mapped = Mapped(with_condition(node(), type, status))
    assert ([it.kind for it in problems(mapped)], mapped.node.counts.free) == (["unhealthy"], 8)


def test_a_launch_selects_around_a_faulty_node():
    faulty = with_condition(node("bad", labels=H100 | {"kubernetes.io/hostname": "bad"}), "KernelDeadlock")
    plan = plan_on(Mapped(faulty, node("good")), task_of(8))
    required = pod_spec(plan)["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    (term,) = required["nodeSelectorTerms"]
    assert {"key": "kubernetes.io/hostname", "operator": "NotIn", "values": ["bad"]} in term[
        "matchExpressions"
    ]
    assert "It is kept off bad, which is faulty (KernelDeadlock)." in plan.warnings


def test_the_fix_for_a_faulty_node_goes_from_cordon_to_drain():
    faulty = with_condition(node(unschedulable=True), "KernelDeadlock")
    assert [it.action for it in problems(Mapped(faulty, pod()))] == ["drain"]
    assert [it.action for it in problems(Mapped(faulty))] == [None]


def test_a_withdrawn_card_is_named_with_its_xid():
    mapped = Mapped(node(allocatable={GPU: "7"}))
    samples = parse_samples('DCGM_FI_DEV_XID_ERRORS{gpu="2"} 79', set(Metric))
    mapped.state.nodes.set_assignment("n", Measurement(mapped.node, samples).assignment())
    assert [card.index for card in mapped.node.cards if card.fault] == [2]
    assert "1 of 8 GPUs unhealthy: XID 79: fallen off the bus" in problems(mapped)[0].message


@pytest.mark.parametrize(
    ("options", "reserved"),
    [
        ({"unschedulable": True}, 8),
        ({"unschedulable": True, "allocatable": {GPU: "7"}}, 7),
        ({"taints": [{"key": "team", "effect": "NoSchedule"}]}, 8),
        ({"ready": "False", "unschedulable": True}, 0),
    ],
)
def test_healthy_cards_that_take_no_jobs_are_reserved(options, reserved):
    totals = Totals.of([Mapped(node(**options)).node])
    assert (totals.gpus_unavailable, totals.gpus_reserved) == (8, reserved)


@pytest.mark.parametrize(
    ("tainted", "reason"), [("00:00:01", "cordoned by ana: RMA"), ("09:00:00", "cordoned")]
)
def test_a_note_is_shown_only_with_the_cordon_that_it_was_written_for(tainted, reason):
    notes = {"cordon-reason": "RMA", "cordoned-by": "ana", "cordoned-at": "2026-01-01T00:00:00Z"}
    taint = {
        "key": "node.kubernetes.io/unschedulable",
        "effect": "NoSchedule",
        "timeAdded": f"2026-01-01T{tainted}Z",
    }
    cordoned = annotated(
        node(unschedulable=True, taints=[taint]), {f"gpufleet.dev/{k}": notes[k] for k in notes}
    )
    assert Mapped(cordoned).node.reason == reason


def test_a_pod_on_a_dead_node_is_lost_and_holds_nothing():
    mapped = Mapped(node(), pod(limits=8, labels={"owner": "ana"}))
    assert mapped.job.status == "running"
    mapped.put(node(ready="Unknown"))
    assert (mapped.job.status, mapped.job.raw_status) == ("unknown", "Lost")
    assert mapped.job.reason == "lost: its node n is down"
    fleet = analysed(**mapped_rows(mapped))
    assert sum(row.record.gpus_used for row in select_rows("groups", fleet)) == 0
    assert fleet.totals.gpus_used == 0
