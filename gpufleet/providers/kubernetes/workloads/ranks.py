"""The order of a workload's pods."""

import re
from collections.abc import Sequence

from gpufleet.providers.kubernetes.conventions import COMPLETION_INDEX
from gpufleet.providers.kubernetes.workloads.pods import Pod, by_age

_ROLE_LABELS = (
    "training.kubeflow.org/replica-type",
    "jobset.sigs.k8s.io/replicatedjob-name",
    "ray.io/node-type",
    "ray-node-type",
    "torchx.pytorch.org/role-name",
    "volcano.sh/task-spec",
    "spark-role",
)
_LEADING_ROLES = frozenset({"master", "chief", "launcher", "head", "leader", "driver"})
_INDEX_LABELS = (
    "leaderworkerset.sigs.k8s.io/group-index",
    "leaderworkerset.sigs.k8s.io/worker-index",
    "torchx.pytorch.org/role-index",
    "torchx.pytorch.org/replica-id",
    "jobset.sigs.k8s.io/job-index",
    "training.kubeflow.org/replica-index",
    "volcano.sh/task-index",
    "apps.kubernetes.io/pod-index",
)
_ORDER_LABELS = frozenset({*_ROLE_LABELS, *_INDEX_LABELS, COMPLETION_INDEX})
_INDEX = re.compile(r"[0-9]{1,9}")
_NUMBERED_NAME = re.compile(r"-(?:worker)?(\d{1,4})$")

Slot = tuple[bool, str, tuple[int, ...]]  # leaders first, then by role, then by index
_NO_SLOT: Slot = (True, "", ())


def ranked(pods: Sequence[Pod]) -> list[tuple[int, Pod]]:
    """Each pod with a rank of its own. Attempts that have been replaced come last, the newest first."""
    if len(pods) == 1 and not pods[0].annotations:
        return [(0, pods[0])]
    live = sorted((pod for pod in pods if not pod.finished), key=lambda pod: (pod.deleting, by_age(pod)))
    ended = sorted((pod for pod in pods if pod.finished), key=by_age, reverse=True)
    current: list[tuple[Slot, Pod]] = []
    replaced: list[Pod] = []
    taken: set[Slot] = set()
    for pod in (*live, *ended):
        slot = _slot(pod)
        if slot in taken and pod.finished:
            replaced.append(pod)
        else:
            taken.add(slot)
            current.append((slot, pod))
    current.sort(key=lambda entry: entry[0])
    # A pod keeps its index as its rank while another is missing.
    indexed = len(taken) == len(current) and all(slot[1] == "" and len(slot[2]) == 1 for slot in taken)
    ranks = [slot[2][0] for slot, _ in current] if indexed else list(range(len(current)))
    first_spare = max(ranks, default=-1) + 1
    return [*zip(ranks, (pod for _, pod in current), strict=True), *enumerate(replaced, first_spare)]


def _slot(pod: Pod) -> Slot:
    labels = pod.labels
    if _ORDER_LABELS.isdisjoint(labels) and not pod.annotations:
        return _NO_SLOT
    role = next((labels[key].lower() for key in _ROLE_LABELS if key in labels), "")
    completion = labels.get(COMPLETION_INDEX) or pod.annotation(COMPLETION_INDEX)
    indices = [it for it in (*map(labels.get, _INDEX_LABELS), completion) if it and _INDEX.fullmatch(it)]
    if role and not indices and (numbered := _NUMBERED_NAME.search(pod.name)):
        indices = [numbered[1]]
    return role not in _LEADING_ROLES, role, tuple(map(int, indices))
