"""Every command and flag."""

import argparse
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from gpufleet import __version__
from gpufleet.cli.action_commands import ActionCommand
from gpufleet.cli.command_groups import commands_by_task
from gpufleet.views import GROUP_KEYS, TABS

SHELLS = ("bash", "zsh", "fish")
DEFAULT_TIMEOUT_SECONDS = 30

_NAME = "a name or an id"
_NAMES = "a name, an id, or a pattern such as 'sweep-*'"
_GROUP_BY = "{" + ",".join((*GROUP_KEYS, "label:KEY")) + "}"
LISTINGS = ("ls", "status")
FORMATS_OF = {
    "launch": ("table", "json"),
    **dict.fromkeys(("history", "events", "usage", *LISTINGS), ("table", "json", "csv")),
    "describe": ("table", "json", "yaml"),
}
# A subcommand's copy of a global option is stored under this prefix, so that neither hides the other.
AFTER = "after_"
_OWN = ("format", "filter", "mine", "group_by")  # stored like them, but not global


class _ShortUsage(argparse.HelpFormatter):
    """A command's usage line has its own options, and not the global ones."""

    def add_usage(
        self, usage: str | None, actions: Iterable[argparse.Action], *more: Any, **named: Any
    ) -> None:
        own = [it for it in actions if not it.dest.startswith(AFTER) or it.dest.removeprefix(AFTER) in _OWN]
        super().add_usage(usage, own, *more, **named)


class _Unused(argparse.ArgumentParser):
    def add_argument(self, *flags: str, **how: Any) -> Any:
        return None


def declare(
    parser: argparse.ArgumentParser, actions: Sequence[ActionCommand], words: Container[str] | None
) -> None:
    """With the `words` of a command line, other commands are only named. That keeps `--help` quick."""
    parser.add_argument("--version", action="version", version=f"gpufleet {__version__}")
    commands = parser.add_subparsers(
        dest="command", metavar="COMMAND", help=argparse.SUPPRESS, prog="gpufleet"
    )
    summaries: dict[str, str] = {}
    unused = _Unused()
    commands.type = str  # It is handed every word of a command, which then names the one at fault.

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        summaries[name] = summary
        if words is not None and name not in words:
            commands.choices[name] = unused
            return unused
        description = f"{summary[0].upper()}{summary[1:]}."
        subparser = commands.add_parser(
            name, help=summary, description=description, allow_abbrev=False, formatter_class=_ShortUsage
        )
        _add_global_options(subparser, AFTER)
        if name in FORMATS_OF:
            _add_format(subparser, FORMATS_OF[name])
        return subparser

    _add_commands(command)
    for one in actions:
        if one.command not in commands.choices:  # A command of gpufleet's own, or an earlier plugin's, wins.
            names = _asking(command(one.command, one.help.replace("%", "%%")))
            _add_action(names, one)
    _add_global_options(parser, "")
    _add_once_options(parser)
    parser.description = f"{parser.description}\n\n{commands_by_task(summaries)}"


def _add_action(parser: argparse.ArgumentParser, action: ActionCommand) -> None:
    flags, add = action.flags.split(","), parser.add_argument
    if "--rank" in flags:
        add("names", nargs=1, metavar="NAME", help="a replica's name, or a job's with --rank")
        add("--rank", type=_count, metavar="R", help="which replica of the job")
    else:
        _taking_patterns(parser).add_argument("names", nargs="+", metavar="NAME", help=_NAMES)
    if "--reason" in flags:
        add("--reason", metavar="TEXT", help="why, for others to read")
    if "--wait" in flags:
        add("--wait", action="store_true", help="do not give up while it is blocked")
    parser.set_defaults(action=action.action, rank=None, reason=None, wait=False)


def _add_global_options(parser: argparse.ArgumentParser, prefix: str) -> None:
    group = parser.add_argument_group("global options")

    def add(flag: str, default: object, summary: str, *short: str, **how: object) -> None:
        dest = prefix + flag.removeprefix("--").replace("-", "_")
        default = argparse.SUPPRESS if prefix else default
        group.add_argument(*short, flag, dest=dest, default=default, help=summary, **how)  # type: ignore[arg-type]

    add("--demo", False, "use a simulated fleet; reads no real config or network", action="store_true")
    summary = "the config file (default: ~/.config/gpufleet/config.yaml)"
    add("--config", None, summary, metavar="FILE")
    add("--context", [], "a kube context to use; may be repeated", action="append", metavar="NAME")
    add("--all-contexts", False, "use every kube context", action="store_true")
    add("--provider", [], "use only this provider; may be repeated", action="append", metavar="NAME")
    add("--namespace", None, "show, and look names up in, only this namespace", "-n", metavar="NAME")
    add("--all", False, "also show nodes and jobs without GPUs", action="store_true")
    add("--read-only", False, "never launch, change or tear down anything", action="store_true")
    add("--ascii", False, "draw with ASCII only", action="store_true")
    add("--no-mouse", False, "leave the mouse to the terminal", action="store_true")
    add("--debug", False, "write a log for a bug report, with secrets masked", action="store_true")
    summary = f"how long to wait for a provider's listing (default: {DEFAULT_TIMEOUT_SECONDS})"
    add("--timeout", DEFAULT_TIMEOUT_SECONDS, summary, type=_seconds, metavar="SECONDS")


def _add_once_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("printing once").add_argument
    add("--once", action="store_true", help="print the fleet and exit")
    add("--view", choices=list(TABS), type=str.lower, help="what to print, or where the dashboard opens")
    add("--format", choices=("table", "json", "csv", "prometheus"), type=str.lower, help="default: table")
    add(
        "--filter",
        default="",
        type=str,
        metavar="TEXT",
        help="such as 'h100', 'provider:prod status:ready' or '!test'",
    )
    add("--mine", action="store_true", help="only your own jobs and machines, as the filter owner:me")
    add("--group-by", type=_group_key, metavar=_GROUP_BY, help="sum GPUs, load and cost by this")
    add("--check", action="store_true", help="print the problems, and exit 4 if there are any")


def _add_commands(command: Callable[[str, str], argparse.ArgumentParser]) -> None:
    _add_launch(command("launch", "run a task wherever it is cheapest and free now"))

    after: dict[str, Any] = {"default": argparse.SUPPRESS}
    for name, summary in zip(LISTINGS, ("list the jobs", "the same as ls"), strict=True):
        add = command(name, summary).add_argument
        add("--mine", dest=f"{AFTER}mine", action="store_true", help="only your own", **after)
        add(
            "--filter",
            dest=f"{AFTER}filter",
            type=str,
            metavar="TEXT",
            help="such as 'status:running'",
            **after,
        )

    wait = _taking_patterns(command("wait", "wait for jobs to end, and exit as the first that failed did"))
    wait.add_argument("names", nargs="+", metavar="NAME", help=_NAMES)

    logs = command("logs", "print a job's log")
    logs.add_argument("name", metavar="NAME", help=_NAME)
    logs.add_argument("-f", "--follow", action="store_true", help="wait for the job, and end when it does")
    logs.add_argument("--tail", type=_count, metavar="N", help="only the last N lines")
    logs.add_argument("--rank", type=_count, metavar="R", help="only this rank")
    logs.add_argument("--container", help="a container other than the main one")
    logs.add_argument("--previous", action="store_true", help="the run before the last restart")

    ssh = command("ssh", "open a shell, or run a command, on a machine or in a job")
    ssh.usage = "gpufleet ssh NAME [OPTIONS] [-- COMMAND...]"
    ssh.add_argument("name", metavar="NAME", help=_NAME)

    execute = command("exec", "send the workdir's changes to a job, and run a command there")
    execute.usage = "gpufleet exec NAME [TASK.yaml] [OPTIONS] [-- COMMAND...]"
    execute.add_argument("name", metavar="NAME", help=_NAME)
    execute.add_argument(
        "task_file", nargs="?", metavar="TASK.yaml", help="for its workdir, variables and run"
    )
    execute.add_argument("--detach", action="store_true", help="print the run's name, and leave it running")
    _add_variables(execute)

    cp = command("cp", "copy a file or folder to or from a job or a machine")
    cp.add_argument("source", metavar="FILE", help="the source: a local path, or NAME:PATH")
    cp.add_argument("destination", metavar="FILE", help="the destination, likewise")

    forward = command("forward", "reach a job's ports from here, until interrupted")
    forward.add_argument("name", metavar="NAME", help=_NAME)
    forward.add_argument("ports", nargs="+", metavar="[LOCAL:]REMOTE", help="such as 8888, or 9000:8888")
    forward.add_argument("--stdio", action="store_true", help="carry one connection on stdin and stdout")
    for one in (ssh, cp, forward):
        one.add_argument("--rank", type=_count, metavar="R", help="in this rank (default: the first)")

    entries = command("ssh-config", "print Host entries for plain ssh, rsync and editors")
    entries.add_argument("names", nargs="*", metavar="NAME", help=f"{_NAME} (default: all that is yours)")
    entries.add_argument("--jump", metavar="HOST", help="for a machine that reaches this one as HOST")

    describe = command("describe", "print all that is known of a node or job")
    describe.add_argument("name", metavar="NAME", help=_NAME)

    lease = _asking(command("lease", "order a teardown for later"))
    _taking_patterns(lease).add_argument("name", metavar="NAME", help=_NAMES)
    lease.add_argument("duration", metavar="DURATION", help="from now, such as 4h or 90m; or off")

    reap = command("reap", "tear down what has outlived its lease; made for cron")
    reap.add_argument("--dry-run", action="store_true", help="only say what is due")

    snooze = command("snooze", "put a row's problems aside, and keep it from idle rules")
    snooze.add_argument("name", metavar="NAME", help=_NAME)
    snooze.add_argument("duration", nargs="?", default="24h", metavar="DURATION", help="default: 24h; or off")
    snooze.add_argument("--note", metavar="TEXT", help="why, for others to read")

    watch = command("watch", "record, enforce and alert for a team, with no screen")
    watch.add_argument("--textfile", metavar="FILE", help="keep Prometheus metrics in this file")

    add = command("join", "offer this machine through a bastion that cannot reach it").add_argument
    add("bastion", metavar="BASTION", help="a host that you can ssh to")
    add("--name", dest="machine", metavar="N", help="what to call this machine (default: its host name)")
    add("--port", type=_count, default=22, metavar="N", help="of this machine's sshd (default: 22)")
    add("--heartbeat", type=_seconds, default=15, metavar="SECONDS", help="how often to report (default: 15)")

    command("history", "list what was launched and torn down, and its estimated cost")
    events = _with_a_period(command("events", "list what was done and what happened"), "12h")
    events.add_argument(
        "--filter", dest=f"{AFTER}filter", type=str, metavar="TEXT", help="such as 'actor:ana'", **after
    )
    events.add_argument("--mine", dest=f"{AFTER}mine", action="store_true", help="only your own", **after)
    usage = _with_a_period(command("usage", "sum GPU-hours, load and cost over a period"), "30d")
    usage.add_argument(
        "--group-by",
        dest=f"{AFTER}group_by",
        type=_group_key,
        metavar=_GROUP_BY,
        help="default: owner",
        **after,
    )
    doctor = _asking(command("doctor", "check each provider, and say how to fix what fails"))
    summary = "rent its cheapest machine, and try upload, log, exec and teardown; asks first"
    doctor.add_argument("--launch", dest="trial", metavar="PROVIDER", help=summary)
    doctor.add_argument(
        "--max-price", metavar="USD_PER_HOUR", help="with --launch: the most that it may rent for"
    )

    init = command("init", "write a config from the contexts, keys and hosts found here")
    init.add_argument("--dry-run", action="store_true", help="print it instead")

    completion = command("completion", "print a shell's completion script")
    completion.add_argument("shell", choices=SHELLS, metavar="SHELL", help=", ".join(SHELLS))


def _add_launch(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpufleet launch [TASK.yaml] [OPTIONS] [-- COMMAND...]"
    add = _asking(parser).add_argument
    add("task_file", nargs="?", metavar="TASK.yaml", help="a task in SkyPilot's format; flags override it")
    add("--name", metavar="N", help="what to call it")
    add("--gpus", metavar="H100:8", help="model and count, per node")
    add("--cpus", metavar="N", help="at least so many, per node")
    add("--memory", metavar="64GB", help="at least so much, per node")
    add("--nodes", metavar="N", help="how many nodes")
    add("--image", metavar="I", help="a container image")
    _add_variables(parser)
    add("--output", action="append", default=[], metavar="PATH[:LOCAL]", help="fetch this after the job")
    add("--volume", action="append", default=[], metavar="NAME:PATH", help="mount one that exists")
    add("--max-price", metavar="USD_PER_HOUR", help="the most that the whole launch may rent for")
    add("--lease", metavar="4h", help="tear it down after this long")
    add("--idle", metavar="30m", help="stop it, or else tear it down, once its GPUs are idle this long")
    add("--down", action="store_true", default=None, help="tear the machine down once the job has succeeded")
    add("--dev", action="store_true", default=None, help="skip `run`, and stay up for `exec` and `ssh`")
    add("--no-rent", action="store_true", help="use only your own GPUs, and queue if they are busy")
    add("--spot", action="store_true", help="rent a spot machine, as use_spot does")
    add("--queue", metavar="Q", help="the scheduler's queue or partition")
    add("--machine", metavar="M", help="a machine that has joined; no other launch goes to one")
    add("--wait", action="store_true", help="wait for capacity")
    add("-f", "--follow", action="store_true", help="then print its log, and exit as `wait` does")
    add("--dry-run", action="store_true", help="show the candidates and the request, and send nothing")


def _add_variables(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--env", action="append", default=[], metavar="K=V", help="may be repeated")
    add("--secret", action="append", default=[], metavar="K", help="its value comes from the environment")


def _add_format(parser: argparse.ArgumentParser, choices: Sequence[str]) -> None:
    parser.add_argument(
        "--format",
        dest=f"{AFTER}format",
        default=argparse.SUPPRESS,
        choices=choices,
        type=str.lower,
        help="default: table",
    )


def _with_a_period(parser: argparse.ArgumentParser, since: str) -> argparse.ArgumentParser:
    parser.add_argument(
        "--since", default=since, metavar="WHEN", help=f"a duration or a date (default: {since})"
    )
    parser.add_argument("--until", metavar="WHEN", help="likewise; a date means its start (default: now)")
    return parser


def _group_key(text: str) -> str:
    kind, _, label = text.partition(":")
    if kind.lower() == "label" and not (label.strip() and label.isprintable()):
        raise argparse.ArgumentTypeError("name the label, as in label:team")
    if text.lower() not in GROUP_KEYS and kind.lower() != "label":
        raise argparse.ArgumentTypeError(
            f"invalid choice: {text!r} (choose from {_GROUP_BY[1:-1].replace(',', ', ')})"
        )
    return f"label:{label.strip()}" if label else text.lower()


def _asking(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask; needed without a terminal")
    return parser


def _taking_patterns(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--everyone", action="store_true", help="let a pattern match other people's rows too")
    return parser


def not_blank(text: str) -> str:
    """An unset variable in a script must not lift a price cap or a lease, or fall back to another config."""
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty. Give it a value, or leave it out")
    return text


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _seconds(text: str) -> float:
    try:
        seconds = float(text.removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86_400:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from above 0 to 86400")
    return seconds
