from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.providers.kubernetes.logs import LogCursor

TEXTS = st.sampled_from(
    [b"", b"same", b"\r1/3\r2/3", b"2026-01-01T00:00:00.000000000Z own stamp", b"\xff\xc3"]
)
# Steps in tenths of a second: stamps repeat, and run backwards a little between the two output streams.
LINES = st.lists(st.tuples(st.integers(0, 15), st.integers(0, 3), TEXTS), max_size=12)


def stamp(tenths):
    return b"2026-01-01T00:00:%02d.%d00000000Z" % divmod(tenths, 10)


def reply(lines, since_time):
    """What the kubelet sends."""
    return b"".join(b"%b %b\n" % line for line in lines if line[0][:19] >= (since_time or "")[:19].encode())


def in_chunks(content, size):
    return [content[start : start + size] for start in range(0, len(content), size)]


@settings(derandomize=True, deadline=None, max_examples=400)
@given(LINES, st.lists(st.integers(0, 400), max_size=6), st.integers(1, 90))
def test_connections_cut_anywhere_give_each_byte_once(steps, cuts, chunk_bytes):
    lines, clock = [], 20
    for step, lag, text in steps:
        clock += step
        lines.append((stamp(clock - lag), text))
    cursor, output = LogCursor(), b""
    for cut in (*cuts, None):
        output += b"".join(cursor.unseen(in_chunks(reply(lines, cursor.since_time)[:cut], chunk_bytes)))
    assert output == b"".join(text + b"\n" for _, text in lines)


def test_a_line_is_passed_on_before_it_ends():
    chunks = [stamp(1) + b" \r1/3", b"\r2/3", b"\r3/3\n" + stamp(2) + b" done\r\n"]
    assert list(LogCursor().unseen(chunks)) == [b"\r1/3", b"\r2/3", b"\r3/3\ndone\r\n"]


def test_a_restarted_container_starts_on_a_new_line():
    cursor = LogCursor()
    list(cursor.unseen([stamp(1) + b" unfinished"]))
    assert list(cursor.unseen([stamp(50) + b" again\n"])) == [b"\nagain\n"]


def test_the_kubelets_own_complaint_is_shown():
    assert list(LogCursor().unseen([b"unable to retrieve logs"])) == [b"unable to retrieve logs"]


def test_a_node_in_another_time_zone_is_resumed_in_utc():
    cursor = LogCursor()
    list(cursor.unseen([b"2026-01-01T09:00:05.500000000+09:00 line\n"]))
    assert cursor.since_time == "2026-01-01T00:00:04Z"
