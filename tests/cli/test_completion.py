"""Each script in its real shell, on a terminal, with a real Tab."""

import os
import pty
import re
import select
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.plugins import inventory
from tests.support.requirements import missing
from tests.support.rows import job, node
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

# How to start it, and how to load the script. `gpufleet` then only prints the line as it was completed.
SHELLS = {
    "bash": (["--norc", "--noprofile"], 'eval "$(<script)"; gpufleet() { echo "<""$*"">"; }'),
    "zsh": (["-f"], 'autoload compinit; compinit -uD; eval "$(<script)"; gpufleet() { echo "<""$*"">"; }'),
    "fish": (["--no-config"], 'source ./script; function gpufleet; echo "<""$argv"">"; end'),
}
ODD = "odd$(touch${IFS}pwned)"
COMPLETED = {
    "doc": "doctor",
    "--read-o": "--read-only",
    "--view pri": "--view prices",
    "--view=pri": "--view=prices",
    "--demo --provider logs laun": "--demo --provider logs launch",
    "--config fine": "--config finetune.yaml",
    "launch --max-p": "launch --max-price",
    "launch --yes fine": "launch --yes finetune.yaml",
    "launch --provider prod fine": "launch --provider prod finetune.yaml",
    "--demo launch --format j": "--demo launch --format json",
    "logs --fol": "logs --follow",
    "launch a.yaml --dry": "launch a.yaml --dry-run",
    "logs train --fol": "logs train --follow",
    "logs train --max-p": "logs train --max-p",
    "down fine": "down fine",
    "completion z": "completion zsh",
    "down tra": "down train-1",
    "down train-1 --yes sle": "down train-1 --yes sleeper",
    "logs --tail 5 tra": "logs --tail 5 train-1",
    "logs sle": "logs sle",
    "start sle": "start sleeper",
    "stop sle": "stop sle",
    "lease tra": "lease train-1",
    "lease train-1 sle": "lease train-1 sle",
    "down own": "down own",
    "ssh own": "ssh owned",
    "down odd": "down odd",
    "down scratch-": "down scratch-",
    "--demo down scratch-": "--demo down scratch-7",
    "down --demo scratch-": "down --demo scratch-7",
}


@contextmanager
def typing_into(argv, folder):
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        argv,
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        cwd=folder,
        env=os.environ | {"TERM": "dumb"},
        preexec_fn=lambda: os.login_tty(theirs),
    )

    def enter(line):
        shown = bytearray()

        def printed():
            while select.select([ours], [], [], 0)[0]:
                shown.extend(os.read(ours, 65536))
            return re.search(rb"<([-\w =.]*)>\r\n", shown)

        os.write(ours, f"{line}\n".encode())
        return wait_for(printed, f"the answer to {line!r}")[1].decode()

    try:
        yield enter
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_commands_flags_choices_files_and_names(run, canned, shell, tmp_path):
    if not shutil.which(shell):
        missing(shell)
    machines = [
        node("owned", actions=frozenset({"shell", "terminate"})),
        *(node(name, rented=True, actions=frozenset({"start", "terminate"})) for name in ("sleeper", ODD)),
    ]
    canned(prod=inventory(*machines, jobs=[job("train-1", actions=frozenset({"logs", "terminate"}))]))
    run("--once", "--read-only")
    run("--demo", "--once")
    (tmp_path / "script").write_text(run("completion", shell).out)
    (tmp_path / "finetune.yaml").touch()
    flags, load = SHELLS[shell]
    with typing_into([shell, *flags], tmp_path) as enter:
        assert enter(f"{load}; gpufleet loaded") == "loaded"
        assert {typed: enter(f"gpufleet {typed}\t") for typed in COMPLETED} == COMPLETED
    assert not (tmp_path / "pwned").exists()
