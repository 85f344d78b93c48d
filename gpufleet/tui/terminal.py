"""Keeps the dashboard well-behaved when the terminal, the connection or the program itself fails."""

import asyncio
import logging
import os
import re
import signal
import sys
import termios
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from encodings import utf_8
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, NoReturn

from textual import events
from textual.app import App
from textual.drivers import linux_driver
from textual.message import Message
from textual.worker import WorkerFailed

from gpufleet import __version__
from gpufleet.secret import redact
from gpufleet.text import plain
from gpufleet.threads import spawn

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

POLL_SECONDS = 0.5
RESTORE_SECONDS = 0.1
CLEAN_UP_SECONDS = 0.6
GRACEFUL_EXIT_SECONDS = 3
_KEYBOARD, _DISPLAY = 0, 2  # Textual draws on standard error.
# Mouse, focus, paste and resize reports off, keyboard protocol off, main screen, wrapping and cursor on.
_RESET_MODES = b"\x1b[?1000;1003;1015;1006;1016;1004;2004;2048l\x1b[<u\x1b[?1049l\x1b[?7;25h\x1b[0m"
# A slow link delivers both in one packet, which reads as Alt and that key. Alt-B and Alt-F move by words.
_ESCAPE_THEN_KEY = re.compile(r"\x1b(?=[0-9acdeg-z/:?])")
_UNAMBIGUOUS_ESCAPE = "\x1b[27u"

_log = logging.getLogger(__name__)


@contextmanager
def guard_terminal(app: App[Any], on_hangup: Callable[[], object]) -> Iterator[None]:
    """Wrap `app.run()`, on the main thread.

    When the terminal goes away, `on_hangup` gets a moment on another thread, and the process ends.
    After a crash this prints a report and exits with 1.
    """
    watchdog = _Watchdog(app, on_hangup)
    app.driver_class = _Driver
    with ExitStack() as stack:
        stack.enter_context(_crash_report(app))
        stack.enter_context(_replaced(linux_driver, "getincrementaldecoder", lambda _: _KeyDecoder))
        stack.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, watchdog.hang_up))
        for number in (signal.SIGTERM, signal.SIGQUIT):
            stack.callback(signal.signal, number, signal.signal(number, watchdog.ask_to_exit))
        stack.callback(watchdog.stop)
        spawn(watchdog.watch, "terminal")
        yield


class _Watchdog:
    """Without a terminal Textual spins, and its own exit can hang, so the process is ended from here."""

    def __init__(self, app: App[Any], clean_up: Callable[[], object]) -> None:
        self._app = app
        self._clean_up = clean_up
        self._stopped = threading.Event()
        self._signals: SimpleQueue[int] = SimpleQueue()  # Unlike an event, it is safe in a signal handler.
        self._settings = termios.tcgetattr(_KEYBOARD) if os.isatty(_KEYBOARD) else None

    def hang_up(self, number: int, frame: object) -> None:
        self._signals.put(number)

    def ask_to_exit(self, number: int, frame: object) -> None:
        self._signals.put(number)
        with suppress(RuntimeError):  # The app is not running yet.
            asyncio.get_running_loop().call_soon_threadsafe(self._app.exit, None, 128 + number)

    def stop(self) -> None:
        self._stopped.set()

    def watch(self) -> None:
        number = self._next_signal()
        if not self._stopped.wait(0 if number == signal.SIGHUP else GRACEFUL_EXIT_SECONDS):
            self._end(number)

    def _next_signal(self) -> int:
        # Polled, because macOS cannot wait for a hang-up on a terminal.
        while os.isatty(_KEYBOARD) and not self._stopped.is_set():
            with suppress(Empty):
                return self._signals.get(timeout=POLL_SECONDS)
        return signal.SIGHUP

    def _end(self, number: int) -> NoReturn:
        # Either step could block, so each gets a thread.
        restoring = spawn(self._restore_terminal, "restore")
        spawn(self._clean_up, "clean-up").join(CLEAN_UP_SECONDS)
        restoring.join(RESTORE_SECONDS)
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGHUP)  # The group is ours alone, and may hold an open shell.
        os._exit(128 + number)

    def _restore_terminal(self) -> None:
        with suppress(OSError, termios.error):
            os.write(_DISPLAY, _RESET_MODES)
            if self._settings:
                termios.tcsetattr(_KEYBOARD, termios.TCSANOW, self._settings)


class _Driver(linux_driver.LinuxDriver):
    """Takes Ctrl-Z before any screen does, as a terminal would."""

    def process_message(self, message: Message) -> None:
        if not (isinstance(message, events.Key) and message.key == "ctrl+z"):
            super().process_message(message)
        elif os.getpgrp() == os.getsid(0):
            self._app.notify("Cannot suspend: there is no shell to return to.", severity="warning")
        else:
            os.killpg(0, signal.SIGTSTP)  # The whole group, or a parent such as `make` keeps the terminal.


class _KeyDecoder(utf_8.IncrementalDecoder):
    """Replaces bytes that are not UTF-8, and keeps Escape apart from the key after it."""

    def __init__(self) -> None:
        super().__init__(errors="replace")

    def decode(self, input: "ReadableBuffer", final: bool = False) -> str:
        return _ESCAPE_THEN_KEY.sub(_UNAMBIGUOUS_ESCAPE, super().decode(input, final))


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def _crash_report(app: App[Any]) -> Iterator[None]:
    """In place of Textual's own, which shows local variables and has no public hook."""
    crashed = False

    def panic(*renderables: object) -> None:
        nonlocal crashed
        crashed = True
        app._close_messages_no_wait()

    with _replaced(app, "panic", panic), _replaced(app, "_fatal_error", panic):
        yield
    if crashed:
        error = app._exception.error if isinstance(app._exception, WorkerFailed) else app._exception
        _log.debug("the dashboard crashed", exc_info=error)
        lines = redact("".join(traceback.format_exception(error))).splitlines() if error else []
        for line in lines:
            print(" " * (len(line) - len(line.lstrip(" "))) + plain(line).lstrip(), file=sys.stderr)
        raise SystemExit(
            f"gpufleet {__version__} crashed. Your machines and jobs keep running.\n"
            "Please report it, with the log that --debug writes."
        )
