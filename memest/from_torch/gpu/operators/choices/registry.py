"""The table of composite operators that behave otherwise on CUDA than on the meta device.

A choice takes the target, the operator's own implementation, and then the operator's arguments. It is called when the
first of those is on the GPU. It runs above autograd, so what it calls is differentiated and recorded as usual.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from memest.hardware.gpu import Gpu
from memest.registry import Registry

Original = Callable[..., Any]


@dataclass(frozen=True, slots=True)
class Target:
    gpu: Gpu
    torch_version: tuple[int, int]
    assume: Callable[[str], None]
    kept: dict[str, Tensor] = field(default_factory=dict)  # what PyTorch allocates once and never frees


CHOICES = Registry()
choice = CHOICES.register
