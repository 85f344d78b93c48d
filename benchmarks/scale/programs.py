"""Running a program and measuring it from outside. Linux only."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path
from typing import NamedTuple

COLUMNS, ROWS = 160, 48
PATIENCE_SECONDS = 300
QUIET_SECONDS = 0.15  # with no output for this long, a key has been dealt with
_ESCAPE_SEQUENCE = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\(B")
_TAIL_BYTES = 200_000


class Answer(NamedTuple):
    seconds: float  # from the key to the last byte drawn
    cpu_seconds: float


def seconds_to_run(command, environment):
    began = time.perf_counter()
    _check(_start(command, environment))
    return time.perf_counter() - began


def megabytes_to_run(command, environment):
    """At its peak. The figure that `wait4` gives would count this process too."""
    process, peak = _start(command, environment), 0
    while process.poll() is None:
        peak = _megabytes(process.pid, "VmHWM") or peak
        time.sleep(0.01)
    _check(process)
    return peak


def _start(command, environment):
    # In a session of its own, as a Terminal is, since Linux shares the processor out by session.
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True
    )


def _check(process):
    if process.wait():
        sys.exit(f"{process.args[0]} exited with {process.returncode}")


def _megabytes(pid, field):
    """None once the process has ended."""
    found = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return found and int(found[1]) / 1024


class Terminal:
    """A full-screen program on a pseudo-terminal."""

    def __init__(self, command, environment):
        self._master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
        self.received = 0  # bytes
        self._unseen = b""
        self._last_byte_at = self._began = time.perf_counter()
        self._process = subprocess.Popen(
            ["setsid", "--ctty", *command], env=environment, stdin=slave, stdout=slave, stderr=slave
        )
        os.close(slave)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()
        os.close(self._master)

    @property
    def age(self):
        """Seconds from its start to the last byte that was read."""
        return self._last_byte_at - self._began

    @property
    def cpu_seconds(self):
        return time.clock_gettime(~self._process.pid << 3 | 2)  # the id that clock_getcpuclockid gives

    def megabytes(self, field="VmHWM"):
        """At its peak or, with `VmRSS`, now."""
        return _megabytes(self._process.pid, field)

    def type(self, keys):
        """What was drawn before this no longer counts for `wait_for`."""
        while self._read(0):
            pass
        self._unseen = b""
        os.write(self._master, keys.encode())

    def wait_for(self, pattern):
        """Read until text like this is drawn."""
        give_up = time.perf_counter() + PATIENCE_SECONDS
        while not (found := re.search(pattern, self._text)):
            if time.perf_counter() > give_up:
                sys.exit(f"Never saw {pattern}, only: {self._text[-2000:]}")
            self._read(1)
        self._unseen = b""
        return found

    def press(self, key):
        cpu_before, began = self.cpu_seconds, time.perf_counter()
        self.type(key)
        if not self._read(5):
            sys.exit(f"Nothing was drawn for the key {key!r}")
        while self._read(QUIET_SECONDS):
            pass
        return Answer(self._last_byte_at - began, self.cpu_seconds - cpu_before)

    def leave_alone(self, seconds):
        """The share of a core that it used meanwhile."""
        cpu_before, until = self.cpu_seconds, time.perf_counter() + seconds
        while (left := until - time.perf_counter()) > 0:
            self._read(left)
        return (self.cpu_seconds - cpu_before) / seconds

    @property
    def _text(self):
        return _ESCAPE_SEQUENCE.sub(b"", self._unseen).decode(errors="replace")

    def _read(self, seconds):
        if not select.select([self._master], [], [], seconds)[0]:
            return False
        try:
            data = os.read(self._master, 1 << 16)
        except OSError:
            sys.exit(f"The program ended, after: {self._text[-2000:]}")
        self._last_byte_at = time.perf_counter()
        self.received += len(data)
        self._unseen = self._unseen[-_TAIL_BYTES:] + data
        return True
