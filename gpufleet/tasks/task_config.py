"""A task file's `config`: a section for each type of provider, and one for gpufleet itself."""

from importlib.metadata import entry_points
from typing import Annotated, Any

import msgspec

from gpufleet.documents import Located, nearest
from gpufleet.plugins import ENTRY_POINT_GROUP
from gpufleet.tasks.findings import Findings
from gpufleet.tasks.resources import Price
from gpufleet.units import parse_lease

OWN_SECTION = "gpufleet"


Lease = Annotated[int | None, parse_lease]


class OwnSettings(msgspec.Struct, frozen=True, kw_only=True):
    """What SkyPilot's format has no key for."""

    command: tuple[str, ...] = ()
    lease: Lease = None
    down: bool = False
    max_price: Price | None = None  # for the whole launch
    tier: str | None = None


def read_provider_sections(config: Located, findings: Findings) -> dict[str, Any]:
    """The sections that an installed type of provider will read, and answer for."""
    types = entry_points(group=ENTRY_POINT_GROUP).names
    sections = {}
    for key, section in config.given().items():
        if key in types:
            if findings.read(section, Located.entries):
                sections[key] = section.data()
        elif key != OWN_SECTION:
            meant = nearest(key, [*types, OWN_SECTION])
            findings.ignore(section, "no provider reads it" + (f". Did you mean `{meant}`?" if meant else ""))
    return sections
