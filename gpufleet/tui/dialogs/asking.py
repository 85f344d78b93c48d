"""The three plain dialogs: a confirmation, a question, and an alert."""

from collections.abc import Callable, Sequence
from typing import Any

from textual import events
from textual.app import App

from gpufleet.errors import FleetError
from gpufleet.fleet.actions import Confirmation
from gpufleet.tui.dialogs.dialog import Dialog, bulleted, paragraphs
from gpufleet.tui.dialogs.field import Field
from gpufleet.views import glyphs
from gpufleet.views.cells import Cell, Tone, cell


class ConfirmDialog(Dialog):
    """Only `y` agrees. Enter cancels, so that a repeated key never spends or destroys."""

    def __init__(self, confirmation: Confirmation, verb: str, then: Callable[[], object], tone: Tone) -> None:
        super().__init__(confirmation.question, tone)
        self._confirmation = confirmation
        self._verb = verb
        self._then = then

    def body(self, width: int) -> list[Cell]:
        lines: list[Cell] = []
        for item in self._confirmation.items:
            lines += [(), *paragraphs(item.name, width, "strong"), *paragraphs(item.summary, width)]
            for note in item.notes:
                lines += bulleted(cell(glyphs.DOT, "muted"), paragraphs(note, width - 2, "muted"))
        for warning in self._confirmation.warnings:
            lines += bulleted(cell(glyphs.WARNING, "warning"), paragraphs(warning, width - 2, "warning"))
        return lines

    def keys(self) -> dict[str, str]:
        return {"y": self._verb, "enter or esc": "cancel"}

    def click(self, name: str) -> None:
        if name != "y":  # A stray click must never spend or destroy.
            super().click(name)

    def press(self, key: str) -> None:
        if key in ("y", "Y"):
            self.dismiss()
            self._then()  # Textual drops a result callback if the screen that asked has closed.
        else:
            super().press("escape" if key in ("n", "N") else key)


def confirm(
    app: App[Any], confirmation: Confirmation, verb: str, then: Callable[[], object], tone: Tone = "bad"
) -> None:
    app.push_screen(ConfirmDialog(confirmation, verb, then, tone))


class Question(Dialog):
    """Asks for one line. `accept` returns what to do next, or raises FleetError to keep the dialog open."""

    TAKES_TYPING_AHEAD = True

    def __init__(
        self,
        heading: str,
        explanation: str,
        accept: Callable[[str], Callable[[], object]],
        suggestion: str = "",
    ) -> None:
        super().__init__(heading)
        self.field = Field()
        self._explanation = explanation
        self._accept = accept
        self._suggestion = suggestion
        self._error = ""

    def body(self, width: int) -> list[Cell]:
        answer = self.field.shown(width - 2, placeholder=cell(self._suggestion, "muted"))
        return [
            (),
            *paragraphs(self._explanation, width),
            (),
            cell(f"{glyphs.INSIDE} ", "accent") + answer,
            *paragraphs(self._error, width, "bad"),
        ]

    def keys(self) -> dict[str, str]:
        return {"enter": "go on", "esc": "cancel"}

    def press(self, key: str) -> None:
        if key == "escape":
            self.dismiss()
        elif key == "enter":
            self.answer(self.field.text.strip() or self._suggestion)
        else:
            self.field.edit(key)
            self.edited()

    def edited(self) -> None:
        self._error = ""

    def answer(self, text: str) -> None:
        try:
            next_step = self._accept(text)
        except FleetError as error:
            self._error = str(error)
        else:
            self.dismiss()
            next_step()

    def on_paste(self, event: events.Paste) -> None:
        self.field.insert(event.text)
        self.edited()
        self.draw()


class Alert(Dialog):
    """Bad news that stays on the screen until it has been seen."""

    def __init__(self, heading: str, messages: Sequence[str]) -> None:
        super().__init__(f"{glyphs.WARNING} {heading}", "bad")
        self._messages = messages

    def body(self, width: int) -> list[Cell]:
        return [line for message in self._messages for line in [(), *paragraphs(message, width, "strong")]]


def alert(app: App[Any], heading: str, *messages: str) -> None:
    app.bell()
    app.push_screen(Alert(heading, messages))
