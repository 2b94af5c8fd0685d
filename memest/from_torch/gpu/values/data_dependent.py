"""Operators that read values: those that return them to Python, and those whose results' sizes depend on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operator_facts import Facts
from memest.from_torch.gpu.private import tree_map_only
from memest.from_torch.gpu.tensors import CPU, META, is_parameter, tensors_in
from memest.from_torch.gpu.values.distinct import most_distinct
from memest.from_torch.gpu.values.host_results import is_large
from memest.from_torch.gpu.values.list_indices import running_list_index
from memest.from_torch.gpu.values.selections import Selection, most_true_places, places_of
from memest.from_torch.gpu.values.skipped_kernels import doubt_if_never_written
from memest.from_torch.gpu.values.values import Grade, View, can_carry, holding
from memest.notes import deciding
from memest.registry import Registry

if TYPE_CHECKING:
    from memest.from_torch.gpu.dispatching.dispatch import Dispatch

aten = torch.ops.aten

STAND_INS = "Values that depend on the weights are read as stand-ins, so a real run may branch otherwise at"
UPPER_BOUNDS = deciding("Sizes that depend on the weights are taken at their upper bound at", "bounded")
EQUAL_SHARES = deciding(
    "Sizes that follow from a choice by the weights assume that each expert or class gets an equal share at",
    "activations",
)

# By name. A kernel returns NotImplemented for a call that needs no values.
KERNELS = Registry()
value_kernel = KERNELS.register


def selects_on_the_cpu(facts: Facts, args: Sequence[Any]) -> bool:
    if facts.name == "index":
        return any(each.dtype == torch.bool for each in tensors_in(args[1]))
    return facts.name in ("masked_select", "nonzero", "_unique2", "unique_dim")


def read(dispatch: Dispatch, tensor: Tensor) -> Tensor:
    """The values of a tensor, for the user's code."""
    if tensor.is_cpu:
        return tensor
    view = dispatch.values.view_of(tensor)
    values = view.read()
    doubt_if_never_written(dispatch.recorder, view)
    if view.grade != Grade.KNOWN and tensor.numel():
        dispatch.recorder.guess(EQUAL_SHARES if view.grade == Grade.SHARED and tensor.dim() else STAND_INS)
        dispatch.recorder.readings.note(is_array=False)
    return values


def to_host(dispatch: Dispatch, tensor: Tensor, kwargs: dict[str, Any]) -> Tensor:
    layout: Tensor = aten._to_copy.default(tensor, **{**kwargs, "device": META})
    if kwargs["device"].type == "meta":
        return layout
    block = dispatch.recorder.block_of(tensor)
    if dispatch.host.state.is_made_by_a_keeper(layout):
        return dispatch.host.state.like(layout)
    if block and block.value is None and block.buffer.kind in ("weights", "optimizer"):
        return dispatch.host.blank_like(layout)
    if _holds_nothing(dispatch, tensor, layout.dtype):
        return dispatch.host.results.stand_ins_like(layout)
    copy = torch.empty_like(layout, device=CPU).copy_(read(dispatch, tensor))
    return dispatch.host.results.add_guessed(copy) if dispatch.values.view_of(tensor).grade == Grade.GUESSED else copy


def _holds_nothing(dispatch: Dispatch, tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether a copy on the CPU can do without this tensor's own stand-ins. If so, it notes the place."""
    view = dispatch.values.view_of(tensor)
    is_plain_float = view.value is None and tensor.is_floating_point() and dtype.is_floating_point
    if not is_plain_float and (view.grade == Grade.KNOWN or not is_large(tensor)):
        return False
    if tensor.numel():
        dispatch.recorder.guess(STAND_INS)
    doubt_if_never_written(dispatch.recorder, view)
    return True


@value_kernel("copy_")
def _copy(dispatch: Dispatch, facts: Facts, target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not target.is_cpu:
        return NotImplemented
    host = dispatch.host
    if is_parameter(target) or host.is_blank(target):
        return target
    if not _holds_nothing(dispatch, source, target.dtype):
        return target.copy_(read(dispatch, source))
    return target if host.results.skips_writing_to(target) else target.copy_(host.results.stand_ins_like(source))


@value_kernel("_local_scalar_dense")
def _item(dispatch: Dispatch, facts: Facts, tensor: Tensor) -> Any:
    return read(dispatch, tensor).item()


@value_kernel("equal", "allclose")
def _compare(dispatch: Dispatch, facts: Facts, first: Tensor, second: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not can_carry(first):
        dispatch.recorder.guess(STAND_INS)
        return first.shape == second.shape
    return facts.func(read(dispatch, first), read(dispatch, second), *args, **kwargs)


@value_kernel("_is_all_true", "_is_any_true")
def _check(dispatch: Dispatch, facts: Facts, condition: Tensor) -> Any:
    """PyTorch validates arguments with these, as in torch.distributions. Stand-ins must not fail the check."""
    if dispatch.values.view_of(condition).grade == Grade.KNOWN:
        return NotImplemented
    return adopt_values(dispatch, facts, torch.tensor(facts.name == "_is_all_true", device=CPU), Grade.KNOWN)


@value_kernel("_assert_async", "_linalg_check_errors", "record_stream")
def _nothing(dispatch: Dispatch, facts: Facts, *args: Any, **kwargs: Any) -> None:
    return None


@value_kernel("nonzero")
def _nonzero(dispatch: Dispatch, facts: Facts, mask: Tensor) -> Tensor:
    view = dispatch.values.view_of(mask)
    if _is_usable(dispatch, view):
        found = view.read().nonzero().t().contiguous().t()
        dispatch.recorder.selections += view.grade == Grade.KNOWN and len(found) < mask.numel()
        return adopt_values(dispatch, facts, found, view.grade)
    count, shape = most_true_places(view), tuple(mask.shape)

    def first_places() -> Tensor:
        return torch.stack(torch.unravel_index(torch.arange(count, device=CPU), shape), 1)

    places = torch.empty(mask.dim(), count, dtype=torch.int64, device=META).t()
    return adopt_assumed(dispatch, facts, places, first_places, selection=places_of(view))


@value_kernel("index")
def _index(dispatch: Dispatch, facts: Facts, tensor: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """A mask becomes the indices of its true places, as in the real kernel."""
    if tensor.is_cpu:
        return facts.func(tensor, [None if each is None else read(dispatch, each) for each in indices])
    _adopt_lists(dispatch, facts, indices)
    if not any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in indices):
        return NotImplemented
    expanded: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            expanded.append(index)
        elif index.shape != (indexed := tensor.shape[len(expanded) : len(expanded) + index.dim()]):
            raise IndexError(f"The shape of the mask {[*index.shape]} does not match the indexed axes {[*indexed]}")
        else:
            is_guessed = index in dispatch.host.results.guessed  # on the CPU, where nothing would bound it
            places = _nonzero(dispatch, facts, index) if is_guessed else dispatch.call(aten.nonzero.default, index)
            expanded += places.unbind(1)
    return dispatch.call(facts.func, tensor, expanded)


@value_kernel("index_put_")
def _index_put(
    dispatch: Dispatch, facts: Facts, tensor: Tensor, indices: Sequence[Tensor | None], *_: Any, **__: Any
) -> Any:
    _adopt_lists(dispatch, facts, indices)
    return NotImplemented


def _adopt_lists(dispatch: Dispatch, facts: Facts, indices: Sequence[Tensor | None]) -> None:
    """C++ code converts a Python list to a tensor on its own, without calling an operator."""
    for index in tensors_in(indices):
        if index.is_meta and not dispatch.recorder.block_of(index):
            if (values := running_list_index(index)) is None:
                dispatch.adopt(index, facts.name)
            else:
                _adopt(dispatch, facts, index, values.detach, Grade.KNOWN)


@value_kernel("masked_select")
def _masked_select(dispatch: Dispatch, facts: Facts, tensor: Tensor, mask: Tensor) -> Any:
    tensor, mask = aten.broadcast_tensors([aten.atleast_1d(tensor), aten.atleast_1d(mask)])
    return dispatch.call(aten.index.Tensor, tensor, [mask])


@value_kernel("repeat_interleave", "bincount", "_unique", "_unique2", "unique_dim", "unique_consecutive")
def _sized_by_values(dispatch: Dispatch, facts: Facts, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("output_size") is not None:
        return NotImplemented
    view = dispatch.values.view_of(tensor)
    call = dispatch.values.call_of(facts.func, (tensor, *args), kwargs)
    dispatch.recorder.selections += view.grade == Grade.KNOWN
    if not _is_usable(dispatch, view, STAND_INS if "unique" not in facts.name else UPPER_BOUNDS):
        if "unique" in facts.name:
            return tuple(adopt_values(dispatch, facts, each, call.grade) for each in most_distinct(facts, call, tensor))
        doubt_if_never_written(dispatch.recorder, view)
        if facts.name == "repeat_interleave":
            call.args[0] = view.read().clamp(min=1)
    return tree_map_only(Tensor, lambda each: adopt_values(dispatch, facts, each, call.grade), call.run())


def _is_usable(dispatch: Dispatch, view: View, otherwise: str = UPPER_BOUNDS) -> bool:
    """Whether a size can be worked out from these values. It notes the place unless they are the true ones."""
    if view.grade != Grade.GUESSED:
        view.read()  # the grade falls if the CPU can't compute them
    if view.grade != Grade.KNOWN and 0 not in view.shape:
        dispatch.recorder.guess(EQUAL_SHARES if view.grade == Grade.SHARED else otherwise)
    return view.grade != Grade.GUESSED


def adopt_values(dispatch: Dispatch, facts: Facts, values: Tensor, grade: Grade) -> Tensor:
    tensor = torch.empty_strided(values.shape, values.stride(), dtype=values.dtype, device=META)
    return _adopt(dispatch, facts, tensor, lambda: values, grade)


def adopt_assumed(
    dispatch: Dispatch, facts: Facts, tensor: Tensor, compute: Callable[[], Tensor], selection: Selection | None = None
) -> Tensor:
    """For a size at its upper bound. Later sizes are worked out from these values, so that they agree with it."""
    block = dispatch.recorder.block_of(_adopt(dispatch, facts, tensor, compute, Grade.SHARED))
    assert block is not None and block.value is not None
    block.buffer.is_bounded, block.value.selection, dispatch.values.has_bounds = True, selection, True
    return tensor


def _adopt(dispatch: Dispatch, facts: Facts, tensor: Tensor, compute: Callable[[], Tensor], grade: Grade) -> Tensor:
    block = dispatch.recorder.block_of(dispatch.adopt(tensor, facts.name))
    assert block is not None
    block.value = holding(compute, View.of(tensor, None, block.buffer.size), grade)
    return tensor
