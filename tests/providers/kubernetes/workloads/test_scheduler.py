import pytest

from tests.support.manifests import Mapped, pod

PREEMPTION = " preemption: 0/12 nodes are available: 12 No preemption victims found for incoming pod."


@pytest.mark.parametrize(
    ("objections", "sentence"),
    [
        (
            "1 node(s) had untolerated taint {team: vision}, 3 Insufficient nvidia.com/gpu, "
            "8 node(s) didn't match Pod's node affinity/selector",
            "no node fits: 3 of 12 are short of GPUs, 8 outside its selector, 1 reserved by a taint",
        ),
        (
            "5 node(s) had untolerated taint {a: }, 7 node(s) had untolerated taint {b: }",
            "no node fits: 12 of 12 are reserved by a taint",
        ),
        (
            "1 Insufficient rdma/ib, 11 node(s) displease a plugin",
            "no node fits: 1 of 12 is short of rdma/ib, 11 ruled out otherwise",
        ),
        ("12 node(s) displease a plugin", None),
        ("pod group is not ready", None),
    ],
)
def test_a_waiting_job_gets_a_plain_sentence(objections, sentence):
    verdict = f"0/12 nodes are available: {objections}."
    unplaced = {"type": "PodScheduled", "status": "False", "message": verdict + PREEMPTION}
    job = Mapped(pod(on="", phase="Pending", status={"conditions": [unplaced]})).job
    assert job.hindrance.message == job.reason == (sentence or verdict)
