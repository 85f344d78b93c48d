"""The facts of Vast's API. Its paths end in a slash, and a 200 may still be a refusal."""

import json

from gpufleet.providers.vast import KEYS
from gpufleet.sdk import Deadline
from gpufleet.sdk.http import Api, ErrorDetail, Fields, Refused, Vendor, segment
from gpufleet.sdk.text import plain

HOURS_PER_MONTH = 720  # by which Vast divides a monthly price
LONGEST_QUOTE = 300

INSTANCES = "/api/v1/instances/"
INSTANCES_QUERY = {"select_filters": "{}", "order_by": json.dumps([{"col": "id", "dir": "asc"}]), "limit": 25}


def _read_error(body: Fields) -> ErrorDetail:
    """An expired two-factor key gets a 404, and a taken offer may get a 410."""
    message, code = body["msg"].text or body["error"].text, body["error"].text
    meanings = {"Session expired": 401, "no_such_ask": 409}
    meant = next((status for mark, status in meanings.items() if mark in f"{code} {message}"), None)
    return ErrorDetail(message, code, stands_for=meant)


VAST = Vendor(
    name="Vast",
    base_url="https://console.vast.ai",
    keys=KEYS,
    global_ids=True,
    requests_per_second=2,  # Its limits are per endpoint, and not published.
    burst=6,
    read_error=_read_error,
    next_page=lambda page: {"after_token": token} if (token := page["next_token"].text) else None,
    readable={"machines": INSTANCES, "the balance": "/api/v0/users/current"},
)


def instance_path(key: str, suffix: str = "") -> str:
    return f"/api/v0/instances/{segment(key)}/{suffix}"


def change(api: Api, method: str, path: str, deadline: Deadline, body: object, *, ages: bool = False) -> None:
    reply = api.change(method, path, deadline, body, ages=ages)
    if reply["success"].flag is False:
        raise refusal(reply)
    if not reply["success"].flag:
        raise api.unreadable("no word of success")


def refusal(reply: Fields) -> Refused:
    message, code = _read_error(reply)[:2]
    said = f" ({plain(message)[:LONGEST_QUOTE]})" if message else ""
    return Refused(f"Vast refused the request{said}", status=200, message=message or "", code=code or "")


def disk_price(record: Fields) -> float | None:
    """Per GB and hour."""
    monthly = record["storage_cost"].number
    return monthly / HOURS_PER_MONTH if monthly is not None and 0 <= monthly < 1000 else None
