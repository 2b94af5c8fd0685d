"""The table of rules for what CUDA kernels take from the arena besides their outputs.

A rule gets the node's first output, its inputs (None where one is left out) and its attributes. It returns the sizes of
buffers that are all alive at once. Tables of a few bytes count too, because each may cut a large free chunk in two.
"""

from __future__ import annotations

from memest.from_onnx.graph import DTYPE_BITS, Tensor
from memest.registry import Registry

RULES = Registry()
rule = RULES.register


def width(tensor: Tensor) -> int:
    """The bytes of one element."""
    return DTYPE_BITS[tensor.dtype] // 8
