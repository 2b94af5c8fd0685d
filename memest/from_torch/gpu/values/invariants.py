"""Stand-ins that keep what an operator promises, whatever the weights are: probabilities add up to one, and so on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operator_facts import Facts
from memest.from_torch.gpu.record.ledger import Block
from memest.from_torch.gpu.tensors import tensors_in
from memest.from_torch.gpu.values.values import STAND_IN, Call, Grade, Value, View, can_carry, holding

_SOFTMAX = {"_softmax", "_safe_softmax", "_masked_softmax", "_log_softmax"}
# Their results are whole numbers or lie in a range, which running them on the plain stand-in keeps.
_NARROWING = {
    "round", "floor", "ceil", "trunc", "sign", "sgn", "heaviside", "bernoulli", "poisson", "binomial", "clamp",
    "log_sigmoid_forward", "_sample_dirichlet",
}  # fmt: skip
WITH_INVARIANTS = _SOFTMAX | _NARROWING
NORMALISING = {*_SOFTMAX, "div", "sub"}
# With a mask from the data, they rule some classes or actions out.
_MASKING = {"masked_fill", "where", "add", "mul"}
_MASKED_SCORE, _MAX_AXES_OF_SCORES = -1e4, 3
_NORM = "linalg_vector_norm"
_TOTALS = {"sum", "mean"}
# Besides pointwise operators, these pass an invariant on. A product or a loss doesn't, so no chain grows long.
_PASSING_ON = {
    "_to_copy", "clone", "copy", "cat", "stack", "index", "index_select", "gather", "flip", "repeat", "cumsum",
    "logsumexp", "max", "min", "amax", "amin", "topk", "sort", _NORM, *_TOTALS, *_SOFTMAX,
}  # fmt: skip


def constant_result(facts: Facts, args: Sequence[Any], blocks: Sequence[Block | None], result: Tensor) -> Value | None:
    """For an operator that normalises equal inputs. They get equal shares, so nothing is computed, at any size."""
    if facts.name in _SOFTMAX:
        if blocks[0] and blocks[0].stand_in and can_carry(result):
            return None
        count = max(result.shape[args[1] if isinstance(args[1], int) else -1], 1) if result.dim() else 1
        return _constant(-math.log(count) if facts.name == "_log_softmax" else 1 / count)
    total = blocks[1] if facts.name in ("div", "div_", "sub") and len(blocks) == 2 else None
    origin = total.buffer.origin if total and not (total.value or total.stand_in) else None
    if not (origin and 0 < math.prod(origin.shape) < result.numel()):
        return None
    count = result.numel() // math.prod(origin.shape)
    if facts.name == "sub":
        return _constant(-math.log(count)) if origin.operator == "logsumexp" else None
    return _constant(1 / count) if origin.operator == "sum" else None


def follows_from_inputs(facts: Facts, blocks: Sequence[Block | None], result: Tensor) -> bool:
    """Whether the operator's float result is to be worked out from the stand-ins of its inputs."""
    if (name := facts.name.removesuffix("_")) in _NARROWING or (name == _NORM and result.dim()):
        return True  # a norm along an axis is there to divide by
    if (
        name in _MASKING
        and 0 < result.dim() <= _MAX_AXES_OF_SCORES
        and any(block is not None and block.value for block in blocks)
    ):
        return True
    if not any([block is not None and block.stand_in for block in blocks]):  # noqa: C419
        return False
    read = blocks[1:] if name in ("copy", "div") else blocks
    passes_on = name in _PASSING_ON or torch.Tag.pointwise in facts.func.tags
    return passes_on and all(block is None or block.stand_in or block.value for block in read)


def computed_result(facts: Facts, call: Call, place: View) -> Value:
    """Two stand-ins don't differ, where two real results would. So a loss is never left at zero, or a ratio endless."""

    def compute() -> Tensor:
        result = tensors_in(call.run())[0]
        if result.dim() and facts.name != "div":
            return result.nan_to_num(STAND_IN, math.inf, -math.inf)
        result = result.nan_to_num(STAND_IN, STAND_IN, -STAND_IN)
        return result.where(result != 0, STAND_IN) if facts.name in _TOTALS else result

    return holding(compute, place, Grade.GUESSED, call.needs)


def among_the_possible(chosen: Tensor, scores: Tensor, axis: int) -> Tensor:
    """Replaces each chosen index whose score was masked out, such as an illegal move, with the best one."""
    best, best_index = scores.max(axis, keepdim=True)
    score = scores.gather(axis, index := chosen.reshape(best.shape))
    return best_index.where((score < best) & ((score == 0) | (score <= _MASKED_SCORE)), index).reshape(chosen.shape)


def _constant(number: float) -> Value:
    value = Value(Grade.GUESSED, None)
    value.fill = number
    return value
