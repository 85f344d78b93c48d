"""One provider's last live prices, kept on disk to show until it answers again."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from gpufleet.model import Offer
from gpufleet.storage import set_aside, write_private_file

VERSION = 1
MAX_CACHE_BYTES = 32 * 1024 * 1024


class _Stored(msgspec.Struct):
    version: int
    offers: msgspec.Raw = msgspec.Raw()  # decoded only once the version is known


class OfferCache:
    """Nothing that happens to the file is an error: the prices are only fetched again."""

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
