"""Run the dashboard on the user's terminal."""

import gc

from gpufleet.fleet.fleet import Fleet
from gpufleet.tui.app import FleetApp
from gpufleet.tui.options import DisplayOptions
from gpufleet.tui.terminal import guard_terminal
from gpufleet.tui.welcome import WelcomeApp

__all__ = ["WANTS_DEMO", "DisplayOptions", "run_dashboard"]

WANTS_DEMO = -1  # No exit code: the user has no provider and chose the demo, which the caller opens.
# With Python's 700, building a table of 10,000 rows soon sets off a full collection, which stalls a key.
ALLOCATIONS_PER_COLLECTION = 30_000


def run_dashboard(fleet: Fleet, options: DisplayOptions) -> int:
    """The exit code, or WANTS_DEMO."""
    if not fleet.sources:
        welcome = WelcomeApp(fleet, ascii=options.ascii)
        with guard_terminal(welcome, fleet.close):
            wants_demo = welcome.run(mouse=options.mouse)
        return WANTS_DEMO if wants_demo else welcome.return_code or 0
    app = FleetApp(fleet, options)
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    with guard_terminal(app, fleet.close):
        app.run(mouse=options.mouse)
    return app.return_code or 0
