"""Fluidstack's Platform API, which may be retired."""

from pathlib import Path

from gpufleet.sdk import Plugin
from gpufleet.sdk.credentials import CloudSettings, KeyPlaces


class FluidstackSettings(CloudSettings, frozen=True, kw_only=True):
    ssh_key: Path | None = None


KEYS = KeyPlaces(variables=("FLUIDSTACK_API_KEY",), file="~/.fluidstack/api_key")

plugin = Plugin(
    provider="gpufleet.providers.fluidstack.provider:Fluidstack",
    settings=FluidstackSettings,
    discover=lambda search: KEYS.discover("fluidstack", FluidstackSettings()),
    looks_for=str(KEYS),
    experimental=True,
)
