"""The fleet as a picture: one cell per card, in as much detail as the space allows."""

import math
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from gpufleet.model import Node
from gpufleet.views import figures, glyphs
from gpufleet.views.cells import Cell, Span, cell, fit, joined, merged, text_width
from gpufleet.views.memo import per_record
from gpufleet.views.nodes import node_order
from gpufleet.views.scene import Scene

LONGEST_LABEL = 18
TILE_CARDS = 8  # a larger node takes several tiles

_MEANINGS = {
    figures.BUSY: "busy",
    figures.LIGHT: "light",
    figures.IDLE: "idle",
    figures.UNMEASURED: "load ?",
    figures.CARD_STATES["free"]: "free",
    figures.CARD_STATES["unavailable"]: "down",
    figures.CARD_STATES["unknown"]: "unknown",
}


class FleetMap(NamedTuple):
    lines: list[Cell]
    legend: Cell
    cards_per_cell: int = 1


class _Detail(NamedTuple):
    named: bool
    spacing: str  # between cards
    gap: int  # between nodes
    blank_lines: bool = False  # between providers


_DETAILS = (_Detail(True, " ", 2, True), _Detail(True, " ", 2), _Detail(True, "", 2), _Detail(False, "", 1))


@per_record
def _marks(node: Node) -> tuple[Span, ...]:
    return tuple(map(figures.card_mark, node.cards or ()))


def _tiles(nodes: Sequence[Node], detail: _Detail, name_width: int) -> Iterator[tuple[Cell, int]]:
    """Each with its width. Named tiles all have the same, so that they line up."""
    for node in nodes:
        for start in range(0, len(_marks(node)), TILE_CARDS):
            marks = _marks(node)[start : start + TILE_CARDS]
            if detail.named:
                width = name_width + 1 + TILE_CARDS * (1 + len(detail.spacing))
                name = fit(cell(None if start else node.name, "muted"), name_width) + cell(" ")
                yield fit(name + tuple(Span(it.text + detail.spacing, it.tone) for it in marks), width), width
            else:
                yield marks, len(marks)


def _provider_label(name: str, scene: Scene) -> Cell:
    return cell(f"{glyphs.HALF} {name}", "warning") if name in scene.stale else cell(name, "strong")


def _by_provider(scene: Scene, nodes: Sequence[Node], detail: _Detail, width: int, height: int) -> list[Cell]:
    """Nothing, if it does not fit."""
    labels = {node.provider: _provider_label(node.provider, scene) for node in nodes}
    label_width = min(LONGEST_LABEL, max(text_width(label[0].text) for label in labels.values())) + 1
    name_width = min(LONGEST_LABEL, max(text_width(node.name) for node in nodes))
    lines: list[Cell] = []
    for provider, members in groupby(nodes, key=lambda node: node.provider):
        lines += [()] if lines and detail.blank_lines else []
        label, spare = labels[provider], 0
        for tile, tile_width in _tiles(list(members), detail, name_width):
            if tile_width + detail.gap > spare:
                lines.append(fit(label, label_width - 1))
                label, spare = (), width - label_width + 1
            lines[-1] += (Span(" " * detail.gap), *tile)
            spare -= tile_width + detail.gap
            if len(lines) > height or spare < 0:
                return []
    return lines


def _packed(marks: Sequence[Span], width: int, per_cell: int) -> list[Cell]:
    """Where cards must share a cell they are sorted first, so that each state keeps its share of the map."""
    if per_cell > 1:
        counts = Counter(marks)
        lengths = figures.shares([counts[mark] for mark in _MEANINGS], math.ceil(len(marks) / per_cell))
        marks = [mark for mark, length in zip(_MEANINGS, lengths, strict=True) for _ in range(length)]
    return [merged(marks[start : start + width]) for start in range(0, len(marks), width)]


def legend(marks: Container[Span] = _MEANINGS) -> Cell:
    return joined(
        ((mark, Span(f" {word}", "muted")) for mark, word in _MEANINGS.items() if mark in marks), "  "
    )


def fleet_map(scene: Scene, width: int, height: int) -> FleetMap:
    nodes = sorted((node for node in scene.nodes if node.cards), key=node_order)
    marks = [mark for node in nodes for mark in _marks(node)]
    if not marks or width < 1 or height < 1:
        return FleetMap([], ())
    key = legend(set(marks))
    per_cell = math.ceil(len(marks) / (width * height))
    for detail in _DETAILS if per_cell == 1 else ():
        if lines := _by_provider(scene, nodes, detail, width, height):
            return FleetMap([merged(line) for line in lines], key)
    return FleetMap(_packed(marks, width, per_cell), key, per_cell)
