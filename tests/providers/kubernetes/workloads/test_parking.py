"""Leaving out the jobs without GPUs changes nothing that is shown."""

import random

import pytest

from gpufleet.model.snapshot import shown_by_default
from gpufleet.providers.kubernetes.conventions import LAUNCH_ID_LABEL, LEASE_ANNOTATION
from tests.support.manifests import Mapped, annotated, batch_job, kueue_workload, node, pod, thing

SYSTEM = {"namespace": "kube-system"}
AGENT = thing("apps/v1", "DaemonSet", "agent")
WEB = thing("apps/v1", "ReplicaSet", "web")
ALWAYS = [
    node(),
    *(pod(f"agent-{it}", {"cpu": "2"}, owner=AGENT, meta=SYSTEM) for it in range(2)),
    pod("dns", {"memory": "1Gi"}, meta=SYSTEM),
    pod("notebook", 1, meta=SYSTEM),
]


def model_server():
    service = thing("serving.kserve.io/v1beta1", "InferenceService", "chat")
    sets = [thing("apps/v1", "ReplicaSet", name, owner=service) for name in ("model", "front")]
    return [service, *sets, pod("model-0", 1, owner=sets[0]), pod("front-0", None, owner=sets[1])]


def pipeline():
    flow = thing("example.org/v1", "Pipeline", "flow")
    cache, step = thing("apps/v1", "StatefulSet", "cache", owner=flow), batch_job(owner=flow)
    return [flow, cache, step, pod("cache-0", None, owner=cache), pod("step-0", 1, owner=step)]


SCENES = {
    "a driver pod": [driver := pod("driver", None), pod("executor", 2, owner=driver)],
    "a model server": model_server(),
    "a pipeline": pipeline(),
    "a group by labels": [
        pod(name, gpus, labels={"ray.io/cluster": "r"}) for name, gpus in (("h", None), ("w", 1))
    ],
    "a launch without GPUs": [pod("prepare", None, labels={LAUNCH_ID_LABEL: "0123456789ab"})],
    "a leased pod": [annotated(pod("leased", None), {LEASE_ANNOTATION: "note"})],
    "a leased controller": [annotated(WEB, {LEASE_ANNOTATION: "note"}), pod("web-0", None, owner=WEB)],
    "a pod in a queue": [
        queued := pod("queued", None, on="", phase="Pending"),
        kueue_workload("w", queued),
        pod("x"),
    ],
}


def needed(jobs):
    return {name: job for name, job in jobs.items() if shown_by_default(job) or job.lease_note}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("scene", SCENES)
def test_in_any_order_the_rows_that_matter_are_the_same(scene, seed):
    manifests = [*ALWAYS, *SCENES[scene]]
    random.Random(seed).shuffle(manifests)
    whole, lean = Mapped(*manifests), Mapped(*manifests, parks=True)
    assert (needed(lean.jobs), lean.nodes) == (needed(whole.jobs), whole.nodes)
    assert len(needed(lean.jobs)) > 1
    assert {"agent", "dns"} & lean.jobs.keys() == set()
    lean.state.workloads.stop_parking()
    assert lean.jobs == whole.jobs


def test_a_parked_pod_that_goes_frees_its_room_and_leaves_no_job():
    lean = Mapped(*ALWAYS, parks=True)
    assert lean.node.room.cpus == 60
    lean.remove(ALWAYS[1])
    lean.state.workloads.stop_parking()
    assert (lean.node.room.cpus, len(lean.jobs["agent"].replicas)) == (62, 1)
