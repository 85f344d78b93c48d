"""A command that applies now. The keys, the footer and the palette all work from one list of these."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gpufleet.model import Problem, Remedy
from gpufleet.sdk.actions import TEARDOWN, ActionSpec
from gpufleet.tui.canvas import Line
from gpufleet.tui.keys import Keymap, command_name
from gpufleet.views.cells import Cell, cell, width_of
from gpufleet.views.context import ViewContext
from gpufleet.views.table import Column, View

_OTHER_ACTIONS = "*"
_ALWAYS_SHOWN = ("filter", "help", "quit")
# A narrow footer drops hints from the end of this order.
_FOOTER_ORDER = (
    *("back", "launch", "logs", TEARDOWN.binding, "describe", "shell", "watch", "group-by", "period", "open"),
    *("lease", _OTHER_ACTIONS, "yaml", "snooze", "copy", "sort-next", "palette", *_ALWAYS_SHOWN),
)


REMEDIES: Mapping[Remedy, tuple[str, str]] = {  # the command, and what to call it
    "terminate": (TEARDOWN.binding, TEARDOWN.verb),
    "launch": ("launch", "launch"),
    "lease": ("lease", "lease"),
    "logs": ("logs", "logs"),
    "describe": ("describe", "describe"),
    "snooze": ("snooze", "keep"),
}


def remedy_of(problem: Problem, keymap: Keymap) -> tuple[str, str]:
    """The command that fixes it, and what to call that."""
    action = keymap.actions.get(problem.action or "")
    return (command_name(action), action.verb) if action else REMEDIES[problem.remedy]


class Choice(NamedTuple):
    name: str  # of the command
    run: Callable[[], object]
    label: str | None = None  # None keeps it out of the footer
    foremost: bool = False  # shown first in the footer
    action: ActionSpec | None = None  # the declared action that it runs


def matching(choices: Iterable[Choice], typed: str, keymap: Keymap) -> list[Choice]:
    """The palette's entries for what was typed, best first.

    A command that spends or destroys is found only by the start of its own words, and after any harmless
    one: `top` does not find `stop`, and `stop` does not find `start`, though the two share a name.
    """
    typed = typed.strip().lower()

    def matches(choice: Choice) -> bool:
        command, action = keymap.commands[choice.name], choice.action
        if not command.dangerous:
            return all(word in f"{command.name} {command.help}".lower() for word in typed.split())
        names = [action.verb, action.verb.replace(" ", ""), action.command] if action else [command.name]
        words = " ".join(names).lower().replace("-", " ").split()
        starts = (any(it.startswith(word) for it in words) for word in typed.replace("-", " ").split())
        return typed == command.name or all(starts)

    def rank(choice: Choice) -> tuple[bool, ...]:
        exact = typed in (choice.name, *keymap.keys_of(choice.name)[:1])
        return not exact, not choice.name.startswith(typed), keymap.commands[choice.name].dangerous

    return sorted(filter(matches, choices), key=rank) if typed else list(choices)


def footer_line(choices: Iterable[Choice], keymap: Keymap, width: int) -> Line:
    def position(choice: Choice) -> tuple[bool, int]:
        name = choice.name if choice.name in _FOOTER_ORDER else _OTHER_ACTIONS
        return not choice.foremost, _FOOTER_ORDER.index(name)

    labelled = sorted((it for it in choices if it.label), key=position)
    hints = {it.name: hint for it in labelled if (hint := keymap.hint(it.name, it.label or ""))}
    gap = 3 if width >= 100 else 2
    last = [name for name in _ALWAYS_SHOWN if name in hints]
    room = width + gap - 1 - sum(width_of(hints[name]) + gap for name in last)
    shown = []
    for name, hint in hints.items():
        if name not in last and width_of(hint) + gap <= room:
            shown.append(name)
            room -= width_of(hint) + gap
    line = Line(cell(" "))
    for name in shown + last:
        line = line.then(hints[name], command=name).then(cell(" " * gap))
    return line


def with_remedies(problems: View[Problem], keymap: Keymap) -> View[Problem]:
    """Adds a column with the key that fixes each problem."""

    def fix(problem: Problem, context: ViewContext) -> Cell:
        possible = problem.remedy in ("launch", "describe") or context.snapshot.find(problem.subject)
        remedy = keymap.hint(*remedy_of(problem, keymap)) if possible else ()
        subject = context.snapshot.find(problem.subject)
        if subject and problem.remedy != "logs" and context.snapshot.is_read_only(subject):
            remedy = ()
        return remedy or keymap.hint(*REMEDIES["describe"])

    *figures, message = problems.columns
    return replace(problems, columns=[*figures, Column("FIX", fix, priority=1), message])
