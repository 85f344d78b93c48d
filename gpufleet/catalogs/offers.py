"""Prices to show while a provider has no live ones: its last live prices, or a few that are bundled."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from gpufleet.catalogs import gpus
from gpufleet.model import Offer
from gpufleet.storage import set_aside, write_private_file

VERSION = 1
MAX_CACHE_BYTES = 32 * 1024 * 1024


class _Stored(msgspec.Struct):
    version: int
    offers: msgspec.Raw = msgspec.Raw()  # decoded only once the version is known


class OfferCache:
    """One provider's last live prices. A file that cannot be used is no error: they are fetched again."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "offers.json"

    def load(self) -> Sequence[Offer]:
        try:
            with self._path.open("rb") as file:
                stored = msgspec.json.decode(file.read(MAX_CACHE_BYTES), type=_Stored)
            if stored.version != VERSION:
                return ()
            offers = msgspec.json.decode(stored.offers, type=list[Offer])
        except OSError:
            return ()
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            with suppress(OSError):
                set_aside(self._path)
            return ()
        return [msgspec.structs.replace(offer, source="cache") for offer in offers]

    def store(self, offers: Sequence[Offer]) -> None:
        with suppress(OSError, UnicodeEncodeError):
            write_private_file(self._path, msgspec.json.encode({"version": VERSION, "offers": list(offers)}))


@cache
def bundled_offers() -> Sequence[Offer]:
    """From `bundled_prices.toml`. Their `provider` is a type of provider, and their stock is unknown."""
    listed = msgspec.toml.decode(Path(__file__).with_name("bundled_prices.toml").read_bytes())
    shared = {"source": "bundled", "as_of": listed["as_of"]}
    offers = []
    for provider, machines in listed["providers"].items():
        for machine in machines:
            memory = card.memory_gib if (card := gpus.spec(machine["gpu_model"])) else None
            offers.append(Offer(provider=provider, gpu_memory_gib=memory, **machine, **shared))
    return tuple(offers)
