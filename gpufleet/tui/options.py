"""How the command line asks the dashboard to look."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DisplayOptions:
    ascii: bool = False
    mouse: bool = True
    show_all: bool = False
    view: str | None = None  # None: the one that was open last
    group_by: str | None = None  # opens the Groups tab
    filter_text: str = ""
