import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.secret import MASK, Secret
from gpufleet.views.logs import CUT_MARK, LONGEST_LINE, LogDecoder

SECRET = Secret("hf_decoder0123456789").reveal()
FRAGMENTS = [
    *(
        b"\x1b",
        b"[",
        b"]",
        b"m",
        b";",
        b":",
        b"0",
        b"31",
        b"38",
        b"5",
        b"2",
        b"\\",
        b"\x07",
        b"?",
        b" ",
        b"P",
    ),
    *(b"\r", b"\n", b"\t", b"\x08", b"\xc2\x9b", b"\xff", b"\xe2\x82", "€語\u202e".encode(), b"text"),
    *(b"\x1b[32m", b"\x1b[0m", b"\x1b[1;48;5;17m", b"\x1b[2K", b"\x1b]0;title\x07", SECRET.encode()),
]
streams = st.lists(st.sampled_from(FRAGMENTS) | st.binary(max_size=3), max_size=40).map(b"".join)


def decode(*chunks):
    decoder = LogDecoder()
    return [line for chunk in chunks for line in decoder.feed(chunk)] + decoder.finish()


def texts(*chunks):
    return [line.text for line in decode(*chunks)]


def test_a_progress_bar_is_one_line_that_updates():
    decoder = LogDecoder()
    assert decoder.feed(b"\r1/3\r2/3") == []
    assert decoder.pending.text == "2/3"
    assert [line.text for line in decoder.feed(b"\r3/3\ndone\r\n")] == ["3/3", "done"]
    assert decoder.pending is None
    assert decoder.finish() == []


def test_a_bar_that_ends_with_a_carriage_return_stays_until_it_is_redrawn():
    decoder = LogDecoder()
    decoder.feed(b"a long first drawing\r")
    assert decoder.pending.text == "a long first drawing"
    decoder.feed(b"short\r")
    assert decoder.pending.text == "short"


def test_markup_blank_lines_and_indentation_are_kept_exactly():
    assert texts(b"saved [/ckpt/7] [red] ok\n\n\t  x \n") == ["saved [/ckpt/7] [red] ok", "", "\t  x "]


@pytest.mark.parametrize(
    ("raw", "shown"),
    [
        (b"\x1b[32mok\x1b[0m\x1b[A\x1b[2K", "\x1b[32mok\x1b[0m"),
        (b"\x1b[1;31ma\x1b[22mb\x1b[39mc", "\x1b[1;31ma\x1b[0m\x1b[31mb\x1b[0mc"),
        (b"\x1b[38;5;208;48;2;1;2;3mx", "\x1b[38;5;208;48;2;1;2;3mx\x1b[0m"),
        (b"\x1b[38:2::1:2:3mx", "\x1b[38;2;1;2;3mx\x1b[0m"),
        (b"\x1b[38;5;999mx\x1b[38;2;1my", "xy"),
        (b"\x1b[8;5mnot hidden", "not hidden"),
        (b"\x1b]52;c;ZWNobw==\x07a\x1b]8;;http://x\x1b\\b\x1b[?1049h\x1bc\x07", "ab"),
        (b"\x1b]0;a title that never ends\n", "0;a title that never ends"),
    ],
)
def test_colours_are_kept_and_other_sequences_dropped(raw, shown):
    assert [line.ansi() for line in decode(raw)] == [shown]


def test_a_colour_lasts_across_lines_until_it_is_reset():
    lines = decode(b"\x1b[31mone\ntwo\x1b[m\nthree\n")
    assert [line.ansi() for line in lines] == ["\x1b[31mone\x1b[0m", "\x1b[31mtwo\x1b[0m", "three"]


def test_a_character_split_across_chunks_is_decoded_whole_and_invalid_bytes_are_replaced():
    assert texts(b"\xe2\x82", b"\xac \xff\n\xe2") == ["€ \ufffd", "\ufffd"]


@pytest.mark.parametrize("chunk_size", [4096, 2**21])
def test_a_huge_line_is_cut_with_a_mark_and_the_next_is_whole(chunk_size):
    data = b"x" * 2**20 + b"\nnext\n"
    chunks = [data[at : at + chunk_size] for at in range(0, len(data), chunk_size)]
    assert texts(*chunks) == ["x" * LONGEST_LINE + CUT_MARK, "next"]


def test_a_secret_is_never_shown_while_it_arrives_byte_by_byte():
    decoder = LogDecoder()
    for byte in f"token={SECRET}".encode():
        decoder.feed(bytes([byte]))
        assert SECRET[:3] not in decoder.pending.ansi()
    assert decoder.feed(b"\n")[0].text == f"token={MASK}"


def test_a_secret_is_masked_when_colours_or_the_cut_fall_inside_it():
    assert decode(f"{SECRET[:7]}\x1b[31m{SECRET[7:]}".encode())[0].ansi() == MASK
    assert SECRET[:3] not in texts(b"x" * (LONGEST_LINE - 10) + SECRET.encode())[0]


@settings(derandomize=True, max_examples=400, deadline=None)
@given(streams, st.lists(st.integers(0, 200), max_size=8))
def test_chunking_never_changes_the_lines(data, cuts):
    edges = [0, *sorted(cuts), 10_000]
    assert decode(*(data[start:end] for start, end in pairwise(edges))) == decode(data)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(streams)
def test_only_text_and_colours_ever_come_out(data):
    for line in decode(data):
        assert re.sub(r"\x1b\[[0-9;]+m", "", line.ansi()) == line.text
        assert not re.search(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u202e]", line.text)
        assert SECRET not in line.text
