import re
import subprocess
import sys

import pytest

from gpufleet import __version__
from gpufleet.cli.action_commands import action_commands
from gpufleet.cli.arguments import build_parser, parse_arguments

GLOBAL = (
    "--demo --config c.yaml --context a --all-contexts --provider p --all --read-only --ascii --no-mouse "
    "--debug --timeout 5"
)


@pytest.mark.parametrize(
    "command",
    [
        "launch t.yaml",
        "logs a",
        "ssh a",
        "down a b",
        "stop a",
        "start a",
        "lease a 4h",
        "reap",
        "doctor",
        "init",
    ],
)
def test_global_options_mean_the_same_before_and_after_a_command(command):
    before = parse_arguments([*GLOBAL.split(), *command.split()])
    assert before == parse_arguments([*command.split(), *GLOBAL.split()])
    assert (before.demo, before.provider, before.timeout) == (True, ["p"], 5)


def test_repeated_options_add_up_across_the_command():
    assert parse_arguments(["--provider", "a", "reap", "--provider", "b"]).provider == ["a", "b"]
    assert parse_arguments(["--format", "JSON", "history"]).format == "json"


def test_what_follows_the_dashes_is_the_jobs_own():
    arguments = parse_arguments(["launch", "--gpus", "1", "--", "train", "--demo", "--", "-h"])
    assert (arguments.task_file, arguments.demo) == (None, False)
    assert arguments.program == ["train", "--demo", "--", "-h"]
    assert parse_arguments(["down", "--", "-odd"]).names == ["-odd"]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--onc", "Did you mean --once?"),
        ("histroy", "Did you mean history?"),
        ("--view node", "Did you mean nodes?"),
        ("launch --gpu H100", "Did you mean --gpus?"),
        ("launch --gpus H100 python train.py", "after `--`"),
        ("--view node", "nodes"),
        ("--timeout 0", "seconds"),
        ("--timeout nan", "seconds"),
        ("--config=", "empty"),
        ("--check doctor", "does not go with"),
        ("--format json doctor", "does not go with"),
        ("--format csv launch --gpus 1", "does not go with"),
        ("--view jobs --group-by owner", "two tables"),
        ("down launch -- other", "runs no command"),
        ("logs a --tail -1", "whole number"),
        ("--context prod", "no kube context"),
        ("--provider prd", "Did you mean 'prod'"),
        ("down scratch-7", "--yes"),
        ("--read-only down scratch-7 --yes", "--read-only"),
    ],
)
def test_bad_usage_is_exit_code_2(run, line, complaint):
    ran = run("--demo", *line.split(), expect=2)
    assert (ran.out, complaint in ran.err) == ("", True)


@pytest.mark.parametrize(
    "typo",
    ["cordon x", "dwon x", "stpo x", "lanch", "raep", "leas x 1h", "down x --yse", "launch --dwon"],
)
def test_a_typo_is_never_led_to_what_destroys_or_spends(run, typo):
    assert "Did you mean" not in run("--demo", *typo.split(), expect=2).err


def test_version(run):
    assert run("--version").out == f"gpufleet {__version__}\n"


def test_help_imports_nothing_heavy():
    # The cache is shown no folder: the checkout is on `sys.path`, and a test run writes in it.
    script = (
        "import sys, types; from gpufleet import installation; from gpufleet.cli import main; "
        "installation.sys = types.SimpleNamespace(path=[]); "
        "main(['--help']); print(*sys.modules, file=sys.stderr)"
    )
    first, second = (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
        for _ in range(2)
    )
    assert "msgspec" in first.stderr.split()  # It loads the plugins, for their commands.
    assert "Exit codes" in second.stdout
    assert second.stdout == first.stdout
    assert {"msgspec", "yaml", "httpx", "textual", "logging"}.isdisjoint(second.stderr.split())


def test_help_has_every_command_under_a_task(run):
    shown = run("--help").out
    commands = next(
        it for it in build_parser(action_commands(of_plugins=True))._actions if it.dest == "command"
    )
    assert sorted(re.findall(r"(?m)^  ([a-z][a-z-]+)  +[a-z]", shown)) == sorted(commands.choices)
    assert re.search(r"commands to stop paying:\n  down ", shown)
    assert "from plugins" not in shown
