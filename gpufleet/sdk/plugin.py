"""How a provider is registered, configured and found."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import msgspec

from gpufleet.sdk.actions import ActionSpec


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A provider's keys in the config file. Subclass it; the loader checks what the user wrote.

    `Path` fields have `~` expanded and are relative to the config file; `float` fields accept `$2.10`.
    Raise `UsageError` from `__post_init__` for a bad value, and the loader adds the file and line.
    """


SettingsT = TypeVar("SettingsT", bound=Settings)


@dataclass(frozen=True)
class Search(Generic[SettingsT]):
    """What `discover` is asked to look for."""

    contexts: Sequence[str] = ()  # from --context
    all_contexts: bool = False
    configured: Mapping[str, SettingsT] = field(default_factory=dict)  # this type's entries in the config


def _nothing(search: Search[SettingsT]) -> Mapping[str, SettingsT]:
    return {}


@dataclass(frozen=True, kw_only=True)
class Plugin(Generic[SettingsT]):
    """What an entry point in the group `gpufleet.providers` names.

    An entry point may instead name a `Provider` class that has no settings; it is then always discovered.
    """

    provider: str  # "module:Class", imported only when the provider is used
    settings: type[SettingsT]
    # Providers by name, for a user with no config. It reads local files and the environment, nothing else.
    discover: Callable[[Search[SettingsT]], Mapping[str, SettingsT]] = _nothing
    # Providers that the user may want, but that are not used unasked: `init` writes them commented out.
    propose: Callable[[Search[SettingsT]], Mapping[str, SettingsT]] = _nothing
    looks_for: str = ""  # where `discover` looks, for the welcome screen and `doctor`
    aliases: tuple[str, ...] = ()  # other names of this type in a task's `infra`
    actions: Sequence[ActionSpec] = ()  # its own, beside teardown, stop and start
    takes_contexts: bool = False  # --context and --all-contexts choose its providers, through `discover`
    schedules: bool = False  # it places jobs on machines that other providers may list too
    has_labels: bool = False  # users can label its rows, so an idle rule may test labels
    with_team: bool = False  # discovered also beside configured providers, where the config has `team.store`
    simulated: bool = False  # discovered under --demo, and only there
    experimental: bool = False
    type_checked: bool = False  # the types in its rows are taken on trust, which saves time on thousands
