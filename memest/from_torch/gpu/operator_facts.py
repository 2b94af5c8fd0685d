"""What the recorder needs to know about an operator, looked up once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from memest.from_torch.gpu.operators.checked import is_checked
from memest.from_torch.gpu.private import (
    OpOverload,
    has_kernel,
    has_outputs,
    label_of,
    operand_positions,
    return_types,
    written_arguments,
)

# They change which storage a tensor has, or its shape, so their results can't come from a cache.
_RESHAPES_IN_PLACE = {"resize_", "resize_as_", "_resize_output_", "resize_storage_bytes_", "record_stream"}
_SHARES_STORAGE = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "_reshape_alias", "set_"}
# They are tagged as pointwise, but make their results before TensorIterator sees them.
_OWN_LAYOUT = {"native_dropout_backward", "clone", "masked_fill", "nan_to_num", "conj_physical", "_conj_physical"}
_HEAVY = ("convolution", "attention", "_cudnn_rnn", "pool")  # too slow on the CPU, and nobody branches on them
# With a dispatch mode on, autograd takes these forms where it would write into a tensor that it is about to drop.
_IN_PLACE_WITHOUT_A_MODE = {"add", "scatter_add", "scatter", "index_put", "index_add", "masked_scatter", "put"}


@dataclass(frozen=True, slots=True)
class Facts:
    func: OpOverload
    name: str  # without namespace and overload, as "add_"
    label: str  # as "aten::add_.Tensor"
    is_view: bool
    is_composite: bool  # it is spelled out in other operators, and reaches a mode only when autograd is off
    is_written_in_python: bool  # one of PyTorch's own custom operators, whose body can be traced
    is_cacheable: bool
    is_heavy: bool
    computes: bool  # it makes or writes a tensor
    may_hide_scratch: bool  # it is an ATen kernel that was never checked on a GPU
    is_sparse: bool
    copies_sparse: bool  # a view of a dense tensor, but a copy of a COO one
    operands: tuple[int, ...]  # their places, if TensorIterator lays the result out
    ignores_floats: bool  # its float arguments change no shape
    reads_only_shapes: bool
    may_run_in_place: bool
    writes: tuple[tuple[int, str], ...]
    rule: Callable[..., Any] | None


def facts_of(func: OpOverload, rule: Callable[..., Any] | None) -> Facts:
    label = label_of(func)
    name = label.partition("::")[2].partition(".")[0]
    writes, tags = written_arguments(func), func.tags
    reshapes = name in _RESHAPES_IN_PLACE or torch.Tag.inplace_view in tags
    is_spelled_out = has_kernel(func, "CompositeImplicitAutograd") and not has_kernel(func, "CPU")
    # Autograd marks the results of `chunk` and `narrow` as views, and refuses ones that their inner calls have marked.
    is_tracked_view = func.is_view and has_kernel(func, "ADInplaceOrView")
    is_iterated = (
        (torch.Tag.pointwise in tags or name in ("floor_divide", "heaviside"))
        and not writes
        and name not in _OWN_LAYOUT
    )
    computes = not reshapes and (bool(writes) or any("Tensor" in kind for kind in return_types(func)))
    is_elementwise = torch.Tag.pointwise in tags or name.startswith(("_foreach_", "_fused_")) or name == "fill_"
    return Facts(
        func,
        name,
        label,
        is_view=func.is_view or name in _SHARES_STORAGE,
        is_composite=is_spelled_out and rule is None and not is_tracked_view,
        is_written_in_python=label.startswith(("torch_nn::", "torch_attn::")),
        is_cacheable=not reshapes and "c10d" not in label and not has_outputs(func),
        is_heavy=any(word in name for word in _HEAVY),
        computes=computes,
        may_hide_scratch=label.startswith("aten::") and computes and not is_checked(name),
        is_sparse="sparse" in name,
        copies_sparse=name.rstrip("_") in ("t", "transpose", "permute", "unsqueeze", "select"),
        operands=tuple(operand_positions(func)) if is_iterated else (),
        ignores_floats=is_elementwise and name != "_foreach_norm",
        reads_only_shapes=name.endswith("_like") or name.startswith(("new_", "empty")),
        may_run_in_place=name in _IN_PLACE_WITHOUT_A_MODE,
        writes=() if reshapes else writes,
        rule=rule,
    )
