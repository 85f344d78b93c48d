"""RunPod's REST v2."""

from collections.abc import Sequence
from http import HTTPStatus
from typing import NamedTuple

from gpufleet.providers.runpod import KEYS
from gpufleet.sdk import Deadline
from gpufleet.sdk.http import Api, ErrorDetail, Fields, Params, Priority, Vendor, segment

NO_CONTAINER = HTTPStatus.CONFLICT  # the answer about a pod that is stopped or still starting


def _read_error(problem: Fields) -> ErrorDetail:
    parts = [problem["detail"].text or problem["title"].text, *problem["errors"].texts]
    return ErrorDetail("; ".join(filter(None, parts)))


RUNPOD = Vendor(
    name="RunPod",
    base_url="https://api.runpod.io/v2",
    keys=KEYS,
    # Within the lowest quotas that RunPod has published: 60 requests a minute and 43,200 a day.
    requests_per_second=0.45,
    burst=30,
    read_error=_read_error,
)


class Output(NamedTuple):
    exit_code: int | None  # None while it still runs
    stdout: str
    stderr: str


def pod_path(pod_id: str) -> str:
    return f"/pods/{segment(pod_id)}"


def list_all(api: Api, path: str, name: str, deadline: Deadline, query: Params | None = None) -> list[Fields]:
    """The records called `name` of every page."""
    pages = api.pages(path, deadline, query or {}, _next_page)
    return [record for page in pages for record in api.members(page[name], name)]


def _next_page(page: Fields) -> Params | None:
    paging = page["pagination"]
    if not paging["hasNextPage"].flag:
        return None
    return {"cursor": cursor} if (cursor := paging["nextCursor"].text) else {}  # No cursor is an error.


def execute(api: Api, pod_id: str, command: Sequence[str], deadline: Deadline, priority: Priority) -> Output:
    """Run a short command in a pod's container."""
    reply = api.change("POST", f"{pod_path(pod_id)}/exec", deadline, {"command": command}, priority)
    return Output(reply["exitCode"].count, reply["stdout"].text or "", reply["stderr"].text or "")
