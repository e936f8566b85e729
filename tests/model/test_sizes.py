import numpy as np
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from h5prefetch.errors import ConfigError
from h5prefetch.model.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (4096, 4096),
        (np.int64(4096), 4096),
        (8e9, 8_000_000_000),
        ("4096", 4096),
        ("4096 bytes", 4096),
        ("1_000_000", 1_000_000),
        ("8G", 8 << 30),
        ("8Gi", 8 << 30),
        (" 8 GiB\n", 8 << 30),
        ("8\N{NO-BREAK SPACE}gib", 8 << 30),
        ("1.5gb", 1_500_000_000),
        ("4.35 GB", 4_350_000_000),
        ("500 MB", 500_000_000),
        (".5T", 1 << 39),
        ("25%", 250),
        ("12.5 %", 125),
    ],
)
def test_sizes_are_read_as_people_type_them(text, size):
    assert parse_size(text, total=1000) == size


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("1,5G", "ambiguous"),
        ("1,500 MB", "ambiguous"),
        ("1 500 MB", "ambiguous"),
        ("1.500.000", "ambiguous"),
        ("8 gigs", "unknown unit 'gigs'"),
        ("-1G", "negative"),
        (0.25, "not a whole number"),
        ("150%", "100% or less"),
        ("", "not a size"),
        (True, "not a size"),
        (None, "not a size"),
        (float("inf"), "not a size"),
    ],
)
def test_a_bad_size_is_refused_with_its_reason(text, complaint):
    with pytest.raises(ConfigError, match=complaint):
        parse_size(text, total=1000)


def test_a_percentage_needs_a_total():
    with pytest.raises(ConfigError, match="give a size"):
        parse_size("25%")


@pytest.mark.parametrize(
    ("size", "text"),
    [(0, "0 B"), (1023, "1023 B"), (1536, "1.5 KiB"), ((1 << 20) - 1, "1 MiB"), (8 << 30, "8 GiB")],
)
def test_sizes_are_shown_in_the_largest_unit_that_fits(size, text):
    assert format_size(size) == text


@seed(0)
@given(st.integers(0, 1 << 60))
def test_a_shown_size_reads_back_to_about_the_same(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)
