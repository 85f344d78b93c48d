"""Fluidstack's Platform API, which may be retired."""

from gpufleet.sdk import Plugin
from gpufleet.sdk.credentials import CloudSettings, KeyPlaces

KEYS = KeyPlaces(variables=("FLUIDSTACK_API_KEY",), file="~/.fluidstack/api_key")

plugin = Plugin(
    provider="gpufleet.providers.fluidstack.provider:Fluidstack",
    settings=CloudSettings,
    discover=lambda search: KEYS.discover("fluidstack", CloudSettings()),
    looks_for=str(KEYS),
    experimental=True,
)
