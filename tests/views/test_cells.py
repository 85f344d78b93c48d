from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from gpufleet.text import without_controls
from gpufleet.views import glyphs
from gpufleet.views.cells import Span, cell, cut_middle, fit, text_of, text_width, wrap
from gpufleet.views.figures import BUSY, CARD_STATES, IDLE, LIGHT, UNMEASURED, shares

TEXT = st.lists(st.sampled_from([*"ab 学习é\u0301🚀■…", "⚠️", "👩‍💻"]), max_size=30).map("".join)


@settings(derandomize=True, deadline=None)
@given(st.lists(TEXT, max_size=4), st.integers(0, 40), st.sampled_from(["left", "right"]))
def test_fitted_text_takes_exactly_its_width_on_a_terminal(texts, width, align):
    assert cell_len(text_of(fit(tuple(map(Span, texts)), width, align))) == width


@settings(derandomize=True, deadline=None)
@given(TEXT, st.integers(0, 40))
def test_text_cut_in_the_middle_keeps_to_its_width(text, width):
    assert cell_len(text_of(cut_middle(cell(text), width))) <= width


def test_cut_text_is_marked():
    assert text_of(fit(cell("学习学习"), 6)) == "学习… "


@settings(derandomize=True, deadline=None)
@given(TEXT, st.integers(2, 20))
def test_wrapping_loses_nothing(text, width):
    lines = [text_of(line) for line in wrap(text, width)]
    assert all(text_width(line) <= width for line in lines)
    assert "".join(lines).replace(" ", "") == text.replace(" ", "").replace("\ufe0f", "")


@settings(derandomize=True, deadline=None)
@given(st.text().map(without_controls) | TEXT)
def test_ascii_keeps_every_width(text):
    assert glyphs.to_ascii(text).isascii()
    assert len(glyphs.to_ascii(text)) == text_width(text)


def test_card_states_differ_in_shape_even_in_ascii():
    marks = {*CARD_STATES.values(), BUSY, LIGHT, IDLE, UNMEASURED}
    assert len({glyphs.to_ascii(mark.text) for mark in marks}) == len(marks)


def test_one_card_in_thousands_still_shows_in_a_bar():
    assert shares([7000, 1, 1, 0], 10) == [8, 1, 1, 0]
