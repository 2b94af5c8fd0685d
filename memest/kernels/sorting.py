"""The temporary storage that CUB, the library behind PyTorch's sorts and scans, asks for on an H100."""

from __future__ import annotations

from memest.units import round_up

_SORTED_BY_ONE_BLOCK = 2304
_DIGIT_COUNTS = 1024  # for each tile; twice as much for each pass over 8 bits of the keys


def radix_sort_scratch(count: int, key: int, value: int, bits: int = 0) -> int:
    """A second buffer of the keys and of the values, and counts. `key` and `value` are the bytes of one."""
    if count <= _SORTED_BY_ONE_BLOCK:
        return 1
    tiles, passes = -(-count // (4608 if key == 8 else 5376)), -(-bits // 8) if bits else key
    return round_up(count * key, 256) + round_up(count * value, 256) + _DIGIT_COUNTS * (tiles + 2 * passes) + 511


def scan_scratch(count: int) -> int:
    """A status word for each tile of a prefix sum."""
    return round_up(16 * (-(-count // 880) + 32), 256) + 511
