"""Pipes, closed and full streams, dumb terminals and locales, each in a real process."""

import os
import pty
import shlex
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support.command import COMMAND, Ran, checked, gpufleet

pytestmark = pytest.mark.slow

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and /proc")


def shell(line, expect):
    done = subprocess.run(f"{shlex.join(COMMAND)} {line}", shell=True, capture_output=True, text=True)
    assert "Exception ignored" not in done.stderr
    return checked(Ran(done.returncode, done.stdout, done.stderr), expect)


@pytest.mark.parametrize(
    ("line", "code"), [("--format json", 0), ("--check", 4), ("logs pretrain-34b --follow", 0), ("doctor", 0)]
)
def test_a_reader_that_has_left_changes_nothing(line, code):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as gone:
        done = subprocess.run([*COMMAND, "--demo", *line.split()], stdout=gone, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (code, b"")


@linux_only
@pytest.mark.parametrize("line", ["--demo --check >/dev/full", "--help >/dev/full", "--demo >&-"])
def test_output_that_is_lost_is_a_failure(line, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    assert shell(line, expect=1).err.count("Cannot write the output") == 1


@linux_only
@pytest.mark.parametrize("redirect", ["2>&- <&-", "2>/dev/full"])
def test_messages_that_are_lost_spoil_neither_the_data_nor_the_exit_code(redirect):
    assert shell(f"--demo --check --view nodes --format json {redirect}", expect=4).json["nodes"]


def test_a_dumb_terminal_gets_plain_text_that_fits(monkeypatch):
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setenv("COLUMNS", "80")
    ours, theirs = pty.openpty()
    with subprocess.Popen([*COMMAND, "--demo"], stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # Linux ends a terminal's output with EIO.
            while chunk := os.read(ours, 65536):
                shown += chunk
    os.close(ours)
    assert (process.returncode, b"SIMULATED" in shown, b"\x1b" in shown) == (0, True, False)
    assert max(map(len, shown.decode().splitlines())) <= 80


@pytest.mark.parametrize(
    ("variables", "ascii"),
    [
        ("", False),
        ("LANG=C", True),
        ("LANG=C.UTF-8 LC_ALL=POSIX", True),
        ("LANG=C LC_CTYPE=C.UTF-8", False),
        pytest.param("LANG=C.UTF-8 LC_CTYPE=C", True, marks=linux_only),
        ("LC_ALL=xx_XX.UTF-8", False),  # passed on by ssh, and not installed here
        ("LANG=xx_XX.ISO-8859-1", True),
        ("LANG=C.UTF-8 PYTHONIOENCODING=ascii", True),
    ],
)
def test_the_locale_decides_whether_to_draw_in_ascii(variables, ascii):
    environment = {"HOME": os.environ["HOME"], **dict(pair.split("=") for pair in variables.split())}
    ran = gpufleet("--demo", "--provider", "lab", "--view", "nodes", env=environment)
    assert (ran.out.isascii(), "\\u" in ran.out) == (ascii, False)


def test_data_is_utf8_whatever_the_locale(site, monkeypatch):
    site.install(
        "wide",
        """
        class plugin(Provider):
            def inventory(self, deadline):
                return Inventory(nodes=[Node(provider=self.name, key="a", name="\\u8bad", cards=None)])
        """,
    )
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert gpufleet("--format", "json", encoding="utf-8").json["nodes"][0]["name"] == "\u8bad"
    assert ",\u8bad," in gpufleet("--format", "csv", encoding="utf-8").out
