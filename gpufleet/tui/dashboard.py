"""The main screen: it turns keys and clicks into commands, and draws the header, the page and the footer."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from textual import events
from textual.app import ComposeResult
from textual.containers import Container
from textual.reactive import Reactive
from textual.screen import Screen
from textual.widget import Widget

from gpufleet.errors import UsageError
from gpufleet.fleet.actions import Ending
from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Snapshot
from gpufleet.tui.active_operations import active_operations, next_to_show, show_next
from gpufleet.tui.canvas import Canvas, Line
from gpufleet.tui.choices import Choice, footer_line
from gpufleet.tui.forwards import PortForwards
from gpufleet.tui.header import header_lines
from gpufleet.tui.keys import WHEEL_ROWS, Keymap, key_of
from gpufleet.tui.navigation import Navigator
from gpufleet.tui.pages.help import HelpPage
from gpufleet.tui.pages.page import ProvidersPage
from gpufleet.tui.pages.table import TablePage
from gpufleet.tui.refusals import why_not
from gpufleet.tui.row_commands import RowCommands
from gpufleet.tui.theme import PALETTES
from gpufleet.tui.watching import JobWatch, OfferWatch
from gpufleet.units import exact_duration
from gpufleet.views import TABS, glyphs
from gpufleet.views.cells import cell, cut, width_of, wrap

if TYPE_CHECKING:
    from gpufleet.tui.habits import Habit
    from gpufleet.tui.prompt import Prompt

TO_THE_END = 10**9
MOST_ENDINGS = 4
SMALLEST_WIDTH, SMALLEST_PAGE = 24, 4
RETURN_NOTICE_SECONDS = 600  # The user may be away from the screen.


class Dashboard(Screen[None], inherit_bindings=False):
    DEFAULT_CSS = "Dashboard { overflow: hidden hidden; }"
    focused: Reactive[Widget | None] = Reactive(None, repaint=False)  # By default, all is sent again.

    def __init__(self, fleet: Fleet, keymap: Keymap, navigator: Navigator, wake: Callable[[], None]) -> None:
        super().__init__()
        self.navigator = navigator
        self._fleet, self._keymap = fleet, keymap
        self._watch, self._job_watch = OfferWatch(), JobWatch()
        self._forwards = PortForwards(self.app, fleet)
        self._row_commands = RowCommands(
            self.app, fleet, keymap, navigator, self._watch, self._forwards, wake
        )
        self._canvas = Canvas(self.draw)
        self._prompts = Container(id="prompts")  # Mounting on the screen would repaint all of it.
        self._prompt: Prompt | None = None
        self._header: list[Line] = []
        self._header_for: object = None
        self._footer: tuple[object, Line] = None, Line()
        self._refusal = ""  # why the last key did nothing; it stands above the footer until the next

    def compose(self) -> ComposeResult:
        yield from (self._canvas, self._prompts)

    def show(self, snapshot: Snapshot) -> None:
        for sentence in self._watch.news(snapshot.offers):
            self.app.bell()
            self.app.notify(sentence, title="In stock", timeout=RETURN_NOTICE_SECONDS)
        if endings := self._job_watch.news(snapshot):
            self._ring(sorted(endings, key=lambda ending: ending.succeeded))
        self._forwards.close_gone(snapshot)
        self.navigator.show(snapshot, watched=self._watch.ids)
        if self.is_current:
            self.draw()

    def draw(self) -> None:
        navigator, (width, height) = self.navigator, self.app.size
        width, height = max(SMALLEST_WIDTH, width), min(height, self._canvas.size.height or height)
        if self._header_for != (key := (navigator.context, navigator.tab, width)):
            self._header_for = key
            self._header = header_lines(navigator, self._keymap, read_only=self._fleet.read_only, width=width)
        footer = [
            *self._forwards.lines(width),
            *self._active_operations_lines(width),
            *(Line(cell(" ") + line) for line in wrap(self._refusal, width - 2, "warning")),
            self._footer_line(width),
        ]
        room = max(SMALLEST_PAGE, height - len(self._header) - len(footer))
        above = self._header + navigator.page.lines(navigator.trail, width, room)
        self._canvas.show(above[: max(0, height - len(footer))] + footer)
        self._fleet.focus(navigator.page.node_ids)
        self._fleet.look_back(TABS[navigator.tab].past, navigator.group_key, navigator.period)

    def ask_to_quit(self) -> None:
        from gpufleet.tui.dialogs.actions import ask_to_quit  # Dialogs would delay the first frame.

        ask_to_quit(self.app)

    def on_resize(self) -> None:
        self.draw()

    def on_screen_resume(self) -> None:
        self.draw()

    def on_key(self, event: events.Key) -> None:
        event.stop()
        key = key_of(event)
        key = "space" if key == " " else key
        self._run(self._keymap.command_for(key) or self._keymap.unbound.get(key))

    def on_click(self, event: events.Click) -> None:
        page, x, y = self.navigator.page, event.screen_x, event.screen_y
        command = self._canvas.command_under(event)
        if self._prompt:
            self._prompt.close()
        if not command and isinstance(page, TablePage) and page.click(x, y - len(self._header)):
            command = "open" if event.chain == 2 else None
        self._run(command)

    def on_mouse_scroll_down(self) -> None:
        self._wheel(WHEEL_ROWS)

    def on_mouse_scroll_up(self) -> None:
        self._wheel(-WHEEL_ROWS)

    def _ring(self, endings: Sequence[Ending]) -> None:
        """Failures come first."""
        more = [f"And {len(endings) - MOST_ENDINGS} more."] * (len(endings) > MOST_ENDINGS)
        self.app.bell()
        self.app.notify(
            "\n".join([*map(str, endings[:MOST_ENDINGS]), *more]),
            severity="information" if endings[0].succeeded else "error",
            timeout=RETURN_NOTICE_SECONDS,
        )

    def _footer_line(self, width: int) -> Line:
        """It is the same for most rows, so moving the cursor seldom builds another."""
        labelled = [it for it in self._choices(self._particular(), self._general()) if it.label]
        if self._footer[0] != (key := (width, [(it.name, it.label, it.foremost) for it in labelled])):
            self._footer = key, footer_line(labelled, self._keymap, width)
        return self._footer[1]

    def _active_operations_lines(self, width: int) -> list[Line]:
        """A launch that waits for stock would otherwise rent, hours later, with nothing on screen."""
        if not (action := next_to_show(self.app)):
            return []
        more = sum(1 for it in active_operations(self.app) if it.show) - 1
        text = f" {glyphs.HALF} {action.name} is under way{f' (+{more} more)' if more else ''}.  "
        key = self._keymap.hint("show-launch", "show or cancel")
        return [Line(cut(cell(text, "warning"), width - width_of(key))).then(key, command="show-launch")]

    def _wheel(self, rows: int) -> None:
        page = self.navigator.page
        page.scroll(rows) if isinstance(page, TablePage) else page.move(rows)
        self.draw()

    def _run(self, command: str | None) -> None:
        self._refusal = ""
        if command not in TABS:
            self.navigator.await_launch(None)  # The user has moved on, so the selection must stay put.
        if command and (choice := self._choice_for(command)):
            choice.run()
        elif command:
            self._refusal = why_not(command, self.navigator.page, self._fleet, self._keymap)
        self.draw()

    def _follow(self, habit: "Habit") -> None:
        from gpufleet.tui.habits import with_terms

        if habit.command is None:
            self._refusal = f"{habit.help}."
            self.draw()
            return
        self._run(habit.command)
        if habit.terms:
            try:
                self.navigator.set_filter(with_terms(self.navigator.page.filter_text, habit.terms))
            except UsageError as error:
                self._refusal = str(error)
            self.draw()

    def _choices(self, *groups: Iterable[Choice]) -> Iterator[Choice]:
        """Where several could answer to one command, the first does."""
        unanswered = set(self._keymap.allowed)
        for choice in chain(*groups):
            if choice.name in unanswered:
                unanswered.remove(choice.name)
                yield choice

    def _choice_for(self, command: str) -> Choice | None:
        """The most frequent keys are found before anything is asked about the selected row."""
        choices = self._choices(self._moving(), self._tabs(), self._general(), self._particular())
        return next((it for it in choices if it.name == command), None)

    def _particular(self) -> Iterator[Choice]:
        """To this page and row."""
        yield from self._going_back()
        yield from self._row_commands.choices()
        yield from self._finding()

    def _going_back(self) -> Iterator[Choice]:
        navigator, page = self.navigator, self.navigator.page
        if isinstance(page, TablePage) and page.cursor.marks:
            yield Choice("back", navigator.unmark, "unmark", foremost=True)
        if page.filter_text:
            yield Choice("back", partial(navigator.set_filter, ""), "clear filter", foremost=True)
        if navigator.inside:
            yield Choice("back", navigator.leave, "back", foremost=True)
        yield Choice("back", self.app.clear_notifications)

    def _finding(self) -> Iterator[Choice]:
        navigator, page = self.navigator, self.navigator.page
        grouped = TABS[navigator.tab].grouped and not navigator.inside
        yield Choice("group-by", navigator.group_by_next, "group by" if grouped else None)
        if navigator.period and not navigator.inside:
            yield Choice(
                "period", navigator.next_period, f"period: {exact_duration(navigator.period.total_seconds())}"
            )
        if isinstance(page, TablePage):
            yield Choice("filter", self._open_filter, "filter")
            yield Choice("sort-next", partial(page.step_sort, 1), "sort")
            yield Choice("sort-previous", partial(page.step_sort, -1))
            yield Choice("sort-reverse", page.reverse_sort)
            yield Choice("all", self._toggle_all)

    def _tabs(self) -> Iterator[Choice]:
        return (Choice(tab, partial(self.navigator.open_tab, tab)) for tab in TABS)

    def _moving(self) -> Iterator[Choice]:
        navigator, page = self.navigator, self.navigator.page
        for name, rows in (("down", 1), ("page-down", page.page_rows), ("bottom", TO_THE_END)):
            yield Choice(name, partial(page.move, rows))
        for name, rows in (("up", 1), ("page-up", page.page_rows), ("top", TO_THE_END)):
            yield Choice(name, partial(page.move, -rows))
        yield Choice("next-view", partial(navigator.step_tab, 1))
        yield Choice("previous-view", partial(navigator.step_tab, -1))

    def _general(self) -> Iterator[Choice]:
        navigator = self.navigator
        yield Choice("providers", lambda: self._toggle(ProvidersPage(navigator.context)))
        if next_to_show(self.app):
            yield Choice("show-launch", partial(show_next, self.app))
        yield Choice("refresh", self._refresh_fleet)
        yield Choice("theme", self._next_theme)
        yield Choice("palette", self._open_palette, "commands")
        yield Choice("help", lambda: self._toggle(HelpPage(navigator.context, self._keymap)), "help")
        yield Choice("quit", self.ask_to_quit, "quit")

    def _open_filter(self) -> None:
        from gpufleet.tui.prompt import FilterPrompt

        self._prompt = FilterPrompt(self.navigator, self.draw)
        self._prompts.mount(self._prompt)

    def _open_palette(self) -> None:
        from gpufleet.tui.prompt import PalettePrompt

        found = self._choices(self._particular(), self._tabs(), self._general())
        choices = [it for it in found if it.name not in ("palette", "open", "back")]
        self._prompt = PalettePrompt(choices, self._keymap, self._run, self._follow)
        self._prompts.mount(self._prompt)

    def _toggle(self, page: HelpPage | ProvidersPage) -> None:
        self.navigator.leave() if type(self.navigator.page) is type(page) else self.navigator.enter(page)

    def _toggle_all(self) -> None:
        context = self.navigator.context
        self._fleet.list_hidden_jobs()
        self.navigator.show(context.snapshot, show_all=not context.show_all, watched=context.watched)

    def _refresh_fleet(self) -> None:
        self._fleet.refresh()
        self.app.notify("Asking every provider again.", timeout=2)

    def _next_theme(self) -> None:
        names = list(PALETTES)
        if not self.app.no_color:
            self.app.theme = names[(names.index(self.app.theme) + 1) % len(names)]
