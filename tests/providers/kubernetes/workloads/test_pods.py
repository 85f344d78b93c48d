"""`read_pod` fills its record by position, where mypy cannot tell two fields of one type apart."""

from datetime import UTC, datetime

import msgspec

from gpufleet.providers.kubernetes.conventions import COMPLETION_INDEX, LEASE_ANNOTATION
from gpufleet.providers.kubernetes.objects import PodObject
from gpufleet.providers.kubernetes.workloads.pods import read_pod
from tests.support.manifests import GPU, container, pod


def at(hour):
    return datetime(2026, 3, 1, hour, tzinfo=UTC)


def test_each_value_reaches_its_own_field():
    ended = {"terminated": {"exitCode": 137, "reason": "OOMKilled", "finishedAt": at(3).isoformat()}}
    manifest = pod(
        "train-0",
        on="gpu-7",
        phase="Failed",
        labels={"team": "vision"},
        meta={
            "creationTimestamp": at(1).isoformat(),
            "annotations": {LEASE_ANNOTATION: "the lease", COMPLETION_INDEX: "0"},
        },
        status={
            "message": "over its limit",
            "podIP": "127.0.0.9",
            "startTime": at(2).isoformat(),
            "containerStatuses": [{"name": "main", "restartCount": 5, "state": ended}],
        },
        containers=[
            container({GPU: "2", "cpu": "6", "memory": "24Gi"}, image="trainer"),
            container(name="aux"),
        ],
        resourceClaims=[{"name": "g", "resourceClaimName": "claim"}],
        priority=-1,
    )
    read = msgspec.structs.asdict(read_pod(msgspec.convert(manifest, PodObject), ["team"]))
    assert {field: value for field, value in read.items() if value is not None} == {
        "uid": "uid-train-0",
        "namespace": "ml",
        "name": "train-0",
        "labels": {"team": "vision"},
        "owner": "vision",
        "created_at": at(1),
        "deleting": False,
        "lease": "the lease",
        "annotations": {COMPLETION_INDEX: "0"},
        "node": "gpu-7",
        "status": "failed",
        "raw_status": "OOMKilled",
        "accelerators": ((GPU, 2),),
        "claims": ("claim",),
        "cpus": 6,
        "memory_gib": 24,
        "preemptible": True,
        "ip": "127.0.0.9",
        "image": "trainer",
        "containers": ("main", "aux"),
        "restarts": 5,
        "exit_code": 137,
        "failure": "OOMKilled: over its limit",
        "started_at": at(2),
        "finished_at": at(3),
    }
