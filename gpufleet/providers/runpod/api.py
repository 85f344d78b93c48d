"""RunPod's REST v2."""

from collections.abc import Sequence
from http import HTTPStatus
from typing import NamedTuple

from gpufleet.providers.runpod import KEYS
from gpufleet.sdk import Deadline
from gpufleet.sdk.http.client import Api, Query, segment
from gpufleet.sdk.http.failures import unreadable
from gpufleet.sdk.http.fields import Fields
from gpufleet.sdk.http.pacing import Priority
from gpufleet.sdk.http.vendor import Complaint, Vendor

MOST_PAGES = 200
NO_CONTAINER = HTTPStatus.CONFLICT  # the answer about a pod that is stopped or still starting


def _read_complaint(problem: Fields) -> Complaint:
    parts = [problem["detail"].text or problem["title"].text, *problem["errors"].texts]
    return Complaint("; ".join(filter(None, parts)))


RUNPOD = Vendor(
    name="RunPod",
    base_url="https://api.runpod.io/v2",
    keys=KEYS,
    # Within the lowest quotas that RunPod has published: 60 requests a minute and 43,200 a day.
    requests_per_second=0.45,
    burst=30,
    read_complaint=_read_complaint,
)


class Output(NamedTuple):
    exit_code: int | None  # None while it still runs
    stdout: str
    stderr: str


def pod_path(pod_id: str) -> str:
    return f"/pods/{segment(pod_id)}"


def list_all(api: Api, path: str, name: str, deadline: Deadline, query: Query | None = None) -> list[Fields]:
    """The records called `name` of every page."""
    records: list[Fields] = []
    cursors: list[str] = []
    while len(cursors) < MOST_PAGES:
        page = api.read(path, deadline, {**(query or {}), **({"cursor": cursors[-1]} if cursors else {})})
        records += api.members(page[name], name)
        if not page["pagination"]["hasNextPage"].flag:
            return records
        cursor = page["pagination"]["nextCursor"].text
        if cursor is None or cursor in cursors:
            break
        cursors.append(cursor)
    raise unreadable(RUNPOD, f"pages of {name} that never end")


def execute(api: Api, pod_id: str, command: Sequence[str], deadline: Deadline, priority: Priority) -> Output:
    """Run a short command in a pod's container."""
    reply = api.change("POST", f"{pod_path(pod_id)}/exec", deadline, {"command": command}, priority)
    return Output(reply["exitCode"].count, reply["stdout"].text or "", reply["stderr"].text or "")
