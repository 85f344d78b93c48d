"""The scheduler's verdict on a pod that it cannot place."""

import re
from collections import Counter
from functools import lru_cache

from gpufleet.providers.kubernetes.resources import nominal_unit
from gpufleet.sdk import HindranceKind

# After its verdict, the scheduler lists the remedies that did not help.
_AFTERTHOUGHTS = re.compile(r" (?:preemption: |no new claims to deallocate|still not schedulable)")
# A claim is checked before any node is, so the count of nodes in front of that verdict only misleads.
_NO_NODE_COUNTED = re.compile(r"^0/\d+ nodes are available: (\D[^.]*(?:\.\S[^.]*)*).*")
_TALLY = re.compile(r"0/(\d{1,9}) nodes are available: (\d.*?)\.?")
_COUNTED_OBJECTION = re.compile(r"(?:^|, )(\d{1,9}) ")
_NO_GPUS = "short of GPUs"
_OTHER = "ruled out otherwise"
_OBJECTIONS = {
    "Insufficient cpu": "short of CPU",
    "Insufficient memory": "short of memory",
    "Insufficient ephemeral-storage": "short of disk",
    "Too many pods": "full of pods",
    "cannot allocate all claims": "short of the devices it claims",
    "node affinity/selector": "outside its selector",
    "[NodeAffinity]": "outside its selector",
    "taint {node.kubernetes.io/not-ready": "down",
    "taint {node.kubernetes.io/unreachable": "down",
    "were unschedulable": "cordoned",
    "taint": "reserved by a taint",
    "affinity rules": "ruled out by pod affinity",
    "topology spread": "ruled out by topology spread",
    "free ports": "without its ports free",
}


def read_verdict(message: str) -> tuple[HindranceKind, str]:
    """What the pod waits for, and the scheduler's own words for it."""
    verdict = _AFTERTHOUGHTS.split(message)[0]
    if "persistentvolume" in verdict.lower().replace(" ", ""):
        return "volume", _NO_NODE_COUNTED.sub(r"\1", verdict)
    return "placement", verdict


@lru_cache(maxsize=256)
def in_plain_words(verdict: str) -> str:
    """One sentence, with GPUs first. A verdict of which nothing is understood stays as it is."""
    tally = _TALLY.fullmatch(verdict)
    if tally is None:
        return verdict
    _, *parts = _COUNTED_OBJECTION.split(tally[2])
    nodes = Counter[str]()
    for count, objection in zip(parts[::2], parts[1::2], strict=True):
        nodes[_state(objection)] += int(count)
    if nodes.keys() <= {_OTHER}:
        return verdict
    states = sorted(nodes, key=lambda state: (state != _NO_GPUS, state == _OTHER, -nodes[state]))
    first, *rest = states
    verb = "is" if nodes[first] == 1 else "are"
    others = "".join(f", {nodes[state]} {state}" for state in rest)
    return f"no node fits: {nodes[first]} of {tally[1]} {verb} {first}{others}"


def _state(objection: str) -> str:
    if known := next((state for words, state in _OBJECTIONS.items() if words in objection), None):
        return known
    resource = objection.removeprefix("Insufficient ")
    if resource == objection:
        return _OTHER
    return _NO_GPUS if nominal_unit(resource) else f"short of {resource}"
