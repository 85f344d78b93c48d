"""Every command and its keys. `keys` in the config file changes them by command name."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gpufleet.documents import suggest
from gpufleet.errors import UsageError
from gpufleet.tui.hints import hint
from gpufleet.views.cells import Cell

WHEEL_ROWS = 3


class Command(NamedTuple):
    name: str
    keys: str  # separated by spaces; the first is the one that is shown
    help: str
    dangerous: bool = False  # never bound under --read-only


SECTIONS: Mapping[str, tuple[Command, ...]] = {
    "Act": (
        Command("launch", "n", "Launch a job", dangerous=True),
        Command("launch-like", "N", "Launch a job like this one", dangerous=True),
        Command("show-launch", "ctrl+t", "Show a launch under way", dangerous=True),
        Command("logs", "l", "Follow the log"),
        Command("shell", "s", "Open a shell", dangerous=True),
        Command("describe", "d", "Details, charts and events"),
        Command("teardown", "x ctrl+d", "Tear down; asks first", dangerous=True),
        Command("lease", "e", "Set or extend a lease", dangerous=True),
        Command("stop-start", "S", "Stop or start a machine", dangerous=True),
        Command("snooze", "z", "Snooze or wake a problem"),
        Command("watch", "w", "Ring when an offer returns"),
        Command("copy", "c", "Copy the name"),
        Command("copy-address", "C", "Copy the address"),
        Command("mark", "space", "Mark the row for teardown", dangerous=True),
    ),
    "Views": (
        Command("overview", "1", "Overview"),
        Command("nodes", "2", "Nodes"),
        Command("gpus", "3", "GPUs"),
        Command("jobs", "4", "Jobs"),
        Command("prices", "5", "Prices"),
        Command("problems", "6", "Problems"),
        Command("groups", "7", "Who holds what"),
        Command("group-by", "b", "Group by the next key"),
        Command("providers", "p", "Providers and quotas"),
        Command("next-view", "tab right", "Next view"),
        Command("previous-view", "shift+tab left", "Previous view"),
    ),
    "Move": (
        Command("open", "enter", "Go into the row"),
        Command("back", "escape", "Unmark, unfilter, go back"),
        Command("down", "j down", "Down"),
        Command("up", "k up", "Up"),
        Command("page-down", "pagedown ctrl+f", "A page down"),
        Command("page-up", "pageup ctrl+b", "A page up"),
        Command("top", "g home", "To the top"),
        Command("bottom", "G end", "To the bottom"),
    ),
    "Find": (
        Command("filter", "/", "Filter"),
        Command("sort-next", ">", "Sort by the next column"),
        Command("sort-previous", "<", "Sort by the one before"),
        Command("sort-reverse", "I", "Invert the order"),
        Command("all", "a", "Show rows without GPUs too"),
    ),
    "Other": (
        Command("palette", ": ctrl+p", "Find a command by name"),
        Command("refresh", "r ctrl+r", "Ask every provider now"),
        Command("theme", "T", "Next theme"),
        Command("help", "?", "Help"),
        Command("quit", "q", "Quit"),
    ),
}
COMMANDS: Mapping[str, Command] = {it.name: it for section in SECTIONS.values() for it in section}

_NAMED_KEY = re.compile(
    r"(?:(?:ctrl|alt|shift)\+)*"
    r"(?:[a-z]|f\d\d?|space|enter|escape|tab|backspace|delete|insert|home|end|pageup|pagedown|up|down|left|right)"
)
_RESERVED = ("ctrl+c", "ctrl+q", "ctrl+z")
_SHORT_NAMES = {"escape": "esc", "pageup": "pgup", "pagedown": "pgdn"}


def _checked(key: str, command: str) -> str:
    if len(key) == 1 and key.isprintable():
        return key
    name = key.lower().replace("-", "+")
    name = next((full for full, short in _SHORT_NAMES.items() if short == name), name)
    if name in _RESERVED:
        raise UsageError(f"keys.{command} in the config: {key} cannot be changed", "Choose another key.")
    if not _NAMED_KEY.fullmatch(name):
        fix = "Write a character or a name such as ctrl+x, f5 or delete, with spaces between several."
        raise UsageError(f"keys.{command} in the config: {key!r} is not a key", fix)
    return name


def _chosen_keys(configured: Mapping[str, str]) -> dict[str, str]:
    """Command names by key."""
    chosen: dict[str, str] = {}
    for name, keys in configured.items():
        if name not in COMMANDS:
            raise UsageError(f"keys in the config: there is no command {name!r}", suggest(name, COMMANDS))
        for key in (_checked(key, name) for key in re.sub(r"(?<=\S),", " ", keys).split()):
            if chosen.setdefault(key, name) != name:
                raise UsageError(f"keys in the config: {key} is given to both {chosen[key]} and {name}")
    return chosen


class Keymap:
    """A configured key replaces its command's own keys, and is taken from any command that had it."""

    def __init__(self, configured: Mapping[str, str], *, read_only: bool) -> None:
        untouched = (it for it in COMMANDS.values() if it.name not in configured)
        bound = {key: it.name for it in untouched for key in it.keys.split()} | _chosen_keys(configured)
        self.allowed = frozenset(it.name for it in COMMANDS.values() if not (read_only and it.dangerous))
        self._commands = {key: name for key, name in bound.items() if name in self.allowed}
        self._keys: dict[str, list[str]] = {}
        for key, name in self._commands.items():
            self._keys.setdefault(name, []).append(_SHORT_NAMES.get(key, key))

    def command_for(self, key: str) -> str | None:
        return self._commands.get(key)

    def keys_of(self, command: str) -> list[str]:
        return self._keys.get(command, [])

    def hint(self, command: str, label: str) -> Cell:
        """`x tear down`, or nothing for a command that has no key."""
        keys = self.keys_of(command)
        return hint(keys[0], label) if keys else ()
