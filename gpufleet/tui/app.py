"""The dashboard as a Textual app, and running it on the user's terminal."""

import sys

import msgspec
from textual.message import Message

from gpufleet.fleet.fleet import Fleet
from gpufleet.model import Snapshot
from gpufleet.text import plain
from gpufleet.tui.dashboard import Dashboard
from gpufleet.tui.feed import Feed
from gpufleet.tui.keys import Keymap
from gpufleet.tui.navigation import Navigator
from gpufleet.tui.preferences import DisplayOptions, Preferences, load_preferences, save_preferences
from gpufleet.tui.terminal import guard_terminal
from gpufleet.tui.themed_app import ThemedApp
from gpufleet.views import grouped_tab

NOTICE_SECONDS = 20
# A key passes three threads, and each would wait 5 ms for one that lists or reads a log.
SWITCH_SECONDS = 0.001


class Fresh(Message):
    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self.snapshot = snapshot


class FleetApp(ThemedApp[None]):
    """Building one raises UsageError for a bad theme, key or filter, before the terminal is touched."""

    def __init__(self, fleet: Fleet, options: DisplayOptions) -> None:
        super().__init__(theme=fleet.config.theme, ascii=options.ascii)
        self.fleet = fleet
        self._keys = Keymap.of(fleet)
        self._feed = Feed(fleet, lambda snapshot: self.post_message(Fresh(snapshot)), self._fail)
        self.navigator = Navigator(
            Snapshot(taken_at=fleet.clock(), providers=fleet.provider_states()),
            self._keys,
            _starting_point(load_preferences(fleet.folders), options),
            filter_text=options.filter_text,
            show_all=options.show_all,
        )

    def get_default_screen(self) -> Dashboard:
        self._dashboard = Dashboard(self.fleet, self._keys, self.navigator, self._feed.wake)
        return self._dashboard

    def on_ready(self) -> None:
        self.fleet.on_notice = lambda it: self.notify(
            it.message, severity=it.severity, timeout=NOTICE_SECONDS
        )
        self._feed.start()

    def on_fresh(self, message: Fresh) -> None:
        self._dashboard.show(message.snapshot)
        self._feed.shown()

    def on_operations_changed(self) -> None:
        self._feed.wake()

    def on_unmount(self) -> None:
        self._feed.stop()
        self.remember()

    async def action_quit(self) -> None:
        self._dashboard.ask_to_quit()

    def remember(self) -> None:
        save_preferences(self.fleet.folders, self.navigator.preferences)

    def _fail(self, error: Exception) -> None:
        def crash() -> None:
            raise error

        self.call_later(crash)


def _starting_point(remembered: Preferences, options: DisplayOptions) -> Preferences:
    view = grouped_tab(options.view) if options.group_by else options.view or remembered.view
    return msgspec.structs.replace(remembered, view=view, group_by=options.group_by or remembered.group_by)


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
    sys.setswitchinterval(SWITCH_SECONDS)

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
    leases = [lease for lease in fleet.store.unenforced_leases() if not lease.missing_since]
    timed = {node.id for node in fleet.snapshot().nodes if node.lease_timer} if leases else ()
    names = [lease.name for lease in leases if lease.down or lease.id not in timed]
    if not names or fleet.simulated:
        return None
    return plain(
        f"Nothing is now enforcing the lease of {', '.join(sorted(names))}. "
        "Open the dashboard again, or run `gpufleet watch`, or `gpufleet reap` from cron."
    )
