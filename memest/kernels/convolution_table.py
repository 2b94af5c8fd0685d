"""The measured workspaces of common convolutions, where the trees predict another size.

calibration/common_layers.py writes the table. It is a sorted array of little-endian 64-bit entries, so that it is
searched without being parsed: 36 bits of a hash of the layer and direction, 4 for the batch and 24 for the size.
"""

from __future__ import annotations

import sys
from array import array
from bisect import bisect_left
from functools import cache
from hashlib import blake2b
from pathlib import Path

from memest.kernels.convolution_plans import Direction, Problem, data_file

TABLE = Path(__file__).with_name("convolution_h100.bin")
BATCHES = (1, 2, 3, 4, 8, 16, 24, 32, 48, 64, 128, 256, 512, 1024)  # a second derivative has channels as its batch
BLOCK = 512  # the allocator's smallest unit, in which sizes are stored
_SIZE_BITS, _BATCH_BITS = 24, 4
LARGEST = BLOCK * (2**_SIZE_BITS - 1)


def entry(problem: Problem, direction: Direction, size: int) -> int:
    return _first_entry(problem, direction) | BATCHES.index(problem.batch) << _SIZE_BITS | -(-size // BLOCK)


def measured_workspace(problem: Problem, direction: Direction) -> int | None:
    """None leaves it to the trees. Between two batches that they both miss, it is a straight line, as in one plan."""
    table, first = _table(problem.is_1d_or_3d), _first_entry(problem, direction)
    entries = table[bisect_left(table, first) : bisect_left(table, first + (1 << _SIZE_BITS + _BATCH_BITS))]
    sizes: dict[int, int] = {BATCHES[(each - first) >> _SIZE_BITS]: BLOCK * (each % 2**_SIZE_BITS) for each in entries}
    if not sizes or problem.batch in BATCHES or not 0 < (above := bisect_left(BATCHES, problem.batch)) < len(BATCHES):
        return sizes.get(problem.batch)
    low, high = BATCHES[above - 1 : above + 1]
    if low not in sizes or high not in sizes:
        return None
    return sizes[low] + (sizes[high] - sizes[low]) * (problem.batch - low) // (high - low)


def _first_entry(problem: Problem, direction: Direction) -> int:
    digest = blake2b(repr((*problem[1:], direction)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> _SIZE_BITS + _BATCH_BITS << _SIZE_BITS + _BATCH_BITS


@cache
def _table(is_1d_or_3d: bool) -> array[int]:
    table = array("Q", data_file(TABLE, is_1d_or_3d).read_bytes())
    if sys.byteorder == "big":
        table.byteswap()
    return table
