"""Sends a call with sparse tensors to its kernel, and says so when there is none."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from memest.from_torch.gpu.dispatching.fallbacks import MEASURE
from memest.from_torch.gpu.dispatching.live_memory import LiveMemory
from memest.from_torch.gpu.dispatching.sparse.arithmetic import on_values
from memest.from_torch.gpu.dispatching.sparse.parts import SPARSE_KERNELS, is_sparse
from memest.from_torch.gpu.operator_facts import Facts
from memest.from_torch.gpu.private import return_types, tree_map_only
from memest.from_torch.gpu.spare_key import find_operator
from memest.from_torch.gpu.tensors import META, tensors_in
from memest.notes import Note

if TYPE_CHECKING:
    from memest.from_torch.gpu.dispatching.dispatch import Dispatch

_UNCOUNTED = "The memory that {} takes for sparse tensors at {} is not counted. {}"


def run_sparse(dispatch: Dispatch, facts: Facts, args: Any, kwargs: dict[str, Any]) -> Any:
    if (
        facts.name.startswith("_foreach_")
        and (result := _one_by_one(dispatch, facts, args, kwargs)) is not NotImplemented
    ):
        return result
    if not (facts.writes or any("Tensor" in kind for kind in return_types(facts.func))):  # it only asks
        return None if facts.name.startswith("_validate") else facts.func(*args, **kwargs)
    kernel: Callable[..., Any] | None = SPARSE_KERNELS.get(facts.name)
    kernel = kernel or (on_values if torch.Tag.pointwise in facts.func.tags else None)
    if kernel and "out" not in kwargs:
        with dispatch.installed():
            result = kernel(LiveMemory(dispatch, facts), *args, **kwargs)
        if result is not NotImplemented:
            return result
    dispatch.recorder.doubt(Note(_UNCOUNTED, facts.label, dispatch.recorder.lines.place(), MEASURE))
    return _uncounted(dispatch, facts, args, kwargs)


def _one_by_one(dispatch: Dispatch, facts: Facts, args: Any, kwargs: dict[str, Any]) -> Any:
    """An optimizer's operators have no kernels for lists of sparse tensors."""
    if (operator := find_operator(facts.name.removeprefix("_foreach_") + ".Tensor" * (len(args) > 1))) is None:
        return NotImplemented
    calls = ([each[at] if isinstance(each, list) else each for each in args] for at in range(len(args[0])))
    results = [dispatch.call(operator, *call, **kwargs) for call in calls]
    return None if facts.writes else results


def _uncounted(dispatch: Dispatch, facts: Facts, args: Any, kwargs: dict[str, Any]) -> Any:
    """The results' shapes come from the meta kernel, or from that for dense tensors. Dense results are counted."""
    if facts.writes:
        return kwargs.get("out", args[0]) if return_types(facts.func) else None
    kwargs = {**kwargs, "device": META} if "device" in kwargs else kwargs
    try:
        result = facts.func(*args, **kwargs)
    except (NotImplementedError, RuntimeError):
        dense_args, dense_kwargs = tree_map_only(Tensor, _dense, (args, kwargs))
        try:
            result = facts.func(*dense_args, **dense_kwargs)
        except (NotImplementedError, RuntimeError):
            result = args[0].detach()
    for each in tensors_in(result):
        if each.is_meta and not is_sparse(each) and not dispatch.recorder.block_of(each):
            dispatch.adopt(each, facts.name)
    return result


def _dense(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=META) if is_sparse(tensor) else tensor
