"""Textual's widgets as prompts and dialogs use them: no markup, control characters, secrets or blinking."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.style import Style
from rich.table import Table
from rich.text import Text
from textual import events
from textual.widget import Widget
from textual.widgets import Input, OptionList, Static

from gpufleet.secret import MASK, redact
from gpufleet.text import plain, without_controls
from gpufleet.tui.keys import hint, hinted_key
from gpufleet.tui.theme import palette_of
from gpufleet.views import glyphs
from gpufleet.views.cells import Cell, Tone, cell, spread

STYLESHEET = Path(__file__).with_suffix(".tcss")

Bullet = tuple[str, str | Cell, Tone]  # a mark, and the paragraph beside it


def _printable(line: str) -> str:
    """As `without_controls`, which also strips the spaces at the ends: a script's indentation must stay."""
    return line if line.isprintable() else line.replace(core := line.strip(" "), without_controls(core), 1)


def styled(widget: Widget, spans: Cell, *, selected: bool = False) -> Text:
    """Text in the theme's colours. Unlike a `str`, it is never read as markup."""
    palette = palette_of(widget.app)
    styles = palette.selected_styles if selected else palette.styles
    safe = (
        (redact("\n".join(map(_printable, redact(text).split("\n")))), styles[tone]) for text, tone in spans
    )
    return Text.assemble(*safe, end="")


def bullet_list(widget: Widget, bullets: Iterable[Bullet]) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for mark, text, tone in bullets:
        spans = cell(text, tone) if isinstance(text, str) else text
        table.add_row(styled(widget, cell(mark, tone)), styled(widget, spans))
    return table


def masked(text: str) -> str:
    """Editable text made safe to show. Its length is kept, so that the cursor stays in place."""
    if (redacted := redact(text)) != text:
        found = re.fullmatch("(.+?)".join(map(re.escape, redacted.split(MASK))), text, re.DOTALL)
        assert found  # `redact` only puts masks in place of parts of the text
        for start, end in found.regs[1:]:
            text = text[:start] + "*" * (end - start) + text[end:]
    return "".join(it if it == "\t" or plain(it) else "?" for it in text.replace("\n", glyphs.LINE_BREAK))


def pasted(text: str) -> str:
    """Without escape sequences and the last line break. Other line breaks and tabs stay."""
    parts = re.split(r"([\n\t])", re.sub(r"\r\n?", "\n", text).rstrip("\n"))
    return "".join(part if part in "\n\t" else _printable(part) for part in parts)


class Field(Input):
    _WORD_START = re.compile(r"(?<=\s)\S")  # as in a shell, `ctrl+w` deletes all of `A=1`

    def __init__(self, *, keeps_lines: bool = False, **options: Any) -> None:
        super().__init__(compact=True, select_on_focus=False, **options)
        self.cursor_blink = False
        self._keeps_lines = keeps_lines

    @property
    def _value(self) -> Text:
        return Text(masked(self.value), no_wrap=True, overflow="ignore", end="")

    @property
    def content_width(self) -> int:
        """Constant while the text fits, since each change lays out the whole screen."""
        return max(super().content_width, self.size.width)

    def on_paste(self, event: events.Paste) -> None:
        event.prevent_default()  # which would drop all but the first line
        text = pasted(event.text)
        self.replace(text if self._keeps_lines else re.sub(r"[\n\t]", " ", text), *sorted(self.selection))


class Note(Static):
    """Text that is repainted only when it changes, and takes no room while it is empty."""

    def __init__(self, spans: Cell = (), *, id: str | None = None) -> None:
        super().__init__(styled(self, spans), id=id)
        self._spans, self.display = spans, bool(spans)

    def show(self, spans: Cell) -> None:
        if spans != self._spans:
            self._spans, self.display = spans, bool(spans)
            self.update(styled(self, spans))


class Caption(Widget):
    """One line of a fixed size, which changes without a new layout."""

    _spans: Cell = ()

    def show(self, spans: Cell) -> None:
        if spans != self._spans:
            self._spans = spans
            self.refresh()

    def render(self) -> Text:
        return styled(self, self._spans)


class KeyHints(Static):
    """A click on a hint presses its key, except `y`: a stray click must never spend or destroy."""

    _keys: Mapping[str, str] | None = None

    def show(self, keys: Mapping[str, str]) -> None:
        if keys != self._keys:
            self._keys, self.display = keys, bool(keys)
            hints = {hinted_key(key): styled(self, hint(key, label)) for key, label in keys.items()}
            for key, text in hints.items():
                text.stylize(Style(meta={"key": key}))
            self.update(Text("  ").join(hints.values()))

    def on_click(self, event: events.Click) -> None:
        # The second half of the double click that opened a dialog is not meant for it.
        if event.chain == 1 and (key := event.style.meta.get("key", "y")) != "y":
            self.app.simulate_key(key)


class RowList(OptionList, can_focus=False):
    """One-line rows with a left and a right part. The focus stays in the field that is typed into."""

    def __init__(self, *, id: str | None = None, classes: str | None = None) -> None:
        super().__init__(id=id, classes=classes, compact=not classes)
        self._shown: tuple[Sequence[tuple[Cell, Cell]], int | None, int] = ((), None, 0)

    def show(self, rows: Sequence[tuple[Cell, Cell]], selected: int | None = 0) -> None:
        width = self.scrollable_content_region.width
        if self._shown != (rows, selected, width):
            self._shown = rows, selected, width
            self.set_options(
                styled(
                    self,
                    spread(_cursor(at == selected) + left, right + cell(" "), width),
                    selected=at == selected,
                )
                for at, (left, right) in enumerate(rows)
            )
            self.highlighted = selected if rows else None

    def step(self, by: int) -> None:
        if rows := self._shown[0]:
            self.show(rows, ((self.highlighted or 0) + by) % len(rows))

    def on_resize(self) -> None:
        self.show(*self._shown[:2])


def _cursor(selected: bool) -> Cell:
    return cell(f"{glyphs.INSIDE if selected else ' '} ", "accent")
