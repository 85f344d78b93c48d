"""A simulated fleet, for `--demo`. It uses no network, and every name and price in it is made up."""

from collections.abc import Mapping
from typing import Literal, get_args

from gpufleet.sdk import Plugin, Search, Settings

SiteName = Literal["prod", "research", "cirrus", "podbay", "lab"]


class DemoSettings(Settings, frozen=True, kw_only=True):
    site: SiteName


def discover(search: Search[DemoSettings]) -> Mapping[str, DemoSettings]:
    return {site: DemoSettings(site=site) for site in get_args(SiteName)}


plugin = Plugin(
    provider="gpufleet.providers.demo.provider:DemoProvider",
    settings=DemoSettings,
    discover=discover,
    simulated=True,
)
