"""A command that applies now. The keys, the footer and the palette all work from one list of these."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpufleet.tui.canvas import Line
from gpufleet.tui.keys import COMMANDS, Keymap
from gpufleet.views.cells import cell, width_of

# The footer's order, which is also the order in which hints give way in a narrow one.
_FOOTER = (
    *("back", "launch", "logs", "teardown", "describe", "shell", "watch", "group-by", "open"),
    *("lease", "stop-start", "snooze", "copy", "sort-next", "palette"),
)
_ALWAYS_SHOWN = ("filter", "help", "quit")


class Choice(NamedTuple):
    name: str  # of the command
    run: Callable[[], object]
    label: str | None = None  # None keeps it out of the footer
    foremost: bool = False  # it is what the row most likely calls for

    @property
    def help(self) -> str:
        return COMMANDS[self.name].help


def footer_line(choices: Iterable[Choice], keymap: Keymap, width: int) -> Line:
    order = (*_FOOTER, *_ALWAYS_SHOWN)
    labelled = sorted(
        (it for it in choices if it.label), key=lambda it: (not it.foremost, order.index(it.name))
    )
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
