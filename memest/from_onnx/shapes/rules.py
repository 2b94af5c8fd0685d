"""Shape rules for what no library settles: sizes that depend on the data, sequences, and a few runtime operators.

A rule returns the outputs, or None to leave the node to the libraries.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from memest.from_onnx.graph import Shape
from memest.from_onnx.reading.facts import DTYPE_NAMES, NOTHING, Contradiction, Fact, Facts, known, sequence, text
from memest.registry import Registry

RULES = Registry()  # a rule takes the inputs in order, and the attributes as keywords


def resized(shape: Shape, axis: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def _at_most(shape: Shape, dtype: str, axis: int) -> Fact:
    return Fact(shape, dtype, bound_axis=axis % len(shape))


@RULES.register("NonZero")
def _non_zero(x: Fact) -> Facts:
    if x.value is not None:
        return (known(np.nonzero(np.atleast_1d(x.value)), "int64"),)
    return (_at_most((len(x.shape) or 1, x.size), "int64", 1),)


@RULES.register("NonMaxSuppression")
def _suppression(boxes: Fact, scores: Fact, most: Fact = NOTHING, *_: Fact, **__: Any) -> Facts:
    batch, classes, count = scores.shape
    limit = 0 if most == NOTHING else count if most.scalar is None else max(most.scalar, 0)
    return (_at_most((batch * classes * min(count, limit), 3), "int64", 0),)


@RULES.register("Compress")
def _compress(x: Fact, condition: Fact, *, axis: int | None = None) -> Facts:
    shape, axis = ((x.size,), 0) if axis is None else (x.shape, axis)
    if condition.value is not None:
        return (Fact(resized(shape, axis, int(np.count_nonzero(condition.value))), x.dtype),)
    return (_at_most(resized(shape, axis, min(shape[axis], condition.size)), x.dtype, axis),)


@RULES.register("Unique")
def _unique(x: Fact, *, axis: int | None = None, **_: Any) -> Facts:
    shape, axis = ((x.size,), 0) if axis is None else (x.shape, axis)
    per_value = _at_most((shape[axis],), "int64", 0)
    return _at_most(shape, x.dtype, axis), per_value, Fact((shape[axis],), "int64"), per_value


@RULES.register("TopK")
def _top(x: Fact, count: Fact = NOTHING, *, axis: int = -1, **_: Any) -> Facts | None:
    return None if count.data is not None else (_at_most(x.shape, x.dtype, axis), _at_most(x.shape, "int64", axis))


@RULES.register("Slice")
def _slice(x: Fact, *limits: Fact, **_: Any) -> Facts | None:
    if all(limit.data is not None for limit in limits):
        return None
    axes = limits[2].value if len(limits) > 2 else None
    return (_at_most(x.shape, x.dtype, 0 if axes is None else int(axes[0])),)


@RULES.register("Optional", "OptionalGetElement", "Identity", "MemcpyFromHost", "MemcpyToHost")
def _unchanged(x: Fact = NOTHING, **_: Any) -> Facts:
    return (x._replace(bound_axis=None) if x != NOTHING else sequence((), "float32"),)


@RULES.register("OptionalHasElement")
def _has_element(x: Fact = NOTHING) -> Facts:
    return (known(x != NOTHING and x.items != (), "bool"),)


@RULES.register("DynamicQuantizeLSTM")
def _quantized_lstm(x: Fact, weight: Fact, *_: Fact, hidden_size: int, **__: Any) -> Facts:
    state = Fact((weight.shape[0], x.shape[1], hidden_size), x.dtype)
    return Fact((x.shape[0], *state.shape), x.dtype), state, state


@RULES.register("MatMulBnb4")
def _packed_matmul(x: Fact, *_: Fact, N: int, **__: Any) -> Facts:
    return (Fact(resized(x.shape, -1, N), x.dtype),)


@RULES.register("GatherBlockQuantized")
def _packed_gather(
    table: Fact, indices: Fact, scales: Fact, *_: Fact, gather_axis: int = 0, bits: int = 4, **__: Any
) -> Facts:
    shape = resized(table.shape, -1, table.shape[-1] * 8 // bits) if table.dtype == "uint8" else table.shape
    return (Fact((*shape[:gather_axis], *indices.shape, *shape[gather_axis:][1:]), scales.dtype),)


def items_of(fact: Fact) -> Facts:
    if fact.items is None:
        raise Contradiction(f"it takes a sequence, but gets a {text(fact.shape)} tensor")
    return fact.items


@RULES.register("SequenceEmpty")
def _empty(*, dtype: int = 1) -> Facts:
    return (sequence((), DTYPE_NAMES[dtype]),)


@RULES.register("SequenceConstruct")
def _construct(*items: Fact) -> Facts:
    return (sequence(items, items[0].dtype),)


@RULES.register("SequenceInsert")
def _insert(among: Fact, item: Fact, position: Fact = NOTHING) -> Facts:
    items = list(items_of(among))
    items.insert(len(items) if position.scalar is None else position.scalar, item)
    return (Fact((among.size + item.size,), item.dtype, items=tuple(items)),)


@RULES.register("SequenceErase")
def _erase(among: Fact, position: Fact = NOTHING) -> Facts:
    items = list(items_of(among))
    del items[-1 if position.scalar is None else position.scalar]
    return (sequence(items, among.dtype),)


@RULES.register("SequenceAt")
def _item(among: Fact, position: Fact) -> Facts:
    if position.scalar is not None:
        return (items_of(among)[position.scalar],)
    return (Fact(max(items_of(among), key=lambda item: item.size).shape, among.dtype),)


@RULES.register("SequenceLength")
def _length(among: Fact) -> Facts:
    return (known(len(items_of(among)), "int64"),)


@RULES.register("SplitToSequence")
def _split(x: Fact, split: Fact = NOTHING, *, axis: int = 0, keepdims: int = 1) -> Facts | None:
    if split.data is None:
        return None
    length, step = x.shape[axis], split.scalar or 1
    if split.value is not None and split.shape:
        sizes = split.value.tolist()
    elif length // step > 1 << 16:
        raise Contradiction(f"it would split {text(x.shape)} into more than {1 << 16} tensors")
    else:
        sizes = [min(step, length - start) for start in range(0, length, step)]
    shapes = [resized(x.shape, axis, size) for size in sizes]
    if split == NOTHING and not keepdims:
        shapes = [shape[:axis] + shape[axis:][1:] for shape in shapes]
    return (sequence([Fact(shape, x.dtype) for shape in shapes], x.dtype),)


@RULES.register("ConcatFromSequence")
def _join(among: Fact, *, axis: int, new_axis: int = 0) -> Facts:
    items = items_of(among)
    shape = items[0].shape
    if new_axis:
        axis %= len(shape) + 1
        return (Fact((*shape[:axis], len(items), *shape[axis:]), among.dtype),)
    return (Fact(resized(shape, axis, sum(item.shape[axis] for item in items)), among.dtype),)
