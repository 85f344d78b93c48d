"""From the command line's global options to a Fleet."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from gpufleet.config import Config, load_config
from gpufleet.errors import UsageError
from gpufleet.fleet.clock import Clock, system_clock
from gpufleet.fleet.fleet import Fleet
from gpufleet.plugins import Plugins, Selection, choose_providers
from gpufleet.storage import Folders


class Options(msgspec.Struct, frozen=True, kw_only=True):
    demo: bool = False
    config: Path | None = None
    contexts: Sequence[str] = ()
    all_contexts: bool = False
    providers: Sequence[str] = ()
    read_only: bool = False


def open_fleet(options: Options, clock: Clock = system_clock) -> Fleet:
    """Reads the config and finds the providers, but asks none of them anything yet."""
    if options.demo and (options.contexts or options.all_contexts):
        raise UsageError("--demo reads no kube context", "Choose among its providers with --provider.")
    config = Config() if options.demo else load_config(options.config)
    plugins = Plugins(cached=not options.demo)  # The demo writes only in its own folders.
    selection = Selection(options.demo, options.contexts, options.all_contexts, options.providers)
    return Fleet(
        choose_providers(plugins, config, selection),
        config,
        Folders.of_user(demo=options.demo),
        read_only=options.read_only,
        simulated=options.demo,
        limited=bool(options.providers),
        looked_for=plugins.places_searched,
        clock=clock,
    )
