"""A confirmed launch: it runs whether or not its dialog is open."""

from collections.abc import Callable
from typing import Any, ClassVar

from textual.app import App, ComposeResult
from textual.binding import BindingType
from textual.widgets import ProgressBar

from gpufleet.deadline import Deadline
from gpufleet.errors import Cancelled, NoCapacity, Rejected, Uncertain, UsageError, explain
from gpufleet.fleet.actions.launch import Placement, Result
from gpufleet.fleet.fleet import Fleet
from gpufleet.text import plain
from gpufleet.tui.active_operations import Operation, in_background
from gpufleet.tui.dialogs.actions import OUTCOME_SECONDS
from gpufleet.tui.dialogs.dialog import MessageDialog, alert
from gpufleet.tui.widgets import Bullet, bullet_list
from gpufleet.views import glyphs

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
            self._end()
            self._app.notify(result.message, timeout=OUTCOME_SECONDS)

        def failed(error: Exception) -> None:
            on_failure()
            self._report_failure(error)

        self.show()
        in_background(
            self._app, self._work, succeeded, failed, Operation(f"The launch of {self.name}", self.show)
        )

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
            screen.update()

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


class ProgressDialog(MessageDialog):
    BINDINGS: ClassVar[list[BindingType]] = [("c", "cancel", "Cancel the launch")]

    def __init__(self, launch: RunningLaunch) -> None:
        keys = {"esc": "hide; the launch goes on", "c": "cancel it"}
        super().__init__(f"Launching {launch.name}", [(glyphs.HALF, "Preparing", "strong")], keys=keys)
        self._launch, self._bar = launch, ProgressBar(total=1, show_eta=False)
        self._steps: tuple[str, ...] = ()
        self._bar.display = False

    def body(self) -> ComposeResult:
        yield from (self.text, self._bar)

    def on_mount(self) -> None:
        self.call_next(self.update)
        self.set_interval(REDRAW_SECONDS, self.update)

    def action_cancel(self) -> None:
        self._launch.deadline.cancel()

    def update(self) -> None:
        launch = self._launch
        if launch.over and self.is_active:
            self.dismiss()
        if (steps := launch.steps) != self._steps:
            self._steps = steps
            done: list[Bullet] = [(glyphs.DOT, step, "muted") for step in steps[:-1]]
            self.text.update(bullet_list(self, [*done, (glyphs.HALF, steps[-1], "strong")]))
        self._bar.display = launch.fraction is not None
        self._bar.progress = launch.fraction or 0
        if launch.deadline.cancelled:
            self.hints.show({"esc": "hide; it is being cancelled"})
