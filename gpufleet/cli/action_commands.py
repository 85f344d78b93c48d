"""The subcommands of declared actions. It imports the rest of gpufleet late, for a quick `--help`."""

from typing import TYPE_CHECKING, NamedTuple

from gpufleet.installation import remembered

if TYPE_CHECKING:
    from gpufleet.sdk.actions import ActionSpec


class ActionCommand(NamedTuple):
    command: str
    action: str
    flags: str  # of --reason, --wait and --rank, those that it takes, joined by commas
    help: str


def action_commands(*, of_plugins: bool) -> list[ActionCommand]:
    from gpufleet.cli.streams import only_data_on_stdout
    from gpufleet.plugins import Plugins
    from gpufleet.sdk.actions import BUILT_IN

    with only_data_on_stdout():
        specs = (*BUILT_IN, *(Plugins().actions() if of_plugins else ()))
    return [ActionCommand(spec.command, spec.name, _flags(spec), spec.help) for spec in specs]


def _flags(spec: "ActionSpec") -> str:
    takes = {"--reason": spec.takes_reason, "--wait": spec.waits, "--rank": spec.rows == "replica"}
    return ",".join(flag for flag in takes if takes[flag])


def cached_action_commands() -> list[ActionCommand]:
    """Loading every plugin would triple the time of `--help`, so it is done once after each installation."""
    rows = remembered("commands", lambda: action_commands(of_plugins=True), fields=len(ActionCommand._fields))
    return [ActionCommand(*row) for row in rows]
