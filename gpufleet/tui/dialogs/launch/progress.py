"""A confirmed launch: it runs whether or not its dialog is open."""

from collections.abc import Callable
from typing import Any

from textual.app import App

from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled, NoCapacity, Rejected, Uncertain, UsageError, explain
from gpufleet.fleet.actions.launch import Placement, Result
from gpufleet.fleet.fleet import Fleet
from gpufleet.text import plain
from gpufleet.tui.active_operations import Operation
from gpufleet.tui.dialogs.actions import OUTCOME_SECONDS
from gpufleet.tui.dialogs.asking import alert
from gpufleet.tui.dialogs.background import in_background
from gpufleet.tui.dialogs.dialog import Dialog, bulleted, paragraphs
from gpufleet.views import glyphs
from gpufleet.views.cells import Cell, cell

KEPT_STEPS = 6
REDRAW_SECONDS = 0.2


class RunningLaunch:
    def __init__(self, app: App[Any], fleet: Fleet, placement: Placement) -> None:
        self.name = placement.request.tasks[0].name
        self.steps: tuple[str, ...] = ()
        self.fraction: float | None = None
        self.over = False
        self.deadline = Deadline()
        self._app, self._fleet, self._placement = app, fleet, placement

    def start(self, on_launched: Callable[[str], object], on_failure: Callable[[], object]) -> None:
        """`on_launched` gets the launch id, unless the user has hidden the dialog and gone on."""

        def succeeded(result: Result) -> None:
            if isinstance(self._app.screen, ProgressDialog):
                on_launched(result.launch_id)
            self._report_success(result)

        def failed(error: Exception) -> None:
            on_failure()
            self._report_failure(error)

        action = Operation(f"The launch of {self.name}", self.show)
        in_background(self._app, self._work, succeeded, failed, action=action)

    def show(self) -> None:
        self._app.push_screen(ProgressDialog(self))

    def _work(self) -> Result:
        with self._fleet.running.on_cancel(self.deadline.cancel):
            return self._fleet.launcher.launch(self._placement, self._advance, self.deadline)

    def _advance(self, step: str, fraction: float | None = None) -> None:
        if self.steps[-1:] != (step := plain(step),):
            self.steps = (*self.steps, step)[-KEPT_STEPS:]
        self.fraction = fraction

    def _end(self) -> None:
        self.over = True
        if isinstance(screen := self._app.screen, ProgressDialog):
            screen.keep_up()

    def _report_success(self, result: Result) -> None:
        self._end()
        self._app.notify(result.message, timeout=OUTCOME_SECONDS)

    def _report_failure(self, error: Exception) -> None:
        self._end()
        message = str(error) if isinstance(error, NoCapacity) else explain(error)
        if isinstance(error, Cancelled):
            self._app.notify(f"The launch of {self.name} was cancelled.", severity="warning")
        elif isinstance(error, NoCapacity | Rejected | UsageError):
            alert(
                self._app, f"{self.name} was not launched", message, "The launch form keeps what you typed."
            )
        else:
            outcome = "has an unknown outcome" if isinstance(error, Uncertain) else "did not finish"
            alert(self._app, f"The launch of {self.name} {outcome}", message)


class ProgressDialog(Dialog):
    def __init__(self, running: RunningLaunch) -> None:
        super().__init__(f"Launching {running.name}")
        self._running_launch = running

    def on_mount(self) -> None:
        self.set_interval(REDRAW_SECONDS, self.keep_up)

    def keep_up(self) -> None:
        if self._running_launch.over and self.is_active:
            self.dismiss()
        else:
            self.draw()

    def body(self, width: int) -> list[Cell]:
        *done, current = self._running_launch.steps or ("Preparing",)
        lines: list[Cell] = [()]
        for step in done:
            lines += bulleted(cell(glyphs.DOT, "muted"), paragraphs(step, width - 2, "muted"))
        lines += bulleted(cell(glyphs.HALF, "accent"), paragraphs(current, width - 2, "strong"))
        if (fraction := self._running_launch.fraction) is not None:
            lines.append(_bar(max(0, min(1, fraction)), width))
        return lines

    def keys(self) -> dict[str, str]:
        if self._running_launch.deadline.cancelled:
            return {"esc": "hide; it is being cancelled"}
        return {"esc": "hide; the launch goes on", "c": "cancel it"}

    def press(self, key: str) -> None:
        if key == "c":
            self._running_launch.deadline.cancel()
        super().press(key)


def _bar(fraction: float, width: int) -> Cell:
    length = width - 7
    done = round(fraction * length)
    track = cell(glyphs.TRACK * (length - done), "faint")
    return cell(f"  {glyphs.BAR * done}", "accent") + track + cell(f" {fraction:4.0%}")
