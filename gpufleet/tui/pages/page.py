"""What the dashboard asks of every page."""

from abc import ABC, abstractmethod

from gpufleet.tui.canvas import Line
from gpufleet.views.cells import Cell
from gpufleet.views.context import ViewContext


class Page(ABC):
    title: str
    filter_text = ""
    page_rows = 1  # how many were on screen when it was last drawn

    def __init__(self, context: ViewContext) -> None:
        self.context = context

    @property
    def record(self) -> object | None:
        """What commands act on."""
        return None

    @property
    def node_ids(self) -> list[str]:
        """The nodes on screen, whose load is wanted first."""
        return []

    @abstractmethod
    def update(self, context: ViewContext) -> None: ...

    @abstractmethod
    def move(self, rows: int) -> None: ...

    @abstractmethod
    def lines(self, trail: Cell, width: int, height: int) -> list[Line]:
        """Exactly `height` of them. `trail` names the pages that led here."""
