"""Decides which results of an operator carry values."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operator_facts import Facts
from memest.from_torch.gpu.record.ledger import Block
from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.gpu.tensors import CPU
from memest.from_torch.gpu.values.host import HostWeights
from memest.from_torch.gpu.values.values import Call, Grade, Value, View, can_carry, holding, snapshot

_MAX_EXPERTS = 1024  # a choice among more than this is of tokens or boxes
_CHOICES = {"topk": 1, "argmax": 0, "max": 1, "multinomial": 0, "sort": 1}  # the place of the indices in the result
_OVERWRITES = {"copy_", "fill_", "zero_", "uniform_", "normal_", "random_"}
_COPIES = {"_to_copy", "clone"}
_LOGICAL_OR, _LOGICAL_AND = {"bitwise_or", "logical_or"}, {"bitwise_and", "logical_and"}
_BOUNDED = {"_to_copy", "clone", "cat", "index_put", *_LOGICAL_OR, *_LOGICAL_AND}


class Propagation:
    def __init__(self, recorder: Recorder, host: HostWeights) -> None:
        self._recorder, self._host = recorder, host

    def view_of(self, tensor: Tensor) -> View:
        block = self._recorder.block_of(tensor)
        return View.of(tensor, block.value if block else None, block.buffer.size if block else 0)

    def call_of(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        return Call(func, [self._kept(each) for each in args], {name: self._kept(x) for name, x in kwargs.items()})

    def after(
        self,
        facts: Facts,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        results: list[Tensor],
        all_have_values: bool,
        blocks: list[Block | None],
    ) -> None:
        """Floats carry values only if all inputs do. Masks and indices always do, worked out from stand-ins."""
        self._note_uses(facts, blocks)
        if facts.writes:
            self._after_writing(facts, args, kwargs, all_have_values)
            return
        call = None
        for index, result in enumerate(results):
            wanted = all_have_values or facts.reads_only_shapes or not result.dtype.is_floating_point
            if not wanted or not can_carry(result) or not (block := self._recorder.block_of(result)):
                continue
            if facts.is_heavy or block.value or any(result is each for each in args):
                continue
            place = View.of(result, None, block.buffer.size)
            if facts.reads_only_shapes:
                block.value = _filled(facts, args, kwargs, place)
            elif not all_have_values and _CHOICES.get(facts.name) == index and result.dim() and args[0].numel():
                block.value = _choice(facts.name, args, kwargs, place)
            else:
                call = call or self.call_of(facts.func, args, kwargs)
                block.value = call.value_of_result(index, place)
                if block.value.grade != Grade.KNOWN:
                    _bound_mask(block.value, facts.name, call)

    def _note_uses(self, facts: Facts, blocks: list[Block | None]) -> None:
        """Copying a checkpoint into a model is no use of it."""
        if facts.name != "copy_" and not (facts.name in _COPIES and self._recorder.phase == "setup"):
            for block in blocks:
                if block is not None:
                    block.buffer.is_used = True

    def _after_writing(self, facts: Facts, args: Sequence[Any], kwargs: dict[str, Any], all_have_values: bool) -> None:
        if facts.name == "_amp_foreach_non_finite_check_and_unscale_":  # nothing overflows, so the flag stays 0
            self._forget(args[0])
            return
        written = [args[at] if at < len(args) else kwargs.get(name) for at, name in facts.writes]
        target: Any = written[0]
        block = self._recorder.block_of(target) if len(written) == 1 and isinstance(target, Tensor) else None
        if block is None or (block.buffer.kind == "weights" and not block.value) or not can_carry(target):
            self._forget(written)
            return
        overwrites = facts.name in _OVERWRITES and target.nbytes == block.buffer.size
        if target.dtype.is_floating_point and not all_have_values and not (overwrites and self._all_known(args[1:])):
            block.value = None
            return
        call = self.call_of(facts.func, args, kwargs)
        at, name = facts.writes[0]
        block.value = call.value_after_writing(call.args[at] if at < len(args) else call.kwargs[name], overwrites)
        if block.value.grade != Grade.KNOWN and target.nbytes == block.buffer.size:
            _bound_mask(block.value, facts.name.rstrip("_"), call)

    def _all_known(self, args: Sequence[Any]) -> bool:
        return all(not isinstance(item, View) or item.value for item in map(self._kept, args))

    def _forget(self, written: Sequence[Any]) -> None:
        for item in written:
            if isinstance(item, list | tuple):
                self._forget(item)
            elif isinstance(item, Tensor) and (block := self._recorder.block_of(item)):
                block.value = None

    def _kept(self, item: Any) -> Any:
        """An argument in a form that doesn't keep its GPU memory alive."""
        if isinstance(item, Tensor):
            if item.is_cpu and not self._host.is_weight(item):
                return snapshot(item)
            return self.view_of(item)
        return [self._kept(each) for each in item] if isinstance(item, list | tuple) else item


def _filled(facts: Facts, args: Sequence[Any], kwargs: dict[str, Any], place: View) -> Value:
    """The result of `zeros_like` and its kin, or of `empty`, which reads as zeros."""
    if "empty" in facts.name:
        return holding(lambda: torch.zeros((), device=CPU), place, Grade.KNOWN)
    shape, dtype, rest, keywords = args[0].shape, args[0].dtype, args[1:], {**kwargs, "device": CPU}
    if any(isinstance(each, Tensor) for each in rest):
        return holding(lambda: torch.zeros((), device=CPU), place, Grade.GUESSED)
    return holding(
        lambda: facts.func(torch.empty(shape, dtype=dtype, device=CPU), *rest, **keywords), place, Grade.KNOWN
    )


def _choice(name: str, args: Sequence[Any], kwargs: dict[str, Any], place: View) -> Value:
    """Indices that go round all the candidates in turn, so each is chosen equally often and none twice in a row."""
    rank, at = args[0].dim(), 2 if name == "topk" else 1
    axis = args[at] if len(args) > at and name != "multinomial" else kwargs.get("dim", -1)
    axis = (axis if isinstance(axis, int) and not isinstance(axis, bool) else -1) % rank
    candidates, shape = args[0].shape[axis], list(place.shape)
    among_experts = candidates <= _MAX_EXPERTS or name in ("topk", "sort")
    # Special tokens, such as the one that ends a text, are at the ends of a vocabulary.
    first = 0 if among_experts else candidates // 3

    def compute() -> Tensor:
        turns: Tensor = first + torch.arange(prod(shape), device=CPU)
        if len(shape) < rank:
            return turns.remainder(candidates).view(shape)
        if name == "sort":
            turns += turns // candidates
        return turns.remainder(candidates).view(*shape[:axis], *shape[axis + 1 :], shape[axis]).movedim(-1, axis)

    return holding(compute, place, Grade.SHARED if among_experts else Grade.GUESSED)


def _bound_mask(value: Value, name: str, call: Call) -> None:
    """A sampler sets a few places of an empty mask. Which places is unknown, but not how many."""
    if name in _BOUNDED and (bound := _max_nonzero(name, call)) is not None:
        value.max_nonzero = bound
        value.grade = Grade.GUESSED if name == "index_put" else value.grade


def _max_nonzero(name: str, call: Call) -> int | None:
    bounds = [_bound(view) for view in call.views]
    if name in ("_to_copy", "clone") and bounds:
        return bounds[0]
    if name in _LOGICAL_AND and len({view.shape for view in call.views}) == 1:
        return min((each for each in bounds if each is not None), default=None)
    if name in _LOGICAL_OR and len(bounds) == 2 and call.views[0].shape == call.views[1].shape:
        return None if bounds[0] is None or bounds[1] is None else bounds[0] + bounds[1]
    if name == "cat" and None not in bounds:
        return sum(each or 0 for each in bounds)
    if name == "index_put" and len(call.args[0].shape) == 1 and bounds[0] is not None:
        (index,) = call.args[1]
        return bounds[0] + prod(index.shape) if index.dtype in (torch.int64, torch.int32) else None
    return None


def _bound(view: View) -> int | None:
    if not view.value or 0 in view.strides or view.dtype.itemsize > 1:
        return None
    return int(view.read().count_nonzero()) if view.value.grade == Grade.KNOWN else view.value.max_nonzero
