"""Finding the problems of made-up rows, at a time of the test's choosing."""

from datetime import timedelta

from msgspec.structs import replace

from gpufleet.config import Config
from gpufleet.fleet.problems import Analyst
from gpufleet.fleet.store.entries import Ledger
from gpufleet.model import Problem, ProviderState
from gpufleet.tasks.policy import Policy
from tests.support.rows import NOW, snapshot

ENDS = frozenset({"terminate"})
SCHEDULER = ProviderState(name="k8s", type="kubernetes", status="ok", can_launch=True, queues=True)


def ago(**duration):
    return NOW - timedelta(**duration)


def analysed(nodes=(), jobs=(), *, at=NOW, ledger=None, config=None, accounts=None, **more):
    rows = replace(snapshot(nodes, jobs, **more), taken_at=at)
    return Analyst(config or Config(), Policy()).analyse(rows, ledger or Ledger(), accounts or {})


def only_problem(*rows, **more) -> Problem:
    (problem,) = analysed(*rows, **more).problems
    return problem


def mapped_rows(mapped):
    """What `analysed` and `snapshot` take, from `manifests.Mapped`."""
    return {
        "nodes": list(mapped.nodes.values()),
        "jobs": list(mapped.jobs.values()),
        "providers": [SCHEDULER],
    }
