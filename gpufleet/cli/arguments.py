"""Reading a command line, and saying what is wrong with one."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from gpufleet.cli.action_commands import ActionCommand, action_commands, cached_action_commands
from gpufleet.cli.flags import AFTER, FORMATS_OF, LISTINGS, declare, not_blank
from gpufleet.views import grouped_tab

_EPILOG = """\
Exit codes: 0 fine, 1 failed, 2 bad usage, 3 some provider is failing or partial,
4 --check found problems, 5 unknown outcome: something may be billing."""

# A typo is led only to these commands, and to none of these flags: the rest can destroy or spend.
_HARMLESS_COMMANDS = (
    "ls",
    "status",
    "wait",
    "logs",
    "ssh",
    "describe",
    "history",
    "events",
    "usage",
    "doctor",
    "init",
    "completion",
)
_HARMFUL_FLAGS = ("--yes", "-y", "--down", "--launch", "--everyone")
_BEFORE_A_VALUE = ("--config", "--context", "--provider", "--namespace", "-n", "--timeout", "--rank")
_OWN_FLAGS = {"events": ("filter", "mine"), "usage": ("group_by",)}
_KUBECTL_HABITS = {
    "get": "List with `gpufleet ls`, or `--once --view nodes`; for one row, `gpufleet describe NAME`",
    "top": "For load, use `gpufleet --once --view gpus`",
    **dict.fromkeys(("pods", "po", "jobs"), "Use `gpufleet --view jobs`"),
    **dict.fromkeys(("nodes", "no"), "Use `gpufleet --view nodes`"),
}


class _UnknownCommand(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    knows_plugins = False

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.register("type", None, not_blank)  # for each argument that names no type of its own

    def error(self, message: str) -> NoReturn:
        if wrong := re.search(r"invalid choice: '(.*)' \(choose from (.*)\)", message):
            valid = re.findall(r"[\w-]+", wrong[2])
            if message.startswith("argument COMMAND"):
                if not self.knows_plugins:
                    raise _UnknownCommand
                if wrong[1] in _KUBECTL_HABITS:
                    super().error(f"there is no command {wrong[1]!r}. {_KUBECTL_HABITS[wrong[1]]}")
                valid = list(_HARMLESS_COMMANDS)
            message += _suggestion(wrong[1], valid, 0.7)
        super().error(message)


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    words, program = _split_off_program(list(argv))
    only_asks = not {"-h", "--help", "--version"}.isdisjoint(words)
    try:
        parser = build_parser(
            cached_action_commands() if only_asks else action_commands(of_plugins=False), words
        )
        arguments, unknown = parser.parse_known_args(words)
    except _UnknownCommand:
        parser = build_parser(action_commands(of_plugins=True), words)
        parser.knows_plugins = True
        arguments, unknown = parser.parse_known_args(words)
    if unknown:
        parser.error(
            f"unrecognized arguments: {' '.join(unknown)}{_advice(parser, arguments.command, unknown[0])}"
        )
    for key in [key for key in vars(arguments) if key.startswith(AFTER)]:
        value, name = vars(arguments).pop(key), key.removeprefix(AFTER)
        setattr(arguments, name, getattr(arguments, name) + value if isinstance(value, list) else value)
    arguments.program = program
    if arguments.command in LISTINGS:
        if arguments.view or arguments.group_by or arguments.check:
            parser.error(f"`{arguments.command}` lists jobs. For another view, use --once without it")
        arguments.command, arguments.once, arguments.view = None, True, "jobs"
    if conflict := _conflict(arguments):
        parser.error(conflict)
    if arguments.namespace and arguments.command in (None, "events"):
        arguments.filter = f"namespace:{arguments.namespace} {arguments.filter}".strip()
    if arguments.mine:
        arguments.filter = f"owner:me {arguments.filter}".strip()
    return arguments


def _split_off_program(words: list[str]) -> tuple[list[str], list[str]]:
    """argparse would take the first word after `launch --` for the task file.

    rsync runs `gpufleet ssh NAME COMMAND...` with no `--`, and means those words for a shell, as ssh does.
    """
    split = words.index("--") if "--" in words else len(words)
    positions = [
        at
        for at, word in enumerate(words[:split])
        if word[:1] != "-" and not (at and words[at - 1] in _BEFORE_A_VALUE)
    ]
    command = words[positions[0]] if positions else None
    if command == "ssh" and len(positions) > 2:
        return words[: positions[2]], [" ".join(words[positions[2] :])]
    if "launch" in words[:split] or command == "exec" or (command == "ssh" and len(positions) == 2):
        return words[:split], words[split + 1 :]
    return words, []


def _advice(parser: argparse.ArgumentParser, command: str | None, word: str) -> str:
    if word in ("-A", "--all-namespaces"):
        return ". Every namespace that you may read is shown, unless -n names one"
    if word.startswith("-"):
        commands = next(it for it in parser._actions if isinstance(it, argparse._SubParsersAction))
        asked = commands.choices[command] if command else parser
        flags = [
            flag for action in asked._actions for flag in action.option_strings if flag not in _HARMFUL_FLAGS
        ]
        return _suggestion(word.partition("=")[0], flags, 0.8)
    if command == "exec":
        return ". The command goes last, after `--`: gpufleet exec NAME -- python train.py"
    if command == "launch":
        return ". The job's command goes last, after `--`: gpufleet launch --gpus H100 -- python train.py"
    return ""


def _suggestion(typed: str, valid: Sequence[str], likeness: float) -> str:
    from difflib import get_close_matches

    meant = get_close_matches(typed, valid, n=1, cutoff=likeness)
    return f". Did you mean {meant[0]}?" if meant else ""


def _conflict(arguments: argparse.Namespace) -> str | None:
    """A flag that would have no effect is refused, never ignored."""
    command = arguments.command
    if not command:
        two_tables = arguments.group_by and arguments.view not in (None, grouped_tab(arguments.view))
        if two_tables and arguments.format not in ("json", "prometheus"):
            return "--view and --group-by are two tables: leave one out, or use --format json"
        return None
    for flag in ("once", "view", "filter", "mine", "check", "group_by"):
        if getattr(arguments, flag) and flag not in _OWN_FLAGS.get(command, ()):
            return f"--{flag.replace('_', '-')} does not go with `{command}`"
    if arguments.namespace and not (
        "name" in arguments or "names" in arguments or command in ("cp", "events")
    ):
        return f"--namespace does not go with `{command}`"
    if arguments.namespace and command == "launch":
        return "--namespace does not go with `launch`: set `namespace` in the provider's config or context"
    if command == "launch" and arguments.follow and (arguments.dry_run or arguments.format == "json"):
        return "--follow prints a job's log, so it does not go with --dry-run or --format json"
    if command == "launch" and arguments.follow and arguments.dev:
        return "--follow waits for a job's end, and a dev box has none. Use `gpufleet logs NAME --follow`"
    if command == "launch" and arguments.machine and arguments.queue:
        return "--machine does not go with --queue"
    if command == "forward" and arguments.stdio and (arguments.ports[1:] or ":" in arguments.ports[0]):
        return "--stdio takes one remote port, and listens on none"
    if command == "doctor" and not arguments.trial and (arguments.yes or arguments.max_price):
        return "--yes and --max-price go with `doctor --launch PROVIDER`"
    if arguments.format and arguments.format not in FORMATS_OF.get(command, ()):
        return f"--format {arguments.format} does not go with `{command}`"
    return (
        f"`{command}` runs no command"
        if arguments.program and command not in ("launch", "ssh", "exec")
        else None
    )


def build_parser(actions: Sequence[ActionCommand], words: Sequence[str] | None = None) -> _Parser:
    parser = _Parser(
        prog="gpufleet",
        usage="gpufleet [OPTIONS] [--once | COMMAND ...]",
        description="One terminal dashboard for every GPU that your team owns or rents.\n"
        "With no command it opens, or prints once where there is no terminal.\n"
        "To look around: gpufleet --demo. For one command: gpufleet COMMAND --help",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # An abbreviation that works today could be ambiguous in the next release.
    )
    declare(parser, actions, words)
    return parser
