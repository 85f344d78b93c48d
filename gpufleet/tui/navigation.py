"""Where the user is: the open tab, the pages they went into from it, and the filter."""

from datetime import timedelta

from gpufleet.fleet.filter_terms import parse_filter
from gpufleet.model import Job, Snapshot
from gpufleet.model.past import LABEL_KEY, USUAL_PERIODS
from gpufleet.tui.choices import with_remedies
from gpufleet.tui.keys import Keymap
from gpufleet.tui.pages.overview import OverviewPage
from gpufleet.tui.pages.page import Page
from gpufleet.tui.pages.table import TablePage
from gpufleet.tui.preferences import Preferences
from gpufleet.views import GROUP_KEYS, TABS, glyphs, grouped_tab
from gpufleet.views.cells import Cell, cell
from gpufleet.views.context import ViewContext
from gpufleet.views.table import Sort

PERIODS = tuple(timedelta(days=days) for days in (1, 7, 30, 90, 365))


def _page_for(tab: str) -> type[TablePage]:
    if not TABS[tab].past:
        return TablePage
    from gpufleet.tui.pages.past import TimelinePage, UsagePage  # They would delay the first frame.

    return {"timeline": TimelinePage, "usage": UsagePage}[tab]


class Navigator:
    """All tabs share one filter, which narrows the header too. A page inside a row has its own."""

    def __init__(
        self, snapshot: Snapshot, keymap: Keymap, start: Preferences, *, filter_text: str, show_all: bool
    ) -> None:
        self.context = ViewContext(snapshot, filter_text, show_all)
        self.tab = start.view if start.view in TABS else "overview"
        own_key = [start.group_by] if start.group_by.startswith(LABEL_KEY) else []
        self.group_key = start.group_by if start.group_by in (*GROUP_KEYS, *own_key) else GROUP_KEYS[0]
        self._group_keys = (*GROUP_KEYS, *own_key)
        self._periods: dict[str, timedelta] = {}  # by tab, where one was chosen
        self._keymap, self._sorts, self._filter_text = keymap, start.sorts, filter_text
        self._tab_pages: dict[str, TablePage] = {}  # by view, each with its cursor and sort
        self._stack: list[Page] = []
        self._awaited_launch: str | None = None
        self.open_tab(self.tab)

    @property
    def page(self) -> Page:
        return self._stack[-1]

    @property
    def inside(self) -> bool:
        return len(self._stack) > 1

    @property
    def trail(self) -> Cell:
        titles = [TABS[self.tab].title, *(page.title for page in self._stack[1:])][:-1]
        shown = [title for title in dict.fromkeys(titles) if title != self.page.title]
        return cell("".join(f"{title} {glyphs.INSIDE} " for title in shown), "muted")

    @property
    def preferences(self) -> Preferences:
        sorts = dict(self._sorts) | {name: page.sort for name, page in self._tab_pages.items()}
        kept = {name: Sort(*sort) for name, sort in sorts.items() if sort}
        return Preferences(view=self.tab, group_by=self.group_key, sorts=kept)

    def show(self, snapshot: Snapshot, *, show_all: bool | None = None, watched: frozenset[str]) -> None:
        show_all = self.context.show_all if show_all is None else show_all
        self.context = self.context.next(snapshot, self._filter_text, show_all)
        self.context.watched = watched
        self._update()

    def set_filter(self, text: str) -> None:
        """Raises UsageError for a bad filter, and then changes nothing."""
        parse_filter(text)
        self.page.filter_text = text.strip()
        if not self.inside:
            self._filter_text = self.page.filter_text
        self.show(self.context.snapshot, watched=self.context.watched)
        self._reselect()

    def open_tab(self, tab: str) -> None:
        self.tab, self.view = tab, TABS[tab].load(self.group_key)
        name = self.view.name
        if name not in self._tab_pages:
            view = with_remedies(self.view, self._keymap) if self.view.lists_problems else self.view
            self._tab_pages[name] = (
                OverviewPage(view, self.context)
                if tab == "overview"
                else _page_for(tab)(view, self.context, self._sorts.get(name))
            )
        self._stack = [self._tab_pages[name]]
        self.page.filter_text = self._filter_text
        self._update()
        self._reselect()

    def step_tab(self, step: int) -> None:
        tabs = list(TABS)
        self.open_tab(tabs[(tabs.index(self.tab) + step) % len(tabs)])

    def group_by_next(self) -> None:
        if TABS[self.tab].grouped:
            keys = self._group_keys
            self.group_key = keys[(keys.index(self.group_key) + 1) % len(keys)]
        self.open_tab(grouped_tab(self.tab))

    @property
    def period(self) -> timedelta | None:
        """Of a view of the past."""
        return self._periods.get(self.tab) or USUAL_PERIODS.get(TABS[self.tab].past)

    def next_period(self) -> None:
        self._periods[self.tab] = next((it for it in PERIODS if self.period and it > self.period), PERIODS[0])

    def enter(self, page: Page) -> None:
        self._stack.append(page)
        self._update()

    def leave(self) -> None:
        self._stack.pop()
        self._update()
        self._reselect()

    def await_launch(self, launch_id: str | None) -> None:
        """Select its job when Jobs first shows it, so that the next key acts on it. None gives that up."""
        self._awaited_launch = launch_id
        self._select_awaited()

    def unmark(self) -> None:
        if isinstance(self.page, TablePage):
            self.page.cursor.marks.clear()

    def _update(self) -> None:
        """Pages out of sight are brought up to date when they come back."""
        context = self.context
        if self.inside:
            context = self.page.context.next(context.snapshot, self.page.filter_text, context.show_all)
        self.page.update(context)
        self._select_awaited()

    def _select_awaited(self) -> None:
        if self._awaited_launch and self.tab == "jobs" and isinstance(self.page, TablePage):
            for position, row in enumerate(self.page.cursor.rows):
                if isinstance(row.record, Job) and row.record.launch_id == self._awaited_launch:
                    self.page.pick(position)
                    self._awaited_launch = None
                    return

    def _reselect(self) -> None:
        """After the user's own move, unlike after a refresh, a row is always selected."""
        if isinstance(self.page, TablePage) and not self.page.cursor.row:
            self.page.cursor.select(0)
