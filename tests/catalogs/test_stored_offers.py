import errno
import os
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from gpufleet.catalogs import gpus
from gpufleet.catalogs.offers import OfferCache, bundled_offers
from gpufleet.model import Offer

OFFER = Offer(
    provider="p", key="k", gpu_model="L4", gpus=1, price_per_hour=0.5, as_of=datetime(2026, 1, 2, tzinfo=UTC)
)
CACHED = replace(OFFER, source="cache")


def test_bundled_offers_are_dated_known_and_never_in_stock():
    offers = bundled_offers()
    assert {(offer.source, offer.available, offer.as_of.date().isoformat()) for offer in offers} == {
        ("bundled", None, "2026-11-20")
    }
    assert {offer.provider for offer in offers} == {"lambda", "runpod"}
    assert len({offer.id for offer in offers}) == len(offers)
    assert all(gpus.canonical_name(offer.key) == offer.gpu_model and offer.gpu_memory_gib for offer in offers)


def test_stored_offers_come_back_as_cached_from_a_private_file(folders):
    assert not OfferCache(folders.cache).load()
    OfferCache(folders.cache).store([OFFER])
    assert OfferCache(folders.cache).load() == [CACHED]
    assert [path.stat().st_mode & 0o777 for path in folders.cache.iterdir()] == [0o600]


@pytest.mark.parametrize(
    "damage", [b"", b'{"version":1,"offers":[{"pro', b'{"version":1,"offers":[1]}', b"\xff\0"]
)
def test_a_damaged_file_is_set_aside(tmp_path, damage):
    (tmp_path / "offers.json").write_bytes(damage)
    assert not OfferCache(tmp_path).load()
    (kept,) = tmp_path.iterdir()
    assert ("damaged" in kept.name, kept.read_bytes()) == (True, damage)


def test_another_versions_file_is_left_alone(tmp_path):
    (tmp_path / "offers.json").write_text('{"version": 2, "prices": {}}')
    assert not OfferCache(tmp_path).load()
    assert [path.name for path in tmp_path.iterdir()] == ["offers.json"]


def test_a_folder_that_cannot_be_written_is_not_an_error(tmp_path):
    (tmp_path / "file").touch()
    cache = OfferCache(tmp_path / "file" / "cache")
    cache.store([OFFER])
    assert not cache.load()


def test_a_full_disk_keeps_the_earlier_prices(tmp_path, monkeypatch):
    def full(descriptor, mode):
        os.close(descriptor)
        raise OSError(errno.ENOSPC, "No space left on device")

    OfferCache(tmp_path).store([OFFER])
    with monkeypatch.context() as patch:
        patch.setattr(os, "fdopen", full)
        OfferCache(tmp_path).store([])
    assert OfferCache(tmp_path).load() == [CACHED]
    assert len(list(tmp_path.iterdir())) == 1
