"""Follows a batch that is baked into the file's constants.

The graph is inferred at the file's own batch. Beside each tensor goes a probe: the same tensor at a batch that is
PROBE times larger. Most operators yield their probe through their ordinary shape rule; those whose constants hold
the batch have a rule here. The axes on which a probe differs then scale to any batch.
"""

from __future__ import annotations

from functools import lru_cache
from math import prod

import numpy as np

from memest.from_onnx.graph import RECURRENT, Shape
from memest.from_onnx.reading.facts import MEMO_SIZE, NOTHING, Contradiction, Fact, Facts, Operator, known
from memest.from_onnx.shapes.inference import Undetermined, infer
from memest.from_onnx.shapes.rules import resized

PROBE = 7
# Their constants spell out the batch's size, but they leave it on its axis.
_KEEP_THE_AXIS = {"Slice", "Split", "Resize", "Upsample", "Pad", "GatherElements", "ScatterND", "ScatterElements"}
_MAY_SQUARE_THE_BATCH = {"MatMul", "Gemm", "Einsum"}  # as in image-to-text similarities


def batched(fact: Fact, axis: int, step: int = 1) -> Fact:
    return fact._replace(probe=Fact(resized(fact.shape, axis, fact.shape[axis] * PROBE), fact.dtype), batch_step=step)


def batch_axis(fact: Fact) -> int | None:
    if fact.probe is None:
        return None
    return next((axis for axis, sizes in enumerate(zip(fact.shape, fact.probe.shape)) if sizes[0] != sizes[1]), None)


@lru_cache(MEMO_SIZE)
def scaled(fact: Fact, baked: int, batch: int) -> Fact:
    """The tensor at another batch."""
    if (probe := fact.probe) is None:
        return fact
    if probe.shape != fact.shape:
        sizes = zip(fact.shape, probe.shape)
        return Fact(tuple(size if size == other else -(-size * batch // baked) for size, other in sizes), fact.dtype)
    value, other = fact.value, probe.value
    if value is None or other is None or fact.dtype != "int64" or np.any((other != value) & (other != value * PROBE)):
        return Fact(fact.shape, fact.dtype)
    sizes_now = np.where(other == value, value.astype(object), value.astype(object) * batch // baked)
    return known(sizes_now, "int64") if np.all(abs(sizes_now) < 2**63) else Fact(fact.shape, fact.dtype)


@lru_cache(MEMO_SIZE)
def follow(operator: Operator, inputs: Facts, outputs: Facts, baked: int) -> Facts:
    """The outputs with their probes."""
    if not any(fact.probe for fact in inputs):
        return outputs
    op, first, axis = operator.op, inputs[0], batch_axis(inputs[0])
    probes = _by_ordinary_rule(operator, inputs, outputs)
    if axis is not None and first.size and first.items is None:
        if op in ("Reshape", "Flatten") or _regroups(op, first, axis, probes, baked):
            computed = probes is not None and len(inputs) > 1 and inputs[1].probe is not None
            hint = batch_axis(outputs[0]._replace(probe=probes[0])) if probes else None
            return (_reshaped(first, axis, outputs[0], baked, hint, computed),)
        if op in _KEEP_THE_AXIS:
            return tuple(_like(inputs, output, baked) for output in outputs)
        if _picks_each_sample(operator, inputs, axis):
            picked = axis if op == "Gather" else 0
            return (batched(outputs[0], picked, max(outputs[0].shape[picked] // baked, 1)),)
    if op == "ScatterND" and batch_axis(inputs[-1]) is not None:  # samples written into a stored blank
        probes = None
    if probes is None:
        return tuple(_like(inputs, output, baked) for output in outputs)
    return tuple(_joined(inputs, output, probe, baked) for output, probe in zip(outputs, probes))


def _by_ordinary_rule(operator: Operator, inputs: Facts, outputs: Facts) -> Facts | None:
    if operator.op in RECURRENT:
        inputs = inputs[:4]  # the initial state is stored at the file's batch
    try:
        probes = infer(operator, tuple(fact.probe or fact for fact in inputs))
    except (Contradiction, Undetermined):
        return None
    for output, probe in zip(outputs, probes):
        grown = [(size, other) for size, other in zip(output.shape, probe.shape) if size != other]
        if len(output.shape) != len(probe.shape) or any(other != size * PROBE for size, other in grown):
            return None
        if len(grown) > 1 and operator.op not in _MAY_SQUARE_THE_BATCH and not _is_squared(inputs):
            return None
    return probes


def _is_squared(inputs: Facts) -> bool:
    return any(fact.probe and fact.probe.size > fact.size * PROBE for fact in inputs)


def _regroups(op: str, x: Fact, axis: int, probes: Facts | None, baked: int) -> bool:
    """A Squeeze that takes the batch's axis away, or an Unsqueeze that may give it back."""
    return (op == "Squeeze" and probes is None) or (op == "Unsqueeze" and x.shape[axis] != baked)


def _picks_each_sample(operator: Operator, inputs: Facts, axis: int) -> bool:
    """Indexing along the batch with stored indices, which were `arange(batch)` before the export."""
    if operator.op not in ("Gather", "GatherND") or batch_axis(inputs[1]) is not None:
        return False
    if operator.op == "GatherND":
        return len(inputs[1].shape) > 1 and axis < inputs[1].shape[-1]
    return bool(inputs[1].shape) and operator.attributes.get("axis", 0) % len(inputs[0].shape) == axis


def _reshaped(x: Fact, axis: int, output: Fact, baked: int, hint: int | None, trust_hint: bool) -> Fact:
    """A reshape keeps the elements in order, so the batch keeps its stride among them."""
    shape, stride = output.shape, x.batch_step * prod(x.shape[axis + 1 :])
    steps = {
        place: stride // prod(shape[place + 1 :])
        for place in range(len(shape))
        if stride % prod(shape[place + 1 :]) == 0 and prod(shape[place:]) % (stride * baked) == 0
    }
    if not steps:
        return batched(output, hint or 0) if shape else output
    alone = [place for place in steps if shape[place] == baked]
    if hint in steps and (trust_hint or not alone):
        chosen = hint
    else:
        chosen = alone[0] if alone else _merged_axis(x.shape[axis + 1 :], shape, list(steps))
    return batched(output, chosen, steps[chosen])


def _merged_axis(after_batch: Shape, shape: Shape, places: list[int]) -> int:
    """A batch of 1 could belong to either of two axes. It joins attention heads after it, else the axis before."""
    last = places[-1]
    return places[0] if last == len(shape) - 1 or shape[last:] == after_batch else last


def _like(inputs: Facts, output: Fact, baked: int) -> Fact:
    """The batch stays where the first batched input has it, with axes aligned as broadcasting does."""
    for fact in inputs:
        if (axis := batch_axis(fact)) is not None and output.shape:
            aligned = axis + len(output.shape) - len(fact.shape)
            if len(output.shape) != len(fact.shape) and (aligned < 0 or output.shape[aligned] != fact.shape[axis]):
                aligned = 0
            return _joined(inputs, output, batched(output, aligned).probe or output, baked)
    return output


def _joined(inputs: Facts, output: Fact, probe: Fact, baked: int) -> Fact:
    if output == NOTHING or probe == output:
        return output
    result = output._replace(probe=probe._replace(probe=None))
    if (axis := batch_axis(result)) is None:
        return result
    for fact in inputs:
        if (own := batch_axis(fact)) is not None and fact.shape[own] == output.shape[axis]:
            return result._replace(batch_step=fact.batch_step)
    return result._replace(batch_step=max(output.shape[axis] // baked, 1))
