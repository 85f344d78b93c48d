from itertools import pairwise

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpufleet.errors import ProviderError
from gpufleet.sdk.http.events import MAX_EVENT_CHARACTERS, ServerEvent, parse_events

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
lines = st.text(st.characters(codec="utf-8", exclude_characters="\r\n\0"), max_size=8)
cuts = st.lists(st.integers(0, 200), max_size=30)


def parse(stream, at=()):
    return list(parse_events(stream[start:end] for start, end in pairwise([0, *sorted(at), None])))


@seeded
@given(
    events=st.lists(st.tuples(lines.filter(bool), st.lists(lines, min_size=1, max_size=3)), max_size=4),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    at=cuts,
)
def test_events_come_back_as_sent_however_the_stream_is_cut(events, newline, at):
    text = "".join(
        newline.join([": comment", f"id: {key}", *(f"data: {line}" for line in data), "", ""])
        for key, data in events
    )
    assert parse(text.encode(), at) == [ServerEvent(key, "\n".join(data)) for key, data in events]


@seeded
@given(
    st.lists(st.sampled_from([b"data", b"id", b":", b" ", b"\r", b"\n", b"\xff", b"\0", b"x"]), max_size=60)
)
def test_any_bytes_give_the_same_events_one_by_one_as_at_once(parts):
    stream = b"".join(parts)
    assert parse(stream, range(len(stream))) == parse(stream)


def test_an_id_lasts_and_an_unfinished_event_is_dropped():
    stream = b"\xef\xbb\xbfid:7\nretry: 1\n\ndata:a\n\ndata\n\nid: 8\ndata: cut"
    assert parse(stream) == [ServerEvent("7", "a"), ServerEvent("7", "")]


def test_an_endless_event_is_refused():
    with pytest.raises(ProviderError, match="more than 16 MiB"):
        parse(b"data: " + b"x" * MAX_EVENT_CHARACTERS)
