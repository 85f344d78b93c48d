import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.providers.kubernetes.api import reflector
from gpufleet.providers.kubernetes.api.reflector import ListDecoder


class Item(msgspec.Struct):
    number: int


# Text and structure that look like the place where the next item opens.
DECOYS = st.recursive(
    st.sampled_from(['},{"metadata":{', '"items":[{"metadata":', "\\", "]}", "é", {"metadata": {}}]),
    lambda inner: st.lists(inner, max_size=4) | st.fixed_dictionaries({"metadata": inner}),
    max_leaves=8,
)
ITEMS = st.lists(
    st.builds(
        lambda decoy, number: {"metadata": decoy, "number": number},
        DECOYS,
        st.integers(0, 9) | st.just("odd"),
    )
)
LAYOUTS = [{"separators": (",", ":")}, {"separators": (",", ":"), "ensure_ascii": False}, {"indent": 1}]


def decode(reply, chunk_bytes, batch_bytes=50):
    decoder = ListDecoder(Item)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reflector, "BATCH_BYTES", batch_bytes)
        chunks = (reply[start : start + chunk_bytes] for start in range(0, len(reply), chunk_bytes))
        return decoder, list(decoder.batches(chunks))


@settings(derandomize=True, deadline=None)
@given(ITEMS, st.sampled_from(LAYOUTS), st.booleans(), st.integers(1, 200))
def test_any_list_decodes_as_it_would_whole(items, layout, items_first, chunk_bytes):
    keys = [("metadata", {"resourceVersion": "7", "continue": "next"}), ("items", items)]
    reply = json.dumps(dict(reversed(keys) if items_first else keys), **layout).encode()
    decoder, batches = decode(reply, chunk_bytes)
    numbers = [item["number"] for item in items]
    assert [item.number for batch in batches for item in batch] == [n for n in numbers if n != "odd"]
    assert len(decoder.undecodable) == numbers.count("odd")
    assert (decoder.metadata.resource_version, decoder.metadata.next_page) == ("7", "next")


@settings(derandomize=True, deadline=None)
@given(ITEMS, st.integers(1, 200), st.data())
def test_a_list_cut_anywhere_is_an_error(items, chunk_bytes, data):
    reply = msgspec.json.encode({"metadata": {}, "items": items})
    with pytest.raises(msgspec.DecodeError):
        decode(reply[: data.draw(st.integers(0, len(reply) - 1))], chunk_bytes)


@pytest.mark.parametrize("opening", [{"metadata": {}}, {"apiVersion": "ray.io/v1", "kind": "RayJob"}])
def test_items_come_in_batches_before_the_end(opening):
    managers = [{"apiVersion": "ray.io/v1", "fieldsType": "FieldsV1"}] * 5
    reply = msgspec.json.encode(
        {"items": [{**opening, "managers": managers, "number": n} for n in range(100)]}
    )
    _, batches = decode(reply, chunk_bytes=100, batch_bytes=1000)
    assert max(map(len, batches)) < 5


def test_a_reply_without_items_is_not_an_empty_list():
    with pytest.raises(msgspec.ValidationError, match="items"):
        decode(b'{"kind":"Status","metadata":{}}', 100)
