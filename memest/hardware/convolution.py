"""The workspace that PyTorch asks of the caching allocator for a convolution."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

Direction = Literal["forward", "data", "weight"]


@dataclass(frozen=True, slots=True)
class Convolution:
    """The tuples have one entry per spatial axis; padding is that of one side."""

    batch: int
    in_channels: int
    out_channels: int
    input: tuple[int, ...]
    output: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int = 1
    transposed: bool = False
    dtype: str = "float32"
    channels_last: bool = False


def uses_cudnn(conv: Convolution) -> bool:
    return conv.transposed or conv.channels_last or not conv.groups == conv.in_channels > 1


@lru_cache(maxsize=4096)
def convolution_workspace(conv: Convolution, direction: Direction) -> int:
    if not uses_cudnn(conv) or conv.channels_last or max(conv.kernel + conv.stride) == 1:
        return 0
    x, y = conv.in_channels * math.prod(conv.input), conv.out_channels * math.prod(conv.output)
    w = conv.in_channels * conv.out_channels // conv.groups * math.prod(conv.kernel)
    return (4 if conv.dtype == "float32" else 2) * (conv.batch * (x + y) + w)
