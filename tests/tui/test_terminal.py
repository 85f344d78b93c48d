import os
import pty
import re
import select
import shlex
import signal
import subprocess
import sys
import termios
from contextlib import suppress

import pytest

from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

# Takes the pty as its terminal and ignores SIGHUP, as under `nohup`.
GUARDED_APP = """
import fcntl, os, signal, subprocess, termios, time
from pathlib import Path
from textual.app import App
from textual.widgets import Static
from gpufleet.secret import Secret
from gpufleet.tui.terminal import guard_terminal

fcntl.ioctl(2, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGHUP, signal.SIG_IGN)
KEY = Secret("dummy-" + "123").reveal()

class Guarded(App):
    def compose(self):
        yield Static("ready")

    def on_key(self, event):
        if event.key == "c":
            Path("child").write_text(str(subprocess.Popen(["sleep", "300"]).pid))
        elif event.key == "b":
            Path("blocked").touch()
            time.sleep(300)
        elif event.key == "w":
            self.run_worker(self.fail, thread=True)
        elif event.key == "e":
            self.fail()
        elif event.key == "q":
            self.exit()

    def fail(self):
        password = "only-in-" + "a-local"
        raise ValueError(f"bad key {KEY}")

app = Guarded()
with guard_terminal(app, Path("cleaned").touch):
    app.run()
raise SystemExit(app.return_code)
"""
DEMO = f"{shlex.quote(sys.executable)} -m gpufleet --demo"


class Terminal:
    def __init__(self, folder, stdin=None):
        self.master, self.slave = pty.openpty()
        self.settings = termios.tcgetattr(self.slave)
        self.output = b""
        self.process = subprocess.Popen(
            [sys.executable, "-c", GUARDED_APP],
            stdin=stdin or self.slave,
            stdout=self.slave,
            stderr=self.slave,
            cwd=folder,
            start_new_session=True,
        )

    def read(self):
        with suppress(OSError):
            while self.master and select.select([self.master], [], [], 0)[0]:
                self.output += (data := os.read(self.master, 65536))
                if not data:
                    break
        return self.output

    def type(self, keys):
        wait_for(lambda: b"ready" in self.read(), "the first frame")
        os.write(self.master, keys)

    def hang_up(self):
        os.close(self.master)
        self.master = None

    def exit_code(self):
        wait_for(lambda: self.read() is not None and self.process.poll() is not None, "the exit")
        self.read()
        return self.process.returncode

    def is_restored(self):
        after_start = self.output.rpartition(b"\x1b[?1049h")[2]
        modes = b"\x1b[?1049l" in after_start and b"\x1b[?1000" in after_start.rpartition(b"\x1b[?1000h")[2]
        return modes and termios.tcgetattr(self.master) == self.settings

    def close(self):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        for descriptor in filter(None, (self.master, self.slave)):
            os.close(descriptor)


@pytest.fixture
def start(tmp_path, request):
    def start(**options):
        terminal = Terminal(tmp_path, **options)
        request.addfinalizer(terminal.close)
        return terminal

    return start


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


def test_a_hang_up_ends_a_blocked_app_and_its_children(start, tmp_path):
    terminal = start()
    terminal.type(b"cb")
    wait_for((tmp_path / "blocked").exists)
    child = (tmp_path / "child").read_text()
    assert is_running(child)
    terminal.hang_up()
    assert terminal.exit_code() == 128 + signal.SIGHUP
    assert (tmp_path / "cleaned").exists()
    wait_for(lambda: not is_running(child), "the child's end")


def test_without_a_keyboard_it_ends_instead_of_spinning(start):
    assert start(stdin=subprocess.DEVNULL).exit_code() == 128 + signal.SIGHUP


@pytest.mark.parametrize(
    ("number", "blocked"), [(signal.SIGTERM, False), (signal.SIGTERM, True), (signal.SIGHUP, False)]
)
def test_a_signal_restores_the_terminal(start, tmp_path, number, blocked):
    terminal = start()
    terminal.type(b"b" if blocked else b"")
    wait_for(lambda: not blocked or (tmp_path / "blocked").exists())
    assert not terminal.is_restored()
    terminal.process.send_signal(number)
    assert terminal.exit_code() == 128 + number
    assert terminal.is_restored()


def test_keys_that_are_not_utf8_do_no_harm(start):
    terminal = start()
    terminal.type(b"\xe9\xff q")
    assert terminal.exit_code() == 0


def test_ctrl_z_with_no_shell_to_return_to_does_not_freeze(start):
    terminal = start()
    terminal.type(b"\x1a")
    wait_for(lambda: b"Cannot suspend" in terminal.read())
    terminal.type(b"q")
    assert terminal.exit_code() == 0


@pytest.mark.parametrize("key", [b"e", b"w"], ids=["in a handler", "in a worker"])
def test_a_crash_is_reported_without_locals_or_secrets(start, key):
    terminal = start()
    terminal.type(key)
    assert terminal.exit_code() == 1
    assert b"ValueError: bad key ********" in terminal.output
    assert b"dummy-123" not in terminal.output
    assert b"only-in-a-local" not in terminal.output
    assert terminal.is_restored()


def test_in_tmux_the_demo_suspends_resumes_and_ends_with_its_window(tmux, tmp_path, home):
    demo = f"trap '' HUP; echo $$ > pid; exec {DEMO}"
    tmux.open()
    tmux.send([f"sh -c {shlex.quote(demo)}", "Enter"], "prod ■")  # the first provider's nodes
    tmux.send(["2", "d"], "Nodes › h100-01")
    tmux.send(["Escape", "5"], "─ Prices")
    tmux.send(["n"], "best first")
    tmux.send(["C-z"], "Stopped")
    tmux.send(["fg", "Enter"], "best first")
    tmux.send(["typed"], "Name    typed")
    tmux("kill-server")
    wait_for(lambda: not is_running((tmp_path / "pid").read_text().strip()), "the dashboard's end")
    assert '"view":"prices"' in next(home.rglob("dashboard.json")).read_text()


def test_on_a_bastion_it_copes_with_a_poor_terminal_resizing_suspending_and_a_shell(tmux, hosts):
    hosts.start("bastion")
    tmux.open(f"ssh -F {hosts.config} -t bastion env PS1=remote: LANG=C NO_COLOR=1 bash --norc")
    tmux.send([], "remote:")
    tmux.send([f"{DEMO} --view jobs --filter name:pretrain-34b", "Enter"], "running")
    assert tmux.screen.isascii()
    assert not re.search(r"\x1b\[(\d+;)*[349][0-8][;m]", tmux("capture-pane", "-p", "-e"))
    for columns, rows in ((50, 12), (160, 45)):
        tmux("resize-window", "-x", str(columns), "-y", str(rows))
        wait_for(lambda last=rows - 1: "q quit" in "".join(tmux.screen.splitlines()[last:]), "the footer")
    tmux.send(["C-z"], "Stopped")
    tmux.send(["fg", "Enter"], "s shell")
    tmux.send(["s"], "simulated shell")
    tmux.send(["exit", "Enter"], "s shell")
    tmux.send(["C-c"], "remote:")
    tmux.send([f"{DEMO} --view gpus | head -1; echo code ${{PIPESTATUS[0]}}", "Enter"], "code 0")


def test_over_a_real_sshd_a_dropped_connection_ends_the_dashboard(hosts, tmp_path):
    host = hosts.start("bastion")
    command = f"stty cols 80 rows 24; trap '' HUP; exec {DEMO}"
    with (tmp_path / "screen").open("wb") as screen:
        ssh = subprocess.Popen(
            ["ssh", "-F", hosts.config, "-tt", "bastion", command],
            stdin=subprocess.PIPE,
            stdout=screen,
            env={**os.environ, "TERM": "xterm-16color"},
        )
    with ssh:
        try:
            wait_for(lambda: b"scratch-7" in (tmp_path / "screen").read_bytes(), "the overview")
            assert "--demo" in host.run("ps -e -ww -o args=")
        finally:
            ssh.kill()
    wait_for(lambda: "--demo" not in host.run("ps -e -ww -o args="), "the dashboard's end")
