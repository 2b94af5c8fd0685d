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
from memest.from_torch.gpu.tensors import CPU, tensors_in
from memest.from_torch.gpu.values import invariants
from memest.from_torch.gpu.values.host import HostWeights
from memest.from_torch.gpu.values.host_selections import UNBOUNDED
from memest.from_torch.gpu.values.selections import follow_selection
from memest.from_torch.gpu.values.sources import Sources
from memest.from_torch.gpu.values.values import MAX_FLOATS, Call, Grade, Value, View, can_carry, holding
from memest.notes import Note

_MAX_EXPERTS = 1024  # a choice among more than this is of tokens or boxes
_CHOICES = {"topk": 1, "argmax": 0, "max": 1, "multinomial": 0, "sort": 1}  # the place of the indices in the result
_OVERWRITES = {"copy_", "fill_", "zero_", "uniform_", "normal_", "random_"}
_GATHERS = {"index", "index_select", "gather"}  # the indices give the result its size
_SAVE_THEIR_INPUTS = {"mm", "addmm", "bmm", "baddbmm", "convolution"}
_COUNTS = {"sum", "count_nonzero"}
_COPIES = {"_to_copy", "clone"}


class Propagation:
    def __init__(self, recorder: Recorder, host: HostWeights) -> None:
        self._recorder, self._host, self._sources = recorder, host, Sources()
        self.has_bounds = False  # some size has been taken at its upper bound

    def view_of(self, tensor: Tensor) -> View:
        block = self._recorder.block_of(tensor)
        return View.of(tensor, block.value or block.stand_in if block else None, block.buffer.size if block else 0)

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
        if facts.name in _SAVE_THEIR_INPUTS:
            self._recorder.layers.after_product(args)
        selections = self._host.selections
        if selections.selected and selections.matters_on_the_gpu(facts, tensors_in(args)):
            self._recorder.doubt(Note(UNBOUNDED, self._recorder.lines.place()))
        if self.has_bounds and any(block is not None and block.buffer.is_bounded for block in blocks):
            self._follow_bounds(facts, tensors_in(args), results)
        if facts.writes:
            self._after_writing(facts, args, kwargs, all_have_values, blocks)
            return
        if facts.name in _COUNTS and _is_huge_and_unknown(args[0], blocks[0]):
            return
        call = None
        if not all_have_values and results and self._recorder.phase not in ("backward", "optimizer"):
            self._keep_invariants(facts, args, kwargs, results, blocks)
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
                block.value = _choice(facts.name, args, kwargs, place, self.view_of(args[0]))
            else:
                call = call or self.call_of(facts.func, args, kwargs)
                block.value = call.value_of_result(index, place)
                if block.value.grade != Grade.KNOWN:
                    follow_selection(block.value, facts.name, call)

    def _note_uses(self, facts: Facts, blocks: list[Block | None]) -> None:
        """Copying a checkpoint into a model is no use of it."""
        if facts.name != "copy_" and not (facts.name in _COPIES and self._recorder.phase == "setup"):
            for block in blocks:
                if block is not None:
                    block.buffer.is_used = True

    def _follow_bounds(self, facts: Facts, inputs: list[Tensor], results: list[Tensor]) -> None:
        """A result's size follows a bounded input's, unless it has the shape of another input."""
        blocks = [(each, block) for each in inputs if (block := self._recorder.block_of(each))]
        if facts.name == "index_put_":  # a tensor that was made with as many rows as there are indices to fill
            (target, block), origin = blocks[0], blocks[0][1].buffer.origin
            is_filled = any(other.buffer.is_bounded and each.shape[:1] == target.shape[:1] for each, other in blocks)
            block.buffer.is_bounded |= is_filled and origin is not None and origin.operator in ("zeros", "empty")
        shaping = blocks[1:] if facts.name in _GATHERS else blocks
        fixed = {each.shape for each, block in shaping if not block.buffer.is_bounded}
        for result in () if facts.writes else results:
            if result.numel() > 1 and result.shape not in fixed and (made := self._recorder.block_of(result)):
                made.buffer.is_bounded = True

    def _keep_invariants(
        self,
        facts: Facts,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        results: list[Tensor],
        blocks: list[Block | None],
    ) -> None:
        follows = invariants.follows_from_inputs(facts, blocks, results[0])
        if not (follows or facts.name in invariants.NORMALISING):
            return
        result = results[0]
        if result.is_floating_point() and (block := self._recorder.block_of(result)):
            block.stand_in = invariants.constant_result(facts, args, blocks, result)
            if follows and not block.stand_in and can_carry(result):
                place = View.of(result, None, block.buffer.size)
                block.stand_in = invariants.computed_result(facts, self.call_of(facts.func, args, kwargs), place)

    def _stand_in_after_writing(
        self, facts: Facts, args: Sequence[Any], kwargs: dict[str, Any], blocks: list[Block | None]
    ) -> Value | None:
        """Only for an operator that writes all of its first argument's storage."""
        block = blocks[0]
        if block is None or facts.writes[0][0] != 0 or args[0].nbytes != block.buffer.size:
            return None
        if constant := invariants.constant_result(facts, args, blocks, args[0]):
            return constant
        if not invariants.follows_from_inputs(facts, blocks, args[0]):
            return None
        call = self.call_of(facts.func, args, kwargs)
        stand_in = call.value_after_writing(call.args[0], overwrites=facts.name == "copy_")
        stand_in.grade = Grade.GUESSED
        return stand_in

    def _after_writing(
        self,
        facts: Facts,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        all_have_values: bool,
        blocks: list[Block | None],
    ) -> None:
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
            block.value, block.stand_in = None, self._stand_in_after_writing(facts, args, kwargs, blocks)
            return
        call, block.stand_in = self.call_of(facts.func, args, kwargs), None
        at, name = facts.writes[0]
        block.value = call.value_after_writing(call.args[at] if at < len(args) else call.kwargs[name], overwrites)
        if block.value.grade != Grade.KNOWN and target.nbytes == block.buffer.size:
            follow_selection(block.value, facts.name.rstrip("_"), call)

    def _all_known(self, args: Sequence[Any]) -> bool:
        tensors = [
            each for each in args if isinstance(each, Tensor) and (not each.is_cpu or self._host.is_weight(each))
        ]
        return all(block is not None and block.value for block in map(self._recorder.block_of, tensors))

    def _forget(self, written: Sequence[Any]) -> None:
        for item in written:
            if isinstance(item, list | tuple):
                self._forget(item)
            elif isinstance(item, Tensor) and (block := self._recorder.block_of(item)):
                block.value = block.stand_in = None

    def _kept(self, item: Any) -> Any:
        """An argument in a form that doesn't keep its GPU memory alive."""
        if isinstance(item, Tensor):
            if item.is_cpu and not self._host.is_weight(item):
                self._host.unfilled.fill([item])
                return self._sources.keep(item)
            return self.view_of(item)
        return [self._kept(each) for each in item] if isinstance(item, list | tuple) else item


def _is_huge_and_unknown(mask: Tensor, block: Block | None) -> bool:
    """It reads as zeros, and so does its sum. To work that out, the CPU would first copy it to int64."""
    return not (mask.is_floating_point() or can_carry(mask) or (block and block.value))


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


def _choice(name: str, args: Sequence[Any], kwargs: dict[str, Any], place: View, scores: View) -> Value:
    """Indices that go round all the candidates in turn, so each is chosen equally often and none twice in a row."""
    rank, at = args[0].dim(), 2 if name == "topk" else 1
    axis = args[at] if len(args) > at and name != "multinomial" else kwargs.get("dim", -1)
    axis = (axis if isinstance(axis, int) and not isinstance(axis, bool) else -1) % rank
    candidates, shape = args[0].shape[axis], list(place.shape)
    among_experts = candidates <= _MAX_EXPERTS or name in ("topk", "sort")
    # Special tokens, such as the one that ends a text, are at the ends of a vocabulary.
    first = 0 if among_experts else candidates // 3

    def in_turn() -> Tensor:
        turns: Tensor = first + torch.arange(prod(shape), device=CPU)
        if len(shape) < rank:
            return turns.remainder(candidates).view(shape)
        if name == "sort":
            turns += turns // candidates
        return turns.remainder(candidates).view(*shape[:axis], *shape[axis + 1 :], shape[axis]).movedim(-1, axis)

    def compute() -> Tensor:
        takes_the_best = prod(shape) * candidates == prod(scores.shape) and name != "sort"
        is_masked = takes_the_best and scores.value is not None and prod(scores.shape) <= MAX_FLOATS
        return invariants.among_the_possible(in_turn(), scores.read(), axis) if is_masked else in_turn()

    return holding(compute, place, Grade.SHARED if among_experts else Grade.GUESSED)
