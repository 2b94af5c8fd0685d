"""Convolutions without cuDNN, after ATen/native/cuda/{ConvolutionMM2d,NaiveDilatedConvolution}.cu and their kin.

They unfold one sample at a time into a buffer of columns, which cuBLAS multiplies. Groups run in turn, and are joined.
"""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING

from memest.kernels.cublas import use_cublas
from memest.kernels.dtypes import element_size
from memest.kernels.layout import Layout, dense, size_of
from memest.kernels.memory import Memory, Result, briefly, copy_size, holding

if TYPE_CHECKING:
    from memest.kernels.convolution import Convolution


def _columns(conv: Convolution, is_forward: bool) -> int:
    """A value for each channel of a group, each place in the kernel, and each place of the smaller image."""
    is_pointwise = max(*conv.kernel, *conv.stride, *conv.dilation) == 1 and not any(conv.padding)
    if is_pointwise and (not is_forward if conv.transposed else is_forward and len(conv.input) < 3):
        return 0
    channels, places = (conv.out_channels, conv.input) if conv.transposed else (conv.in_channels, conv.output)
    return channels // conv.groups * prod(conv.kernel) * prod(places) * element_size(conv.dtype)


def _group_copy(conv: Convolution, layout: Layout) -> int:
    """One group's channels are not contiguous in a batch."""
    return size_of(layout) // conv.groups if conv.batch > 1 or copy_size(layout) else 0


def unfolded_forward(memory: Memory[Result], conv: Convolution, x: Layout, weight: Layout) -> Result:
    y = dense((conv.batch, conv.out_channels, *conv.output), x.dtype)
    scratch = _columns(conv, True), conv.transposed * prod(conv.output) * element_size(x.dtype)  # ones add the bias
    with holding(memory, copy_size(x), copy_size(weight)):
        use_cublas(memory)
        if conv.groups == 1:
            with holding(memory, size_of(x) * (conv.transposed and len(conv.input) == 3)):  # resized from this size
                result = memory.empty(y)
            briefly(memory, *scratch)
            return result
        with holding(memory, size_of(y)):
            briefly(memory, _group_copy(conv, dense(x.shape, x.dtype)), *scratch)
            return memory.empty(y)


def unfolded_backward(
    memory: Memory[Result], conv: Convolution, dy: Layout, x: Layout, weight: Layout, wanted: tuple[bool, ...]
) -> tuple[Result | None, Result | None]:
    gradients = [dense(each.shape, each.dtype) if wants else None for each, wants in zip((x, weight), wanted)]
    with holding(memory, copy_size(x), copy_size(weight)):
        use_cublas(memory)
        if conv.groups == 1:
            with holding(memory, copy_size(dy)):
                of_x, of_weight = (layout and memory.empty(layout) for layout in gradients)
                briefly(memory, _columns(conv, False))
            return of_x, of_weight
        with holding(memory, *(size_of(layout) for layout in gradients if layout)):
            briefly(memory, _group_copy(conv, dy), _group_copy(conv, dense(x.shape, x.dtype)), _columns(conv, False))
            of_x, of_weight = (layout and memory.empty(layout) for layout in gradients)
    return of_x, of_weight
