"""What the fused attention kernels allocate, and in which order, as recorded on an H100 with torch 2.11.

Operands are [batch, heads, length, head size]. memest.kernels.attention picks the kernel and sizes its scratch.
"""

from __future__ import annotations

from typing import Generic, NamedTuple

from memest.kernels.attention import Attention, Backend, attention_backward_scratch, attention_forward_scratch
from memest.kernels.layout import Layout, dense, like, same_strides, size_of
from memest.kernels.memory import Memory, Result, briefly, holding
from memest.units import round_up

_COUNTER = dense((), "int64")


class Attended(NamedTuple, Generic[Result]):
    """All of it is saved for backward."""

    output: Result
    log_sums: Result | None  # of each row's exponentials, from which backward recomputes the scores
    random_state: list[Result]


def _heads_inside(layout: Layout) -> Layout:
    """Stored as [batch, length, heads, head size], so that merging the heads copies nothing."""
    return dense(layout.shape, layout.dtype, (3, 1, 2, 0))


def _arranged(layout: Layout, backend: Backend) -> Layout:
    return _heads_inside(layout) if backend == "efficient" else like(layout)


def attention_forward(memory: Memory[Result], att: Attention, backend: Backend, q: Layout) -> Attended[Result]:
    random_state = []
    if backend == "cudnn":
        memory.use_library("cudnn")
        random_state = [memory.empty(_COUNTER), memory.empty(_COUNTER)]
    output = memory.empty(_arranged(q._replace(shape=(*q.shape[:-1], att.value_size or att.head_size)), backend))
    log_sums = None
    if att.needs_gradient or backend == "flash":
        queries = round_up(att.queries, 32) if backend == "efficient" else att.queries
        log_sums = memory.empty(dense((att.batch, att.heads, queries), "float32"))
    with holding(memory, *attention_forward_scratch(att, backend, memory.gpu.multiprocessors or 132)):
        if backend == "flash":
            random_state = [memory.empty(dense((2,), "uint64")), memory.empty(dense((), "uint64"))]
    return Attended(output, log_sums, random_state)


def attention_backward(
    memory: Memory[Result], att: Attention, backend: Backend, dy: Layout, y: Layout, operands: list[Layout]
) -> list[Result]:
    """The gradients of q, k and v; then the mask's, if it needs one, at the size of the scores with padded rows."""
    if backend == "cudnn":
        memory.use_library("cudnn")
    rearranged = {"flash": (dy, y), "efficient": (dy,)}.get(backend, ())
    with holding(memory, *(size_of(x) for x in rearranged if not same_strides(x, _heads_inside(x)))):
        results = [memory.empty(_arranged(layout, backend)) for layout in operands]
        if att.mask_needs_gradient:
            results.append(memory.empty(dense((att.batch, att.heads, att.queries, round_up(att.keys, 16)), dy.dtype)))
        with holding(memory, size_of(dy) if backend == "cudnn" and dy.strides[-1] != 1 else 0):
            run_attention_backward(memory, att, backend)
    return results


def run_attention_backward(memory: Memory[object], att: Attention, backend: Backend) -> None:
    """Call it once the gradients exist."""
    sizes = attention_backward_scratch(att, backend, memory.gpu.multiprocessors or 132)
    if backend == "efficient" and not att.half:
        # The product of dy and y, and its row sums before they are transposed, go before the kernel runs.
        *earlier, row_sums, tiles = sizes
        held = [memory.scratch(size) for size in (*earlier, row_sums)]
        del held[:-1]
        memory.scratch(tiles)
    else:
        briefly(memory, *sizes)
