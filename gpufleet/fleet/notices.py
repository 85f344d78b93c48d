"""Messages for the user from work that goes on in the background."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from gpufleet.text import plain

Severity = Literal["information", "warning", "error"]


class Notice(NamedTuple):
    message: str
    severity: Severity = "warning"


class Notifier:
    def __init__(self, deliver: Callable[[Notice], None]) -> None:
        self._deliver = deliver
        self._warned: set[str] = set()

    def notify(self, message: str, severity: Severity = "warning") -> None:
        self._deliver(Notice(plain(message), severity))

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.notify(message)
