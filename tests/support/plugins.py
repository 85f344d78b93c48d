"""Providers that a test makes up, installed through real entry points."""

import os
import sys
import textwrap

from gpufleet.model import Inventory
from gpufleet.sdk.plugin import Plugin, Settings
from gpufleet.sdk.protocols import Provider

# By provider name: its Inventory and its offers, or the exception that asking for them raises.
INVENTORIES = {}
OFFERS = {}


class Canned(Provider):
    def inventory(self, deadline):
        return _answer(INVENTORIES[self.name], deadline)

    def offers(self, deadline, gpus=None):
        return _answer(OFFERS.get(self.name, []), deadline)


def _answer(canned, deadline):
    if isinstance(canned, BaseException):
        raise canned
    return canned(deadline) if callable(canned) else canned


plugin = Plugin(
    provider=f"{__name__}:Canned",
    settings=Settings,
    discover=lambda search: dict.fromkeys(INVENTORIES, Settings()),
)


def inventory(*nodes, **more):
    return Inventory(nodes=nodes, **more)


class Site:
    """A folder of packages that this process and its children see."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.modules = []
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)

    def register(self, name, target):
        info = self.folder / f"gpufleet_{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: gpufleet-{name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[gpufleet.providers]\n{name} = {target}\n")

    def install(self, name, source):
        """`source` defines `plugin`, and has all of the plugin API."""
        module = f"gpufleet_{name}"
        text = f"from gpufleet.providers.api import *\n{textwrap.dedent(source)}"
        (self.folder / f"{module}.py").write_text(text)
        self.modules.append(module)
        self.register(name, f"{module}:plugin")

    def forget(self):
        for module in self.modules:
            sys.modules.pop(module, None)
