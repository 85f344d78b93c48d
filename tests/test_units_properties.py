import math
import re
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpufleet.errors import UsageError
from gpufleet.units import brief_duration, dollars, exact_duration, parse_dollars, parse_duration

seeded = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
SECONDS = st.integers(1, 3650 * 86_400)
NEAR_MISSES = st.text("0123456789.,$ wdhmsH-e٣", max_size=12) | st.text(max_size=12)


@seeded
@given(SECONDS)
def test_an_exact_duration_reads_back_in_any_case_and_spacing(seconds):
    text = exact_duration(seconds)
    capitals = text.upper().replace("H", " H ") if re.search("[dhs]", text) else text
    assert parse_duration(text) == parse_duration(f" {capitals} ") == seconds


def test_a_lone_capital_m_is_not_taken_for_minutes():
    with pytest.raises(UsageError, match="minutes or months"):
        parse_duration("1M")


@seeded
@given(SECONDS)
def test_a_brief_duration_rounds_down_by_less_than_half(seconds):
    assert seconds / 2 < parse_duration(brief_duration(seconds)) <= seconds


@seeded
@given(st.integers(0, 10**10))
def test_an_amount_reads_back_with_or_without_sign_and_commas(cents):
    amount = cents / 100
    assert parse_dollars(f"{amount:.2f}") == parse_dollars(f"${amount:,.2f}") == amount


@seeded
@given(st.integers(0, 99_999))
def test_an_hourly_price_as_shown_reads_back(cents):
    assert parse_dollars(dollars(cents / 100)) == cents / 100


@settings(seeded, max_examples=500)
@given(NEAR_MISSES)
def test_any_text_gives_a_value_in_range_or_a_usage_error(text):
    with suppress(UsageError):
        assert 1 <= parse_duration(text) <= 3650 * 86_400
    with suppress(UsageError):
        assert 0 <= parse_dollars(text) < math.inf
