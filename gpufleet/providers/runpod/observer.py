"""Polls single pods, one request each, for their load, address and exit code."""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from gpufleet.providers.runpod.api import NO_CONTAINER, execute, pod_path
from gpufleet.providers.runpod.logs import exit_code_in_log
from gpufleet.providers.runpod.pods import Pod, PodObservation
from gpufleet.providers.runpod.wrapper import STAGE_FILE, Stage, read_stage
from gpufleet.sdk import Deadline, Node, ProviderError, Reading
from gpufleet.sdk.http import Api, Fields, NotSent, Priority, Refused

# Requests per listing for commands' stages: for pods not asked before, and for those that were.
FIRST_ASKED_PER_LISTING = 16
ASKED_AGAIN_PER_LISTING = 2
READING_FRESH_SECONDS = 240  # A pod that was read more recently lets the others go first.
LONGEST_IMAGE_PULL = timedelta(minutes=30)
NOT_RUNNING = "billed, but its container is not running"


class Observer:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._seen: dict[str, PodObservation] = {}

    def seen(self, key: str) -> PodObservation:
        return self._seen.setdefault(key, PodObservation())

    def update(self, pods: Sequence[Pod], deadline: Deadline) -> None:
        """Forget what no longer holds, and ask the pods whose turn it is about their commands."""
        self._seen = seen = {pod.id: self.seen(pod.id) for pod in pods}
        waiting = []
        for pod in pods:
            if pod.status != "ready":
                seen[pod.id] = PodObservation(stage=seen[pod.id].stage, asked_at=seen[pod.id].asked_at)
            elif pod.state_folder and not seen[pod.id].command_ended:
                waiting.append(pod)
        random.shuffle(
            waiting
        )  # Each run of `--once` or `reap` starts afresh, and none may always miss a pod.
        waiting.sort(key=lambda pod: seen[pod.id].asked_at or 0)
        new = sum(seen[pod.id].asked_at is None for pod in waiting)
        for pod in waiting[:new][:FIRST_ASKED_PER_LISTING] + waiting[new:][:ASKED_AGAIN_PER_LISTING]:
            if not deadline.ended:
                self._ask(pod, deadline)

    def has_ended(self, key: str, deadline: Deadline) -> bool:
        """Whether a followed log can have no more to come."""
        pod = Pod(key, self.fetch(key, deadline))
        if pod.state_folder and pod.status == "ready":
            self._ask(pod, deadline)
        return pod.halted or self.seen(key).command_ended

    def fetch(self, key: str, deadline: Deadline, priority: Priority = Priority.USER) -> Fields:
        """Fetch a pod's own record, and update its observation."""
        record = self._api.read(pod_path(key), deadline, priority=priority)
        seen, runs, since = self.seen(key), record["runtime"].is_object, record["startedAt"].time
        overdue = since is not None and datetime.now(UTC) - since > LONGEST_IMAGE_PULL
        seen.has_run |= runs
        halted = not runs and record["status"].text == "RUNNING" and (seen.has_run or overdue)
        seen.fault = NOT_RUNNING if halted else None
        seen.address, seen.fetched_at = record["ssh"]["direct"]["host"].text, time.monotonic()
        return record

    def readings(self, nodes: Sequence[Node], deadline: Deadline) -> Iterator[Reading]:
        ready = [node for node in nodes if node.status == "ready" and node.cards]
        stale = time.monotonic() - READING_FRESH_SECONDS
        failure, read_any = None, False
        for node in sorted(ready, key=lambda node: max(stale, self.seen(node.key).fetched_at)):
            try:
                record = self.fetch(node.key, deadline, Priority.SPARE)
            except NotSent:
                break
            except ProviderError as error:
                failure = failure if isinstance(error, Refused) and error.not_found else error
            else:
                read_any = True
                yield from _readings(node, record, self.seen(node.key).fault)
        if failure and not read_any and not deadline.ended:
            raise failure

    def _ask(self, pod: Pod, deadline: Deadline) -> None:
        with suppress(ProviderError):
            stage = self._stage_in_file(pod, deadline)
            stage = stage or Stage(started=True, exit_code=exit_code_in_log(self._api, pod, deadline))
            if not (seen := self.seen(pod.id)).command_ended:
                seen.stage = stage
        self.seen(pod.id).asked_at = time.monotonic()

    def _stage_in_file(self, pod: Pod, deadline: Deadline) -> Stage | None:
        """None where the key may only read, or the pod's host cannot run commands."""
        command = ["cat", f"{pod.state_folder}/{STAGE_FILE}"]
        try:
            return read_stage(execute(self._api, pod.id, command, deadline)["stdout"].text or "")
        except ProviderError as error:
            has_no_container = isinstance(error, Refused) and error.status == NO_CONTAINER
            return (self.seen(pod.id).stage or Stage(started=False)) if has_no_container else None


def _readings(node: Node, record: Fields, fault: str | None) -> Iterator[Reading]:
    measured = record["runtime"]["gpus"].members
    for card in node.cards or ():
        values = measured[card.index] if card.index < len(measured) else Fields()
        load, memory = _percent(values["util"]), _percent(values["memoryUtil"])
        if load is not None or memory is not None or fault:
            size = card.memory_gib
            used = size * memory / 100 if size and memory is not None else None
            yield Reading(
                node=node.id, index=card.index, load=load, memory_gib=size, memory_used_gib=used, fault=fault
            )


def _percent(value: Fields) -> float | None:
    return value.number if value.number is not None and 0 <= value.number <= 100 else None
