"""The frame that all dialogs share, and the three plain ones: a confirmation, a question and an alert."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.reactive import Reactive
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Static

from gpufleet.errors import FleetError
from gpufleet.fleet.actions import Confirmation
from gpufleet.tui.themed_app import DropsTypeAhead
from gpufleet.tui.widgets import STYLESHEET, Bullet, Field, KeyHints, Note, bullet_list, styled
from gpufleet.views import glyphs
from gpufleet.views.cells import Tone, cell

STYLESHEETS: list[Any] = [STYLESHEET, Path(__file__).with_suffix(".tcss")]


class Dialog(ModalScreen[None]):
    """A titled frame over the dimmed view. A subclass gives the `body`."""

    CSS_PATH = STYLESHEETS
    SCOPED_CSS = False
    AUTO_FOCUS = ""
    focused: Reactive[Widget | None] = Reactive(None, repaint=False)  # By default, all is sent again.
    BINDINGS: ClassVar[list[BindingType]] = [("escape", "dismiss", "Close")]

    def __init__(self, heading: str, keys: Mapping[str, str], tone: Tone = "accent") -> None:
        super().__init__()
        self.frame = Vertical(id="frame", classes=f"frame scrolls {tone}")
        self.frame.border_title = styled(self, cell(heading, tone))
        self.hints = KeyHints(id="keys")
        self.hints.show(keys)

    def body(self) -> ComposeResult:
        yield from ()

    def compose(self) -> ComposeResult:
        with self.frame:
            yield from self.body()
            yield self.hints


class MessageDialog(Dialog, DropsTypeAhead):
    """Text that scrolls."""

    BINDINGS: ClassVar[list[BindingType]] = [
        ("enter,q", "dismiss", "Close"),
        ("down,j", "scroll_by(1)", "Down"),
        ("up,k", "scroll_by(-1)", "Up"),
        ("pagedown", "scroll_by(10)", "A page down"),
        ("pageup", "scroll_by(-10)", "A page up"),
        ("end", "scroll_by(1_000_000)", "To the end"),
        ("home", "scroll_by(-1_000_000)", "To the start"),
    ]

    def __init__(
        self,
        heading: str,
        bullets: Iterable[Bullet] = (),
        tone: Tone = "accent",
        keys: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(heading, keys or {"esc": "close"}, tone)
        self.text = Static(bullet_list(self, bullets), id="body")

    def body(self) -> ComposeResult:
        yield self.text

    def on_mount(self) -> None:
        def tell(more: bool) -> None:
            self.frame.border_subtitle = styled(self, cell("↑↓ more", "warning")) if more else None

        self.watch(self.frame, "show_vertical_scrollbar", tell)

    def action_scroll_by(self, rows: int) -> None:
        self.frame.scroll_relative(y=rows, animate=False, immediate=True)


class ConfirmDialog(MessageDialog):
    """Only `y` confirms. Enter cancels, so that a repeated key never spends or destroys."""

    BINDINGS: ClassVar[list[BindingType]] = [("y,Y", "confirm", "Confirm"), ("n,N", "dismiss", "Cancel")]

    def __init__(self, confirmation: Confirmation, verb: str, then: Callable[[], object], tone: Tone) -> None:
        keys = {"y": verb, "enter or esc": "cancel"}
        super().__init__(confirmation.question, _bullets(confirmation), tone, keys)
        self._then = then

    def action_confirm(self) -> None:
        self.dismiss()
        self._then()  # Textual drops a result callback if the screen that asked has closed.


def _bullets(confirmation: Confirmation) -> Iterator[Bullet]:
    for number, item in enumerate(confirmation.items):
        if number:
            yield "", "", "text"
        yield glyphs.INSIDE, item.name, "strong"
        yield "", item.summary, "text"
        yield from ((glyphs.DOT, note, "muted") for note in item.notes)
    yield from ((glyphs.WARNING, warning, "warning") for warning in confirmation.warnings)


def confirm(
    app: App[Any], confirmation: Confirmation, verb: str, then: Callable[[], object], tone: Tone = "warning"
) -> None:
    app.push_screen(ConfirmDialog(confirmation, verb, then, tone))


def alert(app: App[Any], heading: str, *messages: str) -> None:
    """A failure, which stays on the screen until it is dismissed."""
    app.bell()
    app.push_screen(MessageDialog(heading, [(glyphs.WARNING, "\n\n".join(messages), "strong")], "bad"))


class Question(Dialog):
    """Asks for one line. `accept` returns what to do next, or raises FleetError to keep the dialog open."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "answer", "Go on", priority=True)]

    def __init__(
        self, heading: str, explanation: str, accept: Callable[[str], Callable[[], object]], default: str = ""
    ) -> None:
        super().__init__(heading, {"enter": "go on", "esc": "cancel"})
        self.field, self._error = Field(placeholder=styled(self, cell(default)).plain), Note()
        self._explanation, self._accept, self._default = explanation, accept, default

    def body(self) -> ComposeResult:
        yield from (Note(cell(self._explanation), id="body"), self.field, self._error)

    def on_mount(self) -> None:
        self.set_focus(self.field)
        self.watch(self.field, "value", lambda: self._error.show(()))

    def action_answer(self) -> None:
        try:
            next_step = self._accept(self.field.value.strip() or self._default)
        except FleetError as error:
            self._error.show(cell(str(error), "bad"))
        else:
            self.dismiss()
            next_step()
