"""From entry points and the config to the providers that this run uses."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple, NoReturn, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gpufleet.config import Config, ProviderEntry
from gpufleet.deadline import Deadline
from gpufleet.documents import convert, nearest
from gpufleet.errors import FleetError, ProviderError, UsageError, explain
from gpufleet.installation import remembered
from gpufleet.sdk.actions import BUILT_IN, ActionSpec
from gpufleet.sdk.plugin import Plugin, Search, Settings
from gpufleet.sdk.protocols import Provider
from gpufleet.storage import Folders
from gpufleet.text import plain
from gpufleet.threads import bounded

ENTRY_POINT_GROUP = "gpufleet.providers"
HUNG_AFTER_SECONDS = 5  # for each step of a plugin that start-up waits on

R = TypeVar("R")

_log = logging.getLogger(__name__)


class Selection(Struct, frozen=True):
    """What the command line says of which providers to use."""

    simulated: bool = False
    contexts: Sequence[str] = ()
    all_contexts: bool = False
    names: Sequence[str] = ()


class Chosen(Struct, frozen=True):
    """A provider that is configured or discovered, but not yet imported."""

    name: str
    type: str
    plugin: Plugin[Any] | None  # None if it is broken; `build` then says why
    settings: Settings | None
    build: Callable[[Folders], Provider[Any]]


class _EntryPoint(NamedTuple):
    name: str
    value: str  # `module:attribute`
    package: str


def _entry_points() -> list[_EntryPoint]:
    from importlib.metadata import entry_points

    return [
        # A value may have spaces, and extras in brackets.
        _EntryPoint(it.name, "".join(it.value.partition("[")[0].split()), (it.dist and it.dist.name) or "")
        for it in entry_points(group=ENTRY_POINT_GROUP)
    ]


class Plugins:
    """The installed provider types, each loaded when first asked for."""

    def __init__(self, *, cached: bool = False) -> None:
        fields = len(_EntryPoint._fields)
        rows = remembered("plugins", _entry_points, fields=fields) if cached else _entry_points()
        self._entry_points = {point.name.lower(): point for point in map(_EntryPoint._make, rows)}
        self._loaded: dict[str, Plugin[Any] | FleetError] = {}

    @property
    def types(self) -> list[str]:
        return sorted(self._entry_points)

    def get(self, type_name: str) -> Plugin[Any] | FleetError:
        if type_name not in self._loaded:
            self._loaded[type_name] = _load(self._entry_points[type_name])
        return self._loaded[type_name]

    def actions(self) -> list[ActionSpec]:
        """Those that the plugins declare themselves."""
        plugins = (plugin for plugin in map(self.get, self.types) if isinstance(plugin, Plugin))
        return [spec.completed() for plugin in plugins for spec in plugin.actions]

    def places_searched(self) -> dict[str, str]:
        """Where discovery looks, by type."""
        plugins = {name: self.get(name) for name in self.types}
        return {
            name: plugin.looks_for
            for name, plugin in plugins.items()
            if isinstance(plugin, Plugin) and plugin.looks_for and not plugin.simulated
        }


def choose_providers(plugins: Plugins, config: Config, selection: Selection) -> list[Chosen]:
    if config.providers is None:
        chosen = [found for name in plugins.types for found in _discover(plugins, name, selection, {})]
    else:
        chosen = [_configure(plugins, name, entry) for name, entry in config.providers.items()]
        if selection.contexts or selection.all_contexts:
            chosen = _swap_contexts(plugins, chosen, selection)
        for name in plugins.types if config.store else ():
            plugin = plugins.get(name)
            if isinstance(plugin, Plugin) and plugin.with_team and all(one.type != name for one in chosen):
                chosen += _discover(plugins, name, selection, {})
    return _only(selection.names, _with_unique_names(chosen))


def propose_providers(plugins: Plugins, chosen: Sequence[Chosen]) -> list[Chosen]:
    """What the user may want beside `chosen`. A plugin that fails here proposes nothing."""
    in_use = [(one.type, one.settings) for one in chosen]
    proposed = []
    for type_name in plugins.types:
        plugin = plugins.get(type_name)
        if isinstance(plugin, Plugin) and not plugin.simulated:
            try:
                proposed += _found_by(plugin.propose, Search(), type_name, plugin)
            except (Exception, SystemExit) as error:
                _log.debug("%s failed to propose providers", type_name, exc_info=error)
    return [one for one in proposed if (one.type, one.settings) not in in_use]


def _load(point: _EntryPoint) -> Plugin[Any] | FleetError:
    fix = f"Update or uninstall {point.package or 'its package'}."
    try:
        loaded = _unless_hung(lambda: resolve_name(point.value))
        _check_actions(loaded.actions if isinstance(loaded, Plugin) else ())
    except (Exception, SystemExit) as error:
        return _fault(point.name, "load", error, fix)
    if isinstance(loaded, Plugin):
        return loaded
    if isinstance(loaded, type) and issubclass(loaded, Provider):
        return Plugin(provider=point.value, settings=Settings, discover=lambda _: {point.name: Settings()})
    return ProviderError(f"The entry point {point.value} is neither a Plugin nor a Provider class", fix)


def _check_actions(specs: Sequence[ActionSpec]) -> None:
    """Their words go into shell scripts, so they must need no quotes."""
    taken = {"logs", "shell", "lease", *(word for spec in BUILT_IN for word in (spec.name, spec.command))}
    for spec in (one.completed() for one in specs):
        if not all(
            re.fullmatch(r"[a-z][a-z0-9-]*", word) for word in (spec.name, spec.command, spec.binding)
        ):
            raise ValueError(f"the action {spec.name!r} must be named in lower-case words joined by hyphens")
        if not taken.isdisjoint((spec.name, spec.command)):
            raise ValueError(f"the name of the action {spec.name!r} is taken")
        if not (spec.help.strip() and f"{spec.help}{spec.verb}".isprintable() and callable(spec.run)):
            raise ValueError(f"the action {spec.name!r} needs one line as `help`, and a function as `run`")
        if spec.rows not in ("node", "job", "replica", "any"):
            raise ValueError(f"`rows` of the action {spec.name!r} must be node, job, replica or any")
        if spec.removes and (spec.waits or spec.rows == "replica"):
            raise ValueError(f"the action {spec.name!r} removes its row, so it cannot wait or take a replica")
        taken |= {spec.name, spec.command}


def _configure(plugins: Plugins, name: str, entry: ProviderEntry) -> Chosen:
    if entry.type not in plugins.types:
        fix = _suggest(entry.type, plugins.types, "Installed types")
        raise UsageError(f"{entry.where}: unknown provider type {entry.type!r}", fix)
    plugin = plugins.get(entry.type)
    if isinstance(plugin, FleetError):
        return _broken(name, entry.type, plugin)
    try:
        written = entry.settings
        if "read_only" not in plugin.settings.__struct_fields__:  # A plugin may have a key of that name too.
            written = written.holding(
                {key: it for key, it in written.entries().items() if key != "read_only"}
            )
        settings = _unless_hung(lambda: convert(written, plugin.settings))
        return _working(name, entry.type, plugin, settings)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        return _broken(name, entry.type, _fault(entry.type, "read its settings", error))


def _discover(
    plugins: Plugins, type_name: str, selection: Selection, configured: Mapping[str, Any]
) -> Iterator[Chosen]:
    plugin = plugins.get(type_name)
    if isinstance(plugin, FleetError):
        if not selection.simulated:
            yield _broken(type_name, type_name, plugin)
        return
    if plugin.simulated != selection.simulated:
        return
    search = Search(selection.contexts, selection.all_contexts, configured)
    try:
        yield from _found_by(plugin.discover, search, type_name, plugin)
    except (Exception, SystemExit) as error:
        if isinstance(error, UsageError) and plugin.takes_contexts and selection.contexts:
            raise
        yield _broken(type_name, type_name, _fault(type_name, "discover providers", error))


def _found_by(
    look: Callable[[Search[Any]], Mapping[str, Any]], search: Search[Any], type_name: str, plugin: Plugin[Any]
) -> list[Chosen]:
    found = _unless_hung(lambda: look(search))
    if not all(isinstance(name, str) and isinstance(one, plugin.settings) for name, one in found.items()):
        raise TypeError(f"it must map names to {plugin.settings.__name__}")
    # A name is outside text, such as a kube context's.
    return [_working(plain(name) or type_name, type_name, plugin, one) for name, one in found.items()]


def _unless_hung(step: Callable[[], R]) -> R:
    return bounded(lambda _: step(), Deadline(HUNG_AFTER_SECONDS), "it to finish")


def _fault(type_name: str, step: str, error: BaseException, fix: str = "") -> ProviderError:
    _log.debug("%s failed to %s", type_name, step, exc_info=error)
    return ProviderError(f"The plugin {type_name!r} failed to {step}: {explain(error)}", fix)


def _swap_contexts(plugins: Plugins, chosen: list[Chosen], selection: Selection) -> list[Chosen]:
    """Contexts named on the command line take the place of the configured ones; other providers stay."""
    for type_name in plugins.types:
        plugin = plugins.get(type_name)
        if isinstance(plugin, Plugin) and plugin.takes_contexts:
            configured = {one.name: one.settings for one in chosen if one.type == type_name}
            others = [one for one in chosen if one.type != type_name]
            chosen = [*_discover(plugins, type_name, selection, configured), *others]
    return chosen


def _working(name: str, type_name: str, plugin: Plugin[Any], settings: Settings) -> Chosen:
    return Chosen(name, type_name, plugin, settings, partial(_build, plugin, name, settings))


def _broken(name: str, type_name: str, error: FleetError) -> Chosen:
    def fail(folders: Folders) -> NoReturn:
        raise error

    return Chosen(name, type_name, None, None, fail)


def _build(plugin: Plugin[Any], name: str, settings: Settings, folders: Folders) -> Provider[Any]:
    provider: Provider[Any] = resolve_name(plugin.provider)(name, settings, folders)
    return provider


def _with_unique_names(chosen: list[Chosen]) -> list[Chosen]:
    """A kube context may happen to be called `runpod`; ids must stay unique all the same."""
    unique, taken = list(chosen), set()
    contexts_last = sorted(
        enumerate(chosen), key=lambda it: bool(it[1].plugin and it[1].plugin.takes_contexts)
    )
    for place, one in contexts_last:
        name = one.name
        while name in taken:
            name = f"{name}-{one.type}"
        taken.add(name)
        if one.plugin and one.settings:
            unique[place] = _working(name, one.type, one.plugin, one.settings)
        else:
            unique[place] = replace(one, name=name)
    return unique


def _only(names: Sequence[str], chosen: list[Chosen]) -> list[Chosen]:
    known = [one.name for one in chosen]
    for name in names:
        if name not in known:
            raise UsageError(f"There is no provider named {name!r}", _suggest(name, known, "Providers"))
    return [one for one in chosen if not names or one.name in names]


def _suggest(typed: str, valid: Sequence[str], heading: str) -> str:
    meant = nearest(typed, valid)
    listing = f"{heading}: {', '.join(valid) or 'none'}."
    return f"Did you mean {meant!r}? {listing}" if meant else listing
