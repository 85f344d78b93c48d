"""A container's log, followed across dropped connections and restarts."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress
from http import HTTPStatus

from gpufleet.providers.kubernetes.api.client import ApiError, Client, Params
from gpufleet.providers.kubernetes.api.log_cursor import LogCursor
from gpufleet.providers.kubernetes.api.wire import Silent
from gpufleet.providers.kubernetes.live_pod import LivePod, fetch_pod, pod_path
from gpufleet.sdk import Deadline, LogOptions, ProviderError

PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 8.0
QUIET_SECONDS = 45.0  # A quiet job and a dead connection look alike, so after this long we reconnect.
OUTAGE_SECONDS = 300.0
FAILURES_BEFORE_FIRST_REPLY = 3


def pod_logs(
    client: Client, namespace: str, pod: str, options: LogOptions, deadline: Deadline
) -> Iterator[bytes]:
    path = pod_path(namespace, pod)
    state = fetch_pod(client, path, deadline)
    container = state.choose_container(options.container)
    if options.follow and not options.previous:
        yield from _Follower(client, path, container, options.tail, deadline).follow(state)
        return
    status = state.container(container)
    if options.previous and not status.last_state.terminated:
        raise ProviderError(f"Container {container} of {pod} has not restarted, so it has no previous log")
    if not status.has_started:
        raise _no_log(state, container)
    params = {"container": container, "tailLines": options.tail, "previous": options.previous}
    yield from client.stream(f"{path}/log", deadline, params)


def _no_log(state: LivePod, container: str) -> ProviderError:
    name, why = state.metadata.name, state.why_not_running(container)
    if state.has_ended(container):
        return ProviderError(f"{name} ended before it started ({why})", "Its details show the events.")
    stuck = any(word in why for word in ("Err", "BackOff", "Invalid"))
    fix = "Its details show the events." if stuck else "Follow the log to wait for it."
    return ProviderError(f"{name} has not started yet ({why})", fix)


class _Follower:
    def __init__(
        self, client: Client, path: str, container: str, tail: int | None, deadline: Deadline
    ) -> None:
        self._client, self._path, self._container, self._deadline = client, path, container, deadline
        self._tail = tail
        self._cursor = LogCursor()
        self._restarts: int | None = None  # as of the last reply
        self._failures = 0
        self._failing_since = 0.0

    def follow(self, first: LivePod) -> Iterator[bytes]:
        """The pod is read before its log. Only a log read whole after the end is known to be complete."""
        state: LivePod | None = first
        while state:
            ended = state.has_ended(self._container)
            if state.container(self._container).has_started:
                try:
                    yield from self._read_on(state, ended)
                    if ended:
                        return
                except ProviderError as error:
                    self._bear(error)
            elif ended:
                raise _no_log(state, self._container)
            else:
                self._tail = None  # All that it will write is new.
            state = self._read_again(first.metadata.uid)

    def _read_on(self, state: LivePod, ended: bool) -> Iterator[bytes]:
        restarts = state.container(self._container).restart_count
        if self._tail == 0:  # Find where the log ends, to have a place to go on from.
            list(self._read({"tailLines": 1}))
            self._tail = None
        if self._restarts is not None and restarts > self._restarts:
            with suppress(ApiError):  # The kubelet may have removed it already.
                yield from self._read({"previous": True})
        try:
            for output in self._read({"follow": not ended, "tailLines": self._tail}):
                self._note_reply(restarts)
                yield output
        except Silent:
            if ended:
                raise
        self._note_reply(restarts)

    def _read(self, choice: Params) -> Iterator[bytes]:
        params = {
            "container": self._container,
            "timestamps": True,
            "sinceTime": self._cursor.since_time,
            **choice,
        }
        chunks = self._client.stream(f"{self._path}/log", self._deadline, params, silence=QUIET_SECONDS)
        with closing(chunks):
            yield from self._cursor.unseen(chunks)

    def _note_reply(self, restarts: int) -> None:
        self._restarts, self._tail, self._failures = restarts, None, 0

    def _read_again(self, uid: str) -> LivePod | None:
        """None once the pod is gone, even if another has taken its name."""
        while True:
            self._deadline.sleep(min(PAUSE_SECONDS * (1 + self._failures), LONGEST_PAUSE_SECONDS), "the log")
            try:
                state = fetch_pod(self._client, self._path, self._deadline)
            except ProviderError as error:
                if isinstance(error, ApiError) and error.reason == "NotFound":
                    return None
                self._bear(error)
            else:
                if not state.container(self._container).has_started:
                    self._failures = 0
                return state if state.metadata.uid == uid else None

    def _bear(self, error: ProviderError) -> None:
        """Raise it, unless another try may do better."""
        if not self._failures:
            self._failing_since = time.monotonic()
        self._failures += 1
        refused = isinstance(error, ApiError) and error.status in (
            HTTPStatus.UNAUTHORIZED,
            HTTPStatus.FORBIDDEN,
        )
        never_worked = isinstance(error, ApiError) and self._restarts is None
        if (
            refused
            or self._deadline.ended
            or (never_worked and self._failures >= FAILURES_BEFORE_FIRST_REPLY)
        ):
            raise error
        if (
            self._failures > FAILURES_BEFORE_FIRST_REPLY
            and time.monotonic() - self._failing_since > OUTAGE_SECONDS
        ):
            raise error
