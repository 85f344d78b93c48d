"""A command that applies now. The keys, the footer and the palette all work from one list of these."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpufleet.tui.canvas import Line
from gpufleet.tui.keys import COMMANDS, Keymap
from gpufleet.views.cells import cell, width_of

_ALWAYS_SHOWN = ("help", "quit")


class Choice(NamedTuple):
    name: str  # of the command
    run: Callable[[], object]
    label: str | None = None  # None keeps it out of the footer

    @property
    def help(self) -> str:
        return COMMANDS[self.name].help


def footer_line(choices: Iterable[Choice], keymap: Keymap, width: int) -> Line:
    """As many as fit, in the order given."""
    hints = {it.name: hint for it in choices if it.label and (hint := keymap.hint(it.name, it.label))}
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
