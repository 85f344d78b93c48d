import signal
import subprocess

import pytest

from tests.support.command import COMMAND
from tests.support.waiting import wait_for


@pytest.mark.parametrize(
    ("fault", "command", "code"),
    [
        (None, "--once", 0),
        (None, "--check --provider cloud --filter busy", 0),
        (None, "--version", 0),
        *((None, f"completion {shell}", 0) for shell in ("bash", "zsh", "fish")),
        ("down", "--once --provider cloud", 1),
        (None, "down absent --yes", 1),
        (None, "down busy --yes --read-only", 2),
        (None, "--no-such-flag", 2),
        (None, "--once --config absent.yaml", 2),
        (None, "launch absent.yaml --yes", 2),
        (None, "down busy", 2),
        ("down", "--once", 3),
        (None, "--check", 4),
        ("down", "--check", 4),
        ("loses answers", "stop busy --yes", 5),
    ],
)
def test_exit_codes(run, acme, fault, command, code):
    acme.configure_all()
    acme.cloud.fail(fault)
    run(*command.split(), expect=code)
    assert "key-busy" in acme.cloud.rows


def test_ctrl_c_gives_130(acme):
    acme.configure("cloud")
    acme.cloud.fail("hangs")

    def take_ctrl_c():  # A test run in the background inherits it as ignored.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen([*COMMAND, "--once"], stdin=subprocess.DEVNULL, preexec_fn=take_ctrl_c) as process:
        wait_for(acme.cloud.path.with_suffix(".asked").exists)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
