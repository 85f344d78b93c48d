"""The dashboard as a Textual app: it joins the fleet to the main screen."""

import msgspec
from textual.message import Message

from gpufleet.fleet.fleet import Fleet
from gpufleet.fleet.notices import Notice
from gpufleet.model import Snapshot
from gpufleet.tui.dashboard import Dashboard
from gpufleet.tui.feed import Feed
from gpufleet.tui.keys import Keymap
from gpufleet.tui.navigation import Navigator
from gpufleet.tui.options import DisplayOptions
from gpufleet.tui.preferences import Preferences, load_preferences, save_preferences
from gpufleet.tui.themed_app import ThemedApp
from gpufleet.views import grouped_tab

NOTICE_SECONDS = 20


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
        self.fleet.on_notice = self._announce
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

    def _announce(self, notice: Notice) -> None:
        self.notify(notice.message, severity=notice.severity, timeout=NOTICE_SECONDS)

    def _fail(self, error: Exception) -> None:
        def crash() -> None:
            raise error

        self.call_later(crash)


def _starting_point(remembered: Preferences, options: DisplayOptions) -> Preferences:
    view = grouped_tab(options.view) if options.group_by else options.view or remembered.view
    return msgspec.structs.replace(remembered, view=view, group_by=options.group_by or remembered.group_by)
