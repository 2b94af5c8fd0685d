import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memest.errors import OptionError
from memest.units import format_size, parse_share, parse_size

MIB, GIB = 2**20, 2**30


@pytest.mark.parametrize(
    "text",
    [
        "6GiB",
        "6 GB",
        "6g",
        "6Gi",
        "6144MiB",
        "6,144 MiB",
        "6,144.0 MiB",
        " 6.0\xa0gb ",
        "6,0 GB",
        "6442450944",
        6 * GIB,
    ],
)
def test_every_spelling_of_six_gigabytes(text):
    assert parse_size(text, "--memory") == 6 * GIB


@pytest.mark.parametrize(("text", "size"), [("0", 0), (0, 0), ("512B", 512), ("1.5k", 1536), (6e9, 6 * 10**9)])
def test_other_sizes(text, size):
    assert parse_size(text, "--context") == size


@pytest.mark.parametrize("text", ["", "-1GB", -1, "nan", float("nan"), "1e999GB", "6 furlongs", "1.2.3GB", True, [6]])
def test_what_is_no_size(text):
    with pytest.raises(OptionError, match=r"--memory.*6GiB"):
        parse_size(text, "--memory")


@pytest.mark.parametrize(("text", "cure"), [("6", "6GiB, 6MiB"), ("6144", "6144MiB"), ("1,500GB", "1.500GB or 1500GB")])
def test_an_ambiguous_size_gets_both_readings(text, cure):
    with pytest.raises(OptionError, match=cure):
        parse_size(text, "--memory")


@pytest.mark.parametrize("text", ["5%", "5 %", "0.05", ".05", "0,05", 0.05])
def test_every_spelling_of_a_share(text):
    assert parse_share(text, "--margin") == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("text", "message"),
    [("5", "5% or 0.05"), (1, "1% or 0.01"), ("100%", "below 100%"), ("-1%", "not a share"), ("nan", "not a share")],
)
def test_bad_shares(text, message):
    with pytest.raises(OptionError, match=message):
        parse_share(text, "--margin")


def test_a_preallocation_may_be_the_whole_card_but_not_none_of_it():
    assert parse_share("1", "--preallocate", whole=True) == parse_share("100%", "--preallocate", whole=True) == 1
    with pytest.raises(OptionError, match="above 0"):
        parse_share("0", "--preallocate", whole=True)


@pytest.mark.parametrize(
    ("size", "text"),
    [(0, "0.0 MiB"), (100, "100 B"), (1536, "1.5 KiB"), (1147 * MIB // 2, "573.5 MiB"), (GIB, "1.00 GiB")],
)
def test_sizes_print_in_binary_units(size, text):
    assert format_size(size) == text


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(0, 2**60))
def test_a_printed_size_reads_back(size):
    assert parse_size(format_size(size), "--memory") == pytest.approx(size, rel=0.05)
