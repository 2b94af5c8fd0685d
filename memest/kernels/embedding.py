"""The gradient of an embedding table, after ATen/native/cuda/Embedding.cu and EmbeddingBackwardKernel.cu."""

from __future__ import annotations

from math import prod

from memest.kernels.dtypes import element_size, is_half
from memest.kernels.layout import Layout, dense
from memest.kernels.memory import Memory, Result, briefly, copy_size, holding
from memest.kernels.sorting import radix_sort_scratch, scan_scratch
from memest.units import round_up

_MOST_UNSORTED_INDICES = 3072
_ROWS_PER_PARTIAL_SUM = 10


def embedding_backward(
    memory: Memory[Result], dy: Layout, indices: Layout, rows: int, deterministic: bool = False, of_bags: bool = False
) -> Result:
    """A few indices are added one by one. More are sorted, and each run of equal ones is summed in parts, in fp32."""
    count, table = prod(indices.shape), dense((rows, dy.shape[-1]), dy.dtype)
    with holding(memory, copy_size(indices), copy_size(dy)):
        if count <= _MOST_UNSORTED_INDICES and not of_bags:
            return memory.empty(table)
        index = element_size(indices.dtype)
        with holding(memory, index * count, index * count):
            briefly(memory, index * count, radix_sort_scratch(count, index, index))
            return sum_sorted_rows(memory, table, count, index, may_race=not (deterministic or of_bags))


def sum_sorted_rows(memory: Memory[Result], table: Layout, count: int, index: int, may_race: bool = True) -> Result:
    """`index` is the bytes of one index."""
    result = memory.empty(table)
    runs = min(count, table.shape[0])
    parts = count // _ROWS_PER_PARTIAL_SUM + runs
    with holding(memory, index * count, 8):
        briefly(memory, index * count, scan_scratch(count))
        with holding(memory, index * runs, index * runs):
            memory.scratch(scan_scratch(runs))
            if may_race and _adds_atomically(memory, runs, parts, table.shape[1]):
                briefly(memory, 8, index * parts, index * parts, 4 * prod(table.shape) * is_half(table.dtype))
            else:
                briefly(memory, 8, index * parts, max(4, element_size(table.dtype)) * parts * table.shape[1])
    return result


def _adds_atomically(memory: Memory[object], runs: int, parts: int, width: int) -> bool:
    """A table of a few rows would leave the GPU idle, so its parts are added straight into the gradient."""
    threads = round_up(width, 32)
    blocks = -(-runs * threads // min(threads, 1024))
    return blocks < 4 * (memory.gpu.multiprocessors or 132) and parts > 4 * blocks
