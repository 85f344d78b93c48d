"""How the dashboard opens: as the command line asks, or as it was left. Losing that is never an error."""

from collections.abc import Mapping
from contextlib import suppress

import msgspec

from gpufleet.storage import Folders, set_aside, write_private_file
from gpufleet.views.table import Sort

FILE_NAME = "dashboard.json"
MAX_BYTES = 64 * 1024


class DisplayOptions(msgspec.Struct, frozen=True, kw_only=True):
    ascii: bool = False
    mouse: bool = True
    show_all: bool = False
    view: str | None = None  # None: the one that was open last
    group_by: str | None = None  # opens the Groups tab
    filter_text: str = ""


class Preferences(msgspec.Struct, frozen=True, kw_only=True):
    version: int = 1
    view: str = "overview"
    group_by: str = "owner"
    sorts: Mapping[str, Sort] = {}  # by view


def load_preferences(folders: Folders) -> Preferences:
    path = folders.state / FILE_NAME
    with suppress(OSError):
        with path.open("rb") as file:
            content = file.read(MAX_BYTES)
        try:
            return msgspec.json.decode(content, type=Preferences)
        except (ValueError, RecursionError, msgspec.MsgspecError):
            set_aside(path)
    return Preferences()


def save_preferences(folders: Folders, preferences: Preferences) -> None:
    with suppress(OSError):
        write_private_file(folders.state / FILE_NAME, msgspec.json.encode(preferences))
