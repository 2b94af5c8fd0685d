"""The temporary storage that CUB, the library behind PyTorch's sorts and scans, asks for."""

from __future__ import annotations


def radix_sort_scratch(count: int, key: int, value: int, bits: int = 0) -> int:
    """A second buffer of the keys and of the values, and digit counts. `key` and `value` are the bytes of one."""
    return count * (key + value) + 17919


def scan_scratch(count: int) -> int:
    """A status word for each tile of a prefix sum."""
    return 1279
