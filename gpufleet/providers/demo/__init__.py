"""A simulated fleet, for `--demo`. It uses no network, and every name and price in it is made up."""

from collections.abc import Mapping
from typing import Literal, get_args

from gpufleet.sdk import ActionSpec, Plugin, Search, Settings

SiteName = Literal["prod", "research", "hpc", "cirrus", "podbay", "lab"]

ACTIONS = (
    ActionSpec(
        "cordon",
        "keep new pods off nodes",
        lambda site, call: site.cordon(call),
        rows="node",
        key="o",
        notes=lambda site, node: ["No new job is scheduled there. What runs on it stays."],
        takes_reason="asked",
    ),
    ActionSpec(
        "uncordon",
        "let nodes take pods again",
        lambda site, call: site.uncordon(call),
        rows="node",
        key="u",
        needless=lambda node: f"{node.name} is not cordoned.",
    ),
    ActionSpec(
        "drain",
        "cordon nodes, and evict their pods",
        lambda site, call: site.drain(call),
        rows="node",
        key="D",
        destroys=True,
        notes=lambda site, node: ["Deployments start again where there is room. Other jobs do not."],
        takes_reason="asked",
        waits=True,
    ),
    ActionSpec(
        "hold",
        "keep a waiting Slurm job from starting",
        lambda site, call: site.hold(call, "its owner holds it"),
        rows="job",
        key="H",
        binding="hold-release",
    ),
    ActionSpec(
        "release",
        "let a held Slurm job start",
        lambda site, call: site.hold(call, None),
        rows="job",
        key="H",
        binding="hold-release",
    ),
)


class DemoSettings(Settings, frozen=True, kw_only=True):
    site: SiteName


def discover(search: Search[DemoSettings]) -> Mapping[str, DemoSettings]:
    return {site: DemoSettings(site=site) for site in get_args(SiteName)}


plugin = Plugin(
    provider="gpufleet.providers.demo.provider:DemoProvider",
    settings=DemoSettings,
    discover=discover,
    actions=ACTIONS,
    simulated=True,
)
