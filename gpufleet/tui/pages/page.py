"""What the dashboard asks of every page, and the pages that are plain text."""

from abc import ABC, abstractmethod

from gpufleet.tui import frames
from gpufleet.tui.canvas import Line
from gpufleet.views.cells import Cell, cell
from gpufleet.views.context import ViewContext
from gpufleet.views.details import provider_details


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


class TextPage(Page):
    def __init__(self, context: ViewContext) -> None:
        super().__init__(context)
        self._first = 0
        self._text: list[Cell] = []
        self._text_for: tuple[int, int] | None = None

    @abstractmethod
    def write(self, width: int, height: int) -> list[Cell]: ...

    def update(self, context: ViewContext) -> None:
        self.context, self._text_for = context, None

    def move(self, rows: int) -> None:
        self._first = max(0, min(self._first + rows, len(self._text) - self.page_rows))

    def lines(self, trail: Cell, width: int, height: int) -> list[Line]:
        self.page_rows = shown = max(1, height - frames.FRAME_HEIGHT)
        if self._text_for != (width, shown):
            self._text_for, self._text = (width, shown), self.write(width - frames.FRAME_WIDTH, shown)
            self.move(0)
        thumb = frames.thumb_rows(self._first, shown, len(self._text))
        below = len(self._text) - self._first - shown
        return [
            frames.top(trail + cell(self.title, "accent"), (), width),
            *frames.filled(self._text[self._first : self._first + shown], width, shown, thumb),
            frames.bottom((), cell(f"↓ {below} more" if below > 0 else None, "muted"), width),
        ]


class ProvidersPage(TextPage):
    title = "Providers"

    def write(self, width: int, height: int) -> list[Cell]:
        return provider_details(self.context, width)
