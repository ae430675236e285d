from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuprof_ext.model.errors import OptionError
from gpuprof_ext.model.units import (
    format_bytes,
    format_duration,
    format_memory,
    format_share,
    parse_duration,
    parse_size,
)


@pytest.mark.parametrize(
    ("text", "ns"),
    [
        ("500ms", 5e8),
        ("0.5s", 5e8),
        ("1.5 s", 1.5e9),
        ("2m", 120e9),
        ("250us", 25e4),
        ("250µs", 25e4),
        (".1S", 1e8),
    ],
)
def test_durations(text, ns):
    assert parse_duration(text) == ns


@pytest.mark.parametrize(
    "text", ["", "500", "ms", "-1s", "1,5s", "1e3ms", "nan s", "1s2", "9" * 20 + "h", "٣s"]
)
def test_what_is_no_duration(text):
    with pytest.raises(OptionError, match="500ms"):
        parse_duration(text)


@given(st.text("0123456789. msuµMBiG-e"))
def test_parsers_raise_nothing_else(text):
    for parse in (parse_duration, parse_size):
        with suppress(OptionError):
            assert parse(text) >= 0


@given(st.integers(0, 10**11))
def test_what_is_shown_reads_back_to_three_digits(value):
    for show, parse in (
        (format_duration, parse_duration),
        (format_bytes, parse_size),
        (format_memory, parse_size),
    ):
        assert parse(show(value).replace(",", "")) == pytest.approx(value, rel=0.0051)


def test_rounding_carries_into_the_next_unit_and_never_claims_all_or_nothing():
    assert [format_duration(ns) for ns in (999, 999_600, 99_960)] == ["999 ns", "1 ms", "100 µs"]
    shares = [format_share(part, 10_000) for part in (0, 1, 380, 3800, 9960, 9999, 10_000)]
    assert shares == ["0%", "<0.1%", "3.8%", "38%", "99.6%", ">99.9%", "100%"]
