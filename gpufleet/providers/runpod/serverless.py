"""Serverless endpoints, as jobs."""

import importlib.util
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from gpufleet.providers.runpod.api import RUNPOD
from gpufleet.sdk import USER_AGENT, Cancelled, Deadline, Job, ProviderError, TimedOut
from gpufleet.sdk.http import Api, Fields, read_each, segment
from gpufleet.sdk.text import counted
from gpufleet.sdk.threads import abandonable

MOST_ENDPOINTS_ASKED = 10  # for their workers, per listing
SDK_SECONDS = 6
QUEUE_URL_VARIABLE = "RUNPOD_ENDPOINT_BASE_URL"

_QUEUE_URL = "https://api.runpod.ai/v2"
_SCALED_TO_ZERO = "scaled to zero"


def has_sdk() -> bool:
    return importlib.util.find_spec("runpod") is not None


def list_endpoints(api: Api, provider: str, deadline: Deadline) -> list[Job]:
    endpoints = read_each(api.records("/serverless", deadline, "endpoints"), lambda key, it: (key, it))
    workers = defaultdict[str, Fields](Fields)
    for key, _ in endpoints[:MOST_ENDPOINTS_ASKED]:
        with suppress(ProviderError):
            workers[key] = api.read(f"/serverless/{segment(key)}/workers", deadline)["summary"]
    queued = [key for key, record in endpoints if record["type"].text != "LOAD_BALANCER"]
    depths = _queue_depths(api, queued, deadline)
    return [_to_job(provider, key, record, workers[key], depths.get(key)) for key, record in endpoints]


def _queue_depths(api: Api, keys: Sequence[str], deadline: Deadline) -> dict[str, int]:
    """The SDK is slow to import and cannot be cancelled, so it gets a thread that may be left behind."""
    # The key of another base_url must not go to RunPod's own queue service.
    url = os.environ.get(QUEUE_URL_VARIABLE) or (_QUEUE_URL if api.base_url == RUNPOD.base_url else None)
    depths: dict[str, int] = {}
    if keys and url and has_sdk():
        with deadline.within(SDK_SECONDS) as step, suppress(TimedOut, Cancelled):
            abandonable(lambda: _ask_sdk(api, url, keys, depths), step, "RunPod's SDK")
    return dict(depths)


def _ask_sdk(api: Api, url: str, keys: Sequence[str], depths: dict[str, int]) -> None:
    for key in keys:
        with suppress(Exception):  # The SDK raises anything, even on import. The depth then stays unknown.
            import runpod

            endpoint = runpod.Endpoint(segment(key), api_key=api.key().secret.reveal())
            endpoint.rp_client.endpoint_url_base = url
            endpoint.rp_client.headers["User-Agent"] = USER_AGENT
            if (depth := Fields(endpoint.health())["jobs"]["inQueue"].count) is not None:
                depths[key] = depth


def _to_job(provider: str, key: str, record: Fields, workers: Fields, depth: int | None) -> Job:
    running, always_on = workers["running"].count, record["workers"]["min"].count
    per_worker = (record["gpu"]["count"].gpu_count or 1) if record["gpu"].present else 0
    idle = "initializing" if workers["initializing"].count else _SCALED_TO_ZERO
    raw_status = None if running is None else "serving" if running else idle
    facts = [
        "? workers" if running is None else f"{counted(running, 'worker')} running",
        "queue ?" if depth is None else f"{depth} in queue",
    ]
    return Job(
        provider=provider,
        key=f"serverless/{key}",
        name=record["name"].text or key,
        kind="Serverless",
        status="unknown" if running is None else "starting" if raw_status == "initializing" else "running",
        raw_status=raw_status,
        reason=", ".join(facts),
        gpus=per_worker * max(1, running or 0, always_on or 0),
        image=record["image"].text,
        cost_per_hour=0.0 if raw_status == _SCALED_TO_ZERO and always_on == 0 else None,
        created_at=record["createdAt"].time,
    )
