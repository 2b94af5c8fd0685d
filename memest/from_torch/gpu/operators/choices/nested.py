"""Nested tensors. The jagged layout is Python code over a dense buffer, so it runs as it is.

The strided layout is C++ code that refuses the meta device. A jagged tensor, with the same buffer, stands in for it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.nn import functional

from memest.from_torch.gpu.operators.choices.registry import Original
from memest.notes import deciding

Assume = Callable[[str], None]

# They mark the stand-ins, since what is computed from a jagged tensor shares its offsets.
STRIDED_OFFSETS: WeakSet[torch.UntypedStorage] = WeakSet()
_PADDED = deciding(
    "A nested tensor that is ragged along several axes is counted as if all but the first were padded.", "activations"
)


def nested_tensor(assume: Assume, original: Original, parts: Any, *args: Any, **options: Any) -> Any:
    """For torch.nested.nested_tensor and as_nested_tensor."""
    device, layout = options.get("device"), options.get("layout")
    is_on_gpu = (
        torch.device(device).type == "cuda" if device else any(getattr(each, "is_cuda", False) for each in parts)
    )
    if not is_on_gpu or layout == torch.jagged:
        return original(parts, *args, **options)
    if not isinstance(parts, Tensor):
        parts = _ragged_along_one_axis(assume, [torch.as_tensor(each) for each in parts])
    return _standing_in(original(parts, *args, **options | {"layout": torch.jagged}))


def _standing_in(jagged: Any) -> Any:
    STRIDED_OFFSETS.add(jagged.offsets().untyped_storage())
    return jagged


def _ragged_along_one_axis(assume: Assume, parts: Sequence[Tensor]) -> list[Tensor]:
    longest = [max(sizes) for sizes in zip(*(each.shape for each in parts))]
    ragged = [axis for axis, size in enumerate(longest) if any(each.shape[axis] != size for each in parts)]
    if len(ragged) < 2:
        return list(parts)
    assume(_PADDED)

    def padding(x: Tensor) -> list[int]:
        missing = [longest[axis] - x.shape[axis] if axis in ragged[1:] else 0 for axis in range(x.dim())]
        return [side for size in reversed(missing) for side in (0, size)]

    return [functional.pad(each, padding(each)) for each in parts]


def to_gpu_as_jagged(assume: Assume, x: Tensor, device: torch.device | None, dtype: torch.dtype | None) -> Any:
    """For a strided nested tensor that was made on the CPU, and is on its way to the GPU."""
    jagged = torch.nested.as_nested_tensor(_ragged_along_one_axis(assume, x.unbind()), layout=torch.jagged)
    return _standing_in(jagged.to(device, dtype))
