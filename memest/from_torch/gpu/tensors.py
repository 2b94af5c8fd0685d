"""Small questions about tensors that are asked for every operator, so they are written for speed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

META, CPU = torch.device("meta"), torch.device("cpu")
PLAIN_TENSORS = frozenset((Tensor, nn.Parameter))
NO_TENSORS = frozenset(
    (int, float, bool, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
)
broadcast_shapes: Callable[..., torch.Size] = torch.broadcast_shapes


def tensors_in(item: Any) -> list[Tensor]:
    """The tensors in a tensor, or in lists and tuples of any depth."""
    if type(item) in PLAIN_TENSORS:
        return [item]
    if not isinstance(item, (list, tuple)):
        return [item] if isinstance(item, Tensor) else []
    found = []
    for each in item:
        if (kind := type(each)) in PLAIN_TENSORS:
            found.append(each)
        elif kind not in NO_TENSORS:
            found += tensors_in(each)
    return found


def is_parameter(tensor: Tensor) -> bool:
    """`isinstance` alone would call Python code for each plain tensor."""
    return type(tensor) is not Tensor and (type(tensor) is nn.Parameter or isinstance(tensor, nn.Parameter))


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of storage a tensor spans."""
    return 0 if 0 in shape else 1 + sum((length - 1) * stride for length, stride in zip(shape, strides))
