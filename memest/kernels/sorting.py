"""The temporary storage that CUB, the library behind PyTorch's sorts and scans, asks for on an H100."""

from __future__ import annotations

from memest.units import round_up

_SORTED_BY_ONE_BLOCK = 2304
_DIGIT_COUNTS = 1024  # for each tile; twice as much for each pass over 8 bits of the keys
_DIGITS, _BLOCKS_AT_ONCE = 256, 6  # a block has a thread for each digit, and so many fit a multiprocessor's registers
# Up to so many rows, those of at least this length are shared among blocks.
_SHARED_ROWS = ((20, 20000), (40, 10000), (80, 8000), (199, 5000), (799, 3000), (4000, 800), (float("inf"), 400))


def radix_sort_scratch(count: int, key: int, value: int, bits: int = 0) -> int:
    """A second buffer of the keys and of the values, and counts. `key` and `value` are the bytes of one."""
    if count <= _SORTED_BY_ONE_BLOCK:
        return 1
    tiles, passes = -(-count // (4608 if key == 8 else 5376)), -(-bits // 8) if bits else key
    return round_up(count * key, 256) + round_up(count * value, 256) + _DIGIT_COUNTS * (tiles + 2 * passes) + 511


def scan_scratch(count: int) -> int:
    """A status word for each tile of a prefix sum."""
    return round_up(16 * (-(-count // 880) + 32), 256) + 511


def selection_scratch(rows: int, length: int, multiprocessors: int) -> tuple[int, ...]:
    """topk gives a long row to several blocks, each with a count for every digit. After mbtopk in TensorTopK.cu."""
    if length < next(shortest for most, shortest in _SHARED_ROWS if rows <= most):
        return ()
    per_thread = min(max(-(-rows * length // (multiprocessors * _BLOCKS_AT_ONCE * _DIGITS)), 4), 64)
    return 2 * _DIGITS * rows * -(-length // (per_thread * _DIGITS)), 4 * _DIGITS * rows


def compares_with_each(elements: int, candidates: int) -> bool:
    """Whether isin has so few candidates that it compares each with every element, and sorts nothing."""
    return bool(candidates < int(10 * elements**0.145))
