"""The last view and sort, remembered between runs. Losing them is never worth an error."""

from collections.abc import Mapping
from contextlib import suppress

import msgspec

from gpufleet.storage import Folders, set_aside, write_private_file
from gpufleet.views.table import Sort

FILE_NAME = "dashboard.json"
MAX_BYTES = 64 * 1024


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
