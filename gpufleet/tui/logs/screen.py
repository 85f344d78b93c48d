"""The log viewer's screen: its keys, and the lines above and below the log."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from textual import events
from textual.app import ComposeResult
from textual.screen import Screen

from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Job, Replica, Target
from gpufleet.text import counted, plain, plain_lines, plain_name
from gpufleet.tui import frames
from gpufleet.tui.canvas import Canvas, Line
from gpufleet.tui.keys import WHEEL_ROWS, hint, hinted_key, key_of
from gpufleet.tui.logs.pane import LogPane
from gpufleet.tui.logs.reader import LogReader, LogScope
from gpufleet.views import glyphs
from gpufleet.views.cells import Cell, cell, joined, width_of, wrap

T = TypeVar("T")

REDRAW_SECONDS = 0.1
FLOOD_REDRAW_SECONDS = 0.35  # where each redraw is a whole new screen, which nobody can read
KEY_SECONDS = 0.03  # for a key's answer to reach the terminal
SIDEWAYS_COLUMNS = 20
ERROR_ROWS = 4


class LogScreen(Screen[None], inherit_bindings=False):
    DEFAULT_CSS = "LogScreen { overflow: hidden hidden; } LogScreen > Canvas { height: 1; }"

    def __init__(self, fleet: Fleet, target: Target, replica: Replica | None = None) -> None:
        super().__init__()
        self._fleet, self._target = fleet, target
        self._first_scope = LogScope(rank=replica.rank if replica else None)
        self._above, self.pane, self._below = Canvas(), LogPane(), Canvas()
        self._searching = False
        self._found = (0, 0)
        self._drawn: object = None
        self._drawn_at, self._drawn_end, self._gave_way_at = 0.0, 0, 0.0

    def compose(self) -> ComposeResult:
        self._read(self._first_scope, self._target if isinstance(self._target, Job) else None)
        yield from (self._above, self.pane, self._below)

    def on_mount(self) -> None:
        self.set_interval(REDRAW_SECONDS, self._keep_up)

    def on_unmount(self) -> None:
        self._reader.stop()

    def on_resize(self) -> None:
        self._draw()

    def on_key(self, event: events.Key) -> None:
        event.stop()
        self._give_way()
        if command := self._commands().get(key_of(event)):
            command()
        self._draw()

    def on_click(self, event: events.Click) -> None:
        if self.is_active and (command := self._commands().get(self._below.command_under(event) or "")):
            command()
            self._draw()

    def on_mouse_scroll_down(self) -> None:
        self.pane.move(WHEEL_ROWS)
        self._draw()

    def on_mouse_scroll_up(self) -> None:
        self.pane.move(-WHEEL_ROWS)
        self._draw()

    def _commands(self) -> dict[str, Callable[[], object]]:
        pane, scope, page = self.pane, self._reader.scope, max(1, self.pane.size.height - 1)
        commands: dict[str, Callable[[], object]] = {
            "escape": partial(self._search, "") if pane.needle else self.dismiss,
            "q": self.dismiss,
            "j down": partial(pane.move, 1),
            "k up": partial(pane.move, -1),
            "pagedown ctrl+f": partial(pane.move, page),
            "pageup ctrl+b": partial(pane.move, -page),
            "g home": pane.to_start,
            "G end": pane.follow,
            "h left": partial(self._shift, -SIDEWAYS_COLUMNS),
            "l right": partial(self._shift, SIDEWAYS_COLUMNS),
            "f": partial(pane.follow, not pane.following),
            "w": self._toggle_wrap,
            "/": self._begin_search,
            "n": partial(self._find, 1),
            "N": partial(self._find, -1),
            "s ctrl+s": self._save,
            "r tab": partial(self._select, rank=_after(scope.rank, self._ranks(), 1)),
            "R shift+tab": partial(self._select, rank=_after(scope.rank, self._ranks(), -1)),
            "c": partial(self._select, container=_after(scope.container, self._containers(), 1)),
            "p": partial(self._select, previous=not scope.previous),
            "a": partial(self._select, from_start=not scope.from_start),
        }
        return {key: command for keys, command in commands.items() for key in keys.split()}

    def _replicas(self) -> Sequence[Replica]:
        return self._reader.job.replicas if self._reader.job else ()

    def _ranks(self) -> list[int | None]:
        ranks = sorted({replica.rank for replica in self._replicas()})
        return [None, *ranks] if len(ranks) > 1 else []

    def _containers(self) -> list[str | None]:
        """None stands for the default, which comes first."""
        rank = self._reader.scope.rank
        replica = next((one for one in self._replicas() if rank in (None, one.rank)), None)
        return [None, *replica.containers[1:]] if replica and len(replica.containers) > 1 else []

    def _read(self, scope: LogScope, job: Job | None) -> None:
        self._reader = LogReader(self._fleet, self._target, scope, job)
        self.pane.read_from(self._reader.buffer)
        self._found = (0, 0)

    def _select(self, **changes: Any) -> None:
        if (scope := replace(self._reader.scope, **changes)) != self._reader.scope:
            self._reader.stop()
            self._read(scope, self._reader.job)

    def _shift(self, columns: int) -> None:
        self.pane.left = max(0, self.pane.left + columns)

    def _toggle_wrap(self) -> None:
        self.pane.wrap = not self.pane.wrap

    def _begin_search(self) -> None:
        from gpufleet.tui.prompt import Prompt

        def changed(text: str) -> None:
            self.pane.needle = text
            self._draw()

        def closed(text: str) -> None:
            self._searching = False
            self._search(text)
            self._draw()

        if not self._searching:
            self._searching = True
            self.mount(Prompt("/", changed, closed))

    def _search(self, text: str) -> None:
        """While following, the newest match is the one that is wanted."""
        self.pane.needle = text
        self.pane.follow(self.pane.following)
        self._find(-1 if self.pane.following else 1)

    def _find(self, step: int) -> None:
        self._found = self.pane.find(step) if self.pane.needle else (0, 0)

    def _save(self) -> None:
        from gpufleet.tui.dialogs.saving import save_as

        buffer, prefixed = self._reader.buffer, self.pane.rank_digits > 0

        def content() -> str:
            return "".join(f"{f'[{rank}] ' * prefixed}{line.text}\n" for rank, line in buffer.rows()[1])

        save_as(self.app, "the lines held", f"{plain_name(self._target.name)}.log", content)

    def _keep_up(self) -> None:
        reader, end = self._reader, self._reader.buffer.numbers().stop
        if self._drawn == (state := (reader, reader.buffer.version, reader.ended)):
            return
        is_flood = end - self._drawn_end > self.pane.size.height and not reader.ended
        if not (is_flood and time.monotonic() - self._drawn_at < FLOOD_REDRAW_SECONDS):
            self._drawn = state
            self._draw()

    def _give_way(self) -> None:
        """At most half of the time, so that a key that is held down does not stop the log."""
        if (now := time.monotonic()) - self._gave_way_at > 2 * KEY_SECONDS:
            self._gave_way_at = now
            self._fleet.logs.pause_reading(KEY_SECONDS)

    def _draw(self) -> None:
        width, ranks = self.app.size.width, self._ranks()
        self._drawn_at, self._drawn_end = time.monotonic(), self._reader.buffer.numbers().stop
        self.pane.rank_digits = len(str(ranks[-1])) if ranks and self._reader.scope.rank is None else 0
        self.pane.draw()
        self._above.show([frames.top(self._title(), self._status(), width)])
        paragraphs = plain_lines(self._reader.error).splitlines()
        error = [line for text in paragraphs for line in wrap(text, width - 2, "bad")][:ERROR_ROWS]
        below = [
            *(Line(cell(" ") + line) for line in error),
            frames.bottom(self._search_result(), self._extent(), width),
            self._hints(width),
        ]
        self._below.styles.height = len(below)
        self._below.show(below)

    def _title(self) -> Cell:
        scope = self._reader.scope
        ranks = f"all {len(self._ranks()) - 1} ranks" if scope.rank is None else f"rank {scope.rank}"
        parts = (
            cell("Log ", "accent") + cell(self._target.name, "strong"),
            cell(self._target.provider, "muted"),
            cell(ranks if self._ranks() else ""),
            cell(plain(scope.container or "")),
            cell("previous run" if scope.previous else "", "warning"),
            cell("simulated" if self._fleet.simulated else "", "muted"),
        )
        return joined(parts, f" {glyphs.DOT} ")

    def _status(self) -> Cell:
        reader = self._reader
        if reader.ended:
            return cell(f"{glyphs.FAILED} failed", "bad") if reader.error else cell(f"{glyphs.USED} ended")
        if not reader.buffer.numbers():
            return cell(f"{glyphs.HOLLOW} waiting for output", "muted")
        if self.pane.following:
            return cell(f"{glyphs.FULL} following", "good")
        return cell(f"{glyphs.HALF} paused", "warning")

    def _search_result(self) -> Cell:
        if not self.pane.needle or self._searching:
            return ()
        which, of = self._found
        result = cell(f" {which} of {of}") if of else cell(" no match", "bad")
        return cell(f"/{self.pane.needle}", "warning") + result

    def _extent(self) -> Cell:
        numbers = self._reader.buffer.numbers()
        place = "" if self.pane.following else f"at {self.pane.top().number - numbers.start + 1} of "
        dropped = f", {numbers.start} older dropped" if numbers.start else ""
        return cell(f"{place}{counted(len(numbers), 'line')}{dropped}", "muted")

    def _hints(self, width: int) -> Line:
        scope, restarted = self._reader.scope, any(replica.restarts for replica in self._replicas())
        keys = {
            "esc": "clear" if self.pane.needle else "back",
            "/": "search",
            "n N": "match" * bool(self.pane.needle),
            "f": "pause" if self.pane.following else "follow",
            "w": "unwrap" if self.pane.wrap else "wrap",
            "r": "rank" * bool(self._ranks()),
            "c": "container" * bool(self._containers()),
            "p": "this run" if scope.previous else "previous run" * restarted,
            "s": "save",
            "a": "newest only" if scope.from_start else "from start",
        }
        line = Line(cell(" "))
        for key, label in keys.items():
            if label and width_of(line.spans + hint(key, label)) <= width:
                line = line.then(hint(key, label), command=hinted_key(key)).then(cell("  "))
        return line


def _after(current: T, choices: Sequence[T], step: int) -> T:
    return choices[(choices.index(current) + step) % len(choices)] if current in choices else current
