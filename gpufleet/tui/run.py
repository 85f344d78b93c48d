"""Run the dashboard on the user's terminal."""

import sys

from gpufleet.fleet.fleet import Fleet
from gpufleet.text import plain
from gpufleet.tui.app import FleetApp
from gpufleet.tui.options import DisplayOptions
from gpufleet.tui.terminal import guard_terminal

__all__ = ["WANTS_DEMO", "DisplayOptions", "run_dashboard"]

WANTS_DEMO = -1  # No exit code: the user has no provider and chose the demo, which the caller opens.


def run_dashboard(fleet: Fleet, options: DisplayOptions) -> int:
    """The exit code, or WANTS_DEMO."""
    if not fleet.provider_names:
        from gpufleet.tui.welcome import WelcomeApp

        welcome = WelcomeApp(fleet, ascii=options.ascii)
        with guard_terminal(welcome, fleet.close):
            wants_demo = welcome.run(mouse=options.mouse)
        return WANTS_DEMO if wants_demo else welcome.return_code or 0
    app = FleetApp(fleet, options)

    def on_hangup() -> None:
        app.remember()
        fleet.close()

    with guard_terminal(app, on_hangup):
        app.run(mouse=options.mouse)
    fleet.close()  # It stops enforcing leases.
    if warning := _unenforced_leases(fleet):
        print(warning, file=sys.stderr)
    return app.return_code or 0


def _unenforced_leases(fleet: Fleet) -> str | None:
    names = [lease.name for lease in fleet.store.unenforced_leases() if not lease.missing_since]
    if not names or fleet.simulated:
        return None
    return plain(
        f"Nothing is now enforcing the lease of {', '.join(sorted(names))}. "
        "Open the dashboard again, or run `gpufleet reap` from cron."
    )
