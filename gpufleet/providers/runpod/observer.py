"""Polls single pods, one request each, for their load, address and exit code."""

import random
import threading
import time
from collections.abc import Iterator, Sequence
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
        self._lock = threading.Lock()
        self._observations: dict[str, PodObservation] = {}
        self._fetched_at: dict[str, float] = {}
        self._stages: dict[str, Stage] = {}
        self._asked_at: dict[str, float] = {}

    def observation(self, pod: Pod) -> PodObservation:
        return self._observations.get(pod.id, PodObservation())

    def stage(self, pod: Pod) -> Stage | None:
        return self._stages.get(pod.id)

    def update(self, pods: Sequence[Pod], deadline: Deadline) -> None:
        """Forget what no longer holds, and ask the pods whose turn it is about their commands."""
        listed, ready = {pod.id for pod in pods}, {pod.id for pod in pods if pod.status == "ready"}
        with self._lock:
            self._observations = {key: seen for key, seen in self._observations.items() if key in ready}
            self._fetched_at = {key: at for key, at in self._fetched_at.items() if key in ready}
            self._stages = {key: stage for key, stage in self._stages.items() if key in listed}
            self._asked_at = {key: at for key, at in self._asked_at.items() if key in listed}
            waiting = [pod for pod in pods if pod.id in ready and pod.state_folder and not self._is_over(pod)]
            new = [pod for pod in waiting if pod.id not in self._asked_at]
            old = sorted((pod for pod in waiting if pod not in new), key=lambda pod: self._asked_at[pod.id])
        random.shuffle(new)  # Each run of `--once` or `reap` starts afresh, and none may always miss a pod.
        for pod in new[:FIRST_ASKED_PER_LISTING] + old[:ASKED_AGAIN_PER_LISTING]:
            if not deadline.ended:
                self._ask(pod, deadline)

    def has_ended(self, pod: Pod, deadline: Deadline) -> bool:
        """Whether a followed log can have no more to come."""
        now = Pod.read(pod.id, self.fetch(pod, deadline, Priority.USER))
        if now.state_folder and now.status == "ready":
            self._ask(now, deadline)
        return now.halted or self._is_over(now)

    def fetch(self, pod: Pod, deadline: Deadline, priority: Priority) -> Fields:
        """Fetch a pod's own record, and update its observation."""
        record = self._api.read(pod_path(pod.id), deadline, priority=priority)
        runs = record["runtime"].is_object
        since = record["startedAt"].time
        overdue = since is not None and datetime.now(UTC) - since > LONGEST_IMAGE_PULL
        with self._lock:
            has_run = runs or self.observation(pod).has_run
            halted = not runs and record["status"].text == "RUNNING" and (has_run or overdue)
            address = record["ssh"]["direct"]["host"].text
            self._observations[pod.id] = PodObservation(address, has_run, NOT_RUNNING if halted else None)
            self._fetched_at[pod.id] = time.monotonic()
        return record

    def readings(self, nodes: Sequence[Node], deadline: Deadline) -> Iterator[Reading]:
        ready = [node for node in nodes if node.status == "ready" and node.cards]
        stale = time.monotonic() - READING_FRESH_SECONDS
        failure, read_any = None, False
        for node in sorted(ready, key=lambda node: max(stale, self._fetched_at.get(node.key, stale))):
            try:
                record = self.fetch(node.handle, deadline, Priority.SPARE)
            except NotSent:
                break
            except ProviderError as error:
                failure = failure if isinstance(error, Refused) and error.not_found else error
            else:
                read_any = True
                yield from _readings(node, record, self.observation(node.handle).fault)
        if failure and not read_any and not deadline.ended:
            raise failure

    def _is_over(self, pod: Pod) -> bool:
        stage = self.stage(pod)
        return stage is not None and stage.exit_code is not None

    def _ask(self, pod: Pod, deadline: Deadline) -> None:
        try:
            stage = self._stage_in_file(pod, deadline)
            stage = stage or Stage(started=True, exit_code=exit_code_in_log(self._api, pod, deadline))
        except ProviderError:
            stage = None
        with self._lock:
            self._asked_at[pod.id] = time.monotonic()
            if stage and not self._is_over(pod):
                self._stages[pod.id] = stage

    def _stage_in_file(self, pod: Pod, deadline: Deadline) -> Stage | None:
        """None where the key may only read, or the pod's host cannot run commands."""
        command = ["cat", f"{pod.state_folder}/{STAGE_FILE}"]
        try:
            return read_stage(execute(self._api, pod.id, command, deadline, Priority.LISTING).stdout)
        except ProviderError as error:
            has_no_container = isinstance(error, Refused) and error.status == NO_CONTAINER
            return (self.stage(pod) or Stage(started=False)) if has_no_container else None


def _readings(node: Node, record: Fields, fault: str | None) -> Iterator[Reading]:
    measured = record["runtime"]["gpus"].members
    for card in node.cards or ():
        values = measured[card.index] if card.index < len(measured) else Fields()
        load, memory = _percent(values["util"]), _percent(values["memoryUtil"])
        if load is not None or memory is not None or fault:
            yield Reading(
                node=node.id,
                index=card.index,
                load=load,
                memory_gib=card.memory_gib,
                memory_used_gib=card.memory_gib * memory / 100
                if card.memory_gib and memory is not None
                else None,
                fault=fault,
            )


def _percent(value: Fields) -> float | None:
    return value.number if value.number is not None and 0 <= value.number <= 100 else None
