"""What a strided nested tensor's kernels take beyond those of the jagged tensor that stands in for it.

After ATen/native/nested/{NestedTensorMath,NestedTensorBackward,cuda/NestedTensorTransformerFunctions}.cpp.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from memest.from_torch.gpu.dispatching.fallbacks import LARGE_BYTES
from memest.from_torch.gpu.dispatching.live_memory import LiveMemory
from memest.from_torch.gpu.operator_facts import Facts
from memest.from_torch.gpu.operators.choices.nested import STRIDED_OFFSETS
from memest.from_torch.gpu.private import inner_tensors
from memest.from_torch.gpu.tensors import tensors_in
from memest.kernels.memory import briefly
from memest.notes import Note
from memest.registry import Registry

if TYPE_CHECKING:
    from memest.from_torch.gpu.dispatching.dispatch import Dispatch

_UNCHECKED = (
    "{} at {} works on a large nested tensor of the strided layout, and the scratch memory of its CUDA kernel is not "
    "known. Use `layout=torch.jagged`, or measure the job on a GPU with `memest verify`."
)
# Like pointwise operators, they work on the buffer as it is, in both layouts.
_ALIKE = {
    "_to_copy", "clone", "copy_", "linear", "linear_backward", "native_dropout", "native_layer_norm",
    "native_layer_norm_backward",
}  # fmt: skip
_SCRATCH = Registry()


def before_nested_operator(dispatch: Dispatch, facts: Facts, args: tuple[Any, ...]) -> None:
    """For a call with tensor subclasses, before they unwrap."""
    wrapped = [inner_tensors(each) or [each] for each in tensors_in(args)]
    plain = (each for parts in wrapped for each in parts if type(each) is Tensor and each.layout == torch.strided)
    if not any(each.untyped_storage() in STRIDED_OFFSETS for each in plain):
        return
    if scratch := _SCRATCH.get(facts.name):
        scratch(LiveMemory(dispatch, facts), *args)
    elif _may_differ(facts) and sum(parts[0].nbytes for parts in wrapped) >= LARGE_BYTES:
        dispatch.recorder.doubt(Note(_UNCHECKED, facts.label, dispatch.recorder.lines.place()))


def _may_differ(facts: Facts) -> bool:
    is_alike = facts.name in _ALIKE or facts.reads_only_shapes or torch.Tag.pointwise in facts.func.tags
    is_spelled_out = facts.is_composite and facts.name != "matmul"  # both layouts have their own matmul
    return facts.computes and not (is_alike or is_spelled_out or facts.is_view or facts.name.startswith("_nested_get"))


@_SCRATCH.register("to_padded_tensor")
def _pad(memory: LiveMemory, x: Tensor, padding: float, size: list[int] | None = None) -> None:
    """For what the CUDA kernel doesn't take, such as bf16, each part is padded in a copy and the copies are stacked."""
    values, offsets, *_ = inner_tensors(x)
    if values.dim() > 3 or values.dtype not in (torch.float16, torch.float32, torch.float64):
        lengths = memory.dispatch.values.view_of(offsets).read().diff()
        padded = values.nbytes // max(1, int(lengths.sum())) * int(lengths.max()) * len(lengths)
        briefly(memory, padded, padded, torch.Size(size).numel() * values.itemsize if size else 0)


@_SCRATCH.register("_nested_from_padded_tensor")
def _unpad(memory: LiveMemory, padded: Tensor, offsets: Tensor, _: Tensor, ragged_axis: int = 1, *rest: Any) -> None:
    """The gradient of padding. Without a CUDA kernel, it stacks a mask for each part and selects by that."""
    if padded.dim() != 3 or padded.dtype not in (torch.float16, torch.float32):
        total = int(memory.dispatch.values.view_of(offsets).read()[-1])
        kept = padded.numel() // max(1, len(padded) * padded.shape[ragged_axis]) * total
        briefly(memory, padded.numel(), padded.numel(), 8 * padded.dim() * kept, padded.itemsize * kept)


@_SCRATCH.register("native_dropout_backward")
def _dropout_gradient(memory: LiveMemory, dy: Tensor, *_: Any) -> None:
    """It multiplies by the mask and by the scale in two steps."""
    briefly(memory, *[inner_tensors(dy)[0].nbytes] * 2)
