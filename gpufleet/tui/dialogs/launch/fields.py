"""The launch form's fields. An empty one shows what it inherits as its placeholder."""

from typing import ClassVar, NamedTuple

from rich.text import Text
from textual import events
from textual.binding import BindingType
from textual.content import Content
from textual.widgets import Checkbox, TextArea

from gpufleet.tui.widgets import masked, pasted, styled
from gpufleet.views.cells import cell


class Entry(NamedTuple):
    label: str
    help: str
    switch: str = ""  # the text beside the box, if it is a switch


# By name, in the order of Tab.
ENTRIES = {
    "name": Entry("Name", "Letters, digits and dashes."),
    "gpus": Entry("GPUs", "Per node: H100:8, L40S, 2 of any model, or 0 for none."),
    "command": Entry("Command", "Shell text, as in: python train.py --epochs 3. ^j starts a new line."),
    "image": Entry("Image", "A container image. Empty: the provider's default."),
    "nodes": Entry("Nodes", "Several nodes need a cluster."),
    "cpus": Entry("CPUs", "Per node, at least."),
    "memory": Entry("Memory", "Per node, at least: 64GB."),
    "env": Entry("Env", "As in: EPOCHS=3 NOTE='two words'"),
    "secrets": Entry("Secrets", "Names only. The values come from gpufleet's own environment."),
    "lease": Entry("Lease", "Tear it down after 30m, 4h or 2d, whatever it is doing."),
    "idle": Entry("Idle", "Stop it, or else tear it down, once its GPUs are idle for 30m or 2h."),
    "max_price": Entry("Max $/h", "The most that the whole launch may cost in rent."),
    "spot": Entry(
        "Spot", "Space switches it. Its vendor may take it back at any time.", "rent a spot machine"
    ),
    "down": Entry("Down", "Space switches it. Ends a rented machine after success.", "when the job succeeds"),
    "wait": Entry("Wait", "Space switches it. Launches once, when there is room.", "until there is room"),
}


class Editor(TextArea):
    """Enter launches and ctrl+z suspends, so a new line and undo have other keys."""

    BINDINGS: ClassVar[list[BindingType]] = [
        ("ctrl+j,shift+enter", "new_line", "New line"),
        ("ctrl+underscore", "undo", "Undo"),
    ]

    def __init__(self, *, id: str) -> None:
        super().__init__(id=id, compact=True, highlight_cursor_line=False)
        self.cursor_blink = self.match_cursor_bracket = False

    @property
    def value(self) -> str:
        return self.text

    def get_line(self, line_index: int) -> Text:
        return Text(masked(self.document.get_line(line_index)), end="", no_wrap=True)

    def validate_placeholder(self, text: str) -> Content:
        return Content(text)  # A `str` would be read as markup.

    def insert_text_at_cursor(self, text: str) -> None:
        self.replace(text, *self.selection, maintain_selection_offset=False)

    def on_paste(self, event: events.Paste) -> None:
        event.prevent_default()
        self.insert_text_at_cursor(pasted(event.text))

    def on_blur(self) -> None:
        self.move_cursor(self.cursor_location)  # The selection would stay lit.

    def action_new_line(self) -> None:
        self.insert_text_at_cursor("\n")


class Switch(Checkbox):
    """The stock box shows its state by colour alone."""

    BINDINGS: ClassVar[list[BindingType]] = [("x", "toggle_button", "Toggle")]

    def render(self) -> Content:
        text = f"[{'x' if self.value else ' '}] {self.label.plain}"
        return Content.from_rich_text(styled(self, cell(text, "strong" if self.value else "muted")))
