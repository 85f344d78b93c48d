"""The keys as they are bound now, the filter language and the symbols."""

from gpufleet.tui.keys import SECTIONS, Keymap
from gpufleet.tui.pages.text import TextPage
from gpufleet.views import glyphs
from gpufleet.views.cells import Cell, cell, fit, flow, wrap
from gpufleet.views.context import ViewContext
from gpufleet.views.filter_terms import KEYS
from gpufleet.views.fleet_map import legend

KEY_WIDTH, COLUMN_WIDTH, EXAMPLE_WIDTH = 10, 38, 29

_FILTERS = (
    ("h100", "anywhere in the row"),
    ("!h100", "rows without it"),
    ("provider:prod status:ready", "whole fields; every term must match"),
    ("status:queued,starting", "either value"),
    ("name:llama-* card:free", "a pattern; nodes with a free card"),
)


class HelpPage(TextPage):
    title = "Help"

    def __init__(self, context: ViewContext, keymap: Keymap) -> None:
        super().__init__(context)
        self._keymap = keymap

    def write(self, width: int, height: int) -> list[Cell]:
        symbols = [
            cell(f"{glyphs.BEST} ", "good") + cell("cheapest of its model", "muted"),
            cell(f"{glyphs.HALF} ", "warning") + cell("stale", "muted"),
            cell("? ", "text") + cell("not known, which is never zero", "muted"),
        ]
        return [
            *self._keys(width),
            cell("Filters", "strong"),
            *(fit(cell(example, "accent"), EXAMPLE_WIDTH) + cell(meaning) for example, meaning in _FILTERS),
            *wrap(f"Keys: {', '.join(KEYS)}.", width, "muted"),
            (),
            cell("Symbols", "strong"),
            legend(),
            *flow(symbols, width),
        ]

    def _keys(self, width: int) -> list[Cell]:
        """Each section goes under the column that is shortest so far."""
        columns: list[list[Cell]] = [[] for _ in range(max(1, width // COLUMN_WIDTH))]
        for title, commands in SECTIONS.items():
            bound = ((self._keymap.keys_of(command.name), command.help) for command in commands)
            lines = [fit(_key_names(keys), KEY_WIDTH) + cell(text) for keys, text in bound if keys]
            min(columns, key=len).extend([cell(title, "strong"), *lines, ()])
        return [
            sum((fit(column[y] if y < len(column) else (), COLUMN_WIDTH) for column in columns), ())
            for y in range(max(map(len, columns)))
        ]


def _key_names(keys: list[str]) -> Cell:
    together = " ".join(keys)
    return cell(together if len(together) < KEY_WIDTH else keys[0], "accent")
