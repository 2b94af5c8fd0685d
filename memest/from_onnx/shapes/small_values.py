"""Evaluates small known tensors, which is how computed shapes become concrete. onnx.reference is too slow to import.

A rule gets its inputs' values and `shape`, the output's, which inference has already found. The result is
cast to the output's dtype.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from memest.from_onnx.graph import DTYPE_BITS, Shape
from memest.from_onnx.reading.facts import Array, Fact, Facts, Operator, is_small, known
from memest.registry import Registry

RULES = Registry()
RESHAPES = frozenset({"Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze"})

_UNARY: dict[str, Callable[..., Any]] = {
    "Abs": np.abs, "Ceil": np.ceil, "Cos": np.cos, "Exp": np.exp, "Floor": np.floor, "IsNaN": np.isnan,
    "Log": np.log, "Neg": np.negative, "Not": np.logical_not, "Round": np.rint, "Sign": np.sign, "Sin": np.sin,
    "Sqrt": np.sqrt, "Tanh": np.tanh, "Reciprocal": np.reciprocal, "Relu": lambda x: np.maximum(x, 0),
}  # fmt: skip
_FOLDED: dict[str, Callable[..., Any]] = {
    "Add": np.add, "And": np.logical_and, "BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or,
    "Equal": np.equal, "Greater": np.greater, "GreaterOrEqual": np.greater_equal, "Less": np.less,
    "LessOrEqual": np.less_equal, "Max": np.maximum, "Min": np.minimum, "Mul": np.multiply, "Or": np.logical_or,
    "Pow": np.float_power, "Sub": np.subtract, "Sum": np.add, "Xor": np.logical_xor,
}  # fmt: skip
_REDUCED: dict[str, Callable[..., Any]] = {
    "ReduceMax": np.max, "ReduceMin": np.min, "ReduceProd": np.prod, "ReduceSum": np.sum,
}  # fmt: skip
ELEMENTWISE = frozenset({*_UNARY, *_FOLDED, "Div", "Mod", "Where", "Clip"})


def with_values(operator: Operator, inputs: Facts, outputs: Facts) -> Facts:
    """The outputs, with their values where those are small and follow from what is known."""
    op, first = operator.op, outputs[0]
    if operator.domain or not inputs or first.items is not None:
        return outputs
    if op == "Shape":
        return (known(inputs[0].shape[operator.attributes.get("start") : operator.attributes.get("end")], "int64"),)
    if op == "Size":
        return (known(inputs[0].size, "int64"),) if inputs[0].size < 2**63 else outputs
    needed = inputs[:1] if op == "CastLike" else inputs
    is_plain = first.dtype == "bool" or DTYPE_BITS[first.dtype or "string"] > 8 or first.dtype.endswith("int8")
    # Narrower types round and saturate by rules of their own, and never hold a size.
    if (
        op in RULES
        and is_plain
        and is_small(first.shape, first.dtype)
        and all(fact.data is not None for fact in needed)
    ):
        try:
            with np.errstate(all="ignore"):
                result = RULES[op](*(fact.value for fact in needed), **operator.attributes, shape=first.shape)
                parts = result if op == "Split" else [result]
                return tuple(known(np.reshape(part, out.shape), out.dtype) for part, out in zip(parts, outputs))
        except (ArithmeticError, IndexError, TypeError, ValueError):  # the value stays unknown
            return outputs
    if first.dtype in ("int32", "int64") and (largest := _largest_output(op, inputs, first)) is not None:
        return (first._replace(largest=largest), *outputs[1:])
    return outputs


def largest(fact: Fact) -> int | None:
    if fact.value is not None and fact.size and "int" in fact.dtype:
        return int(fact.value.max())
    return fact.largest


def _largest_output(op: str, inputs: Facts, output: Fact) -> int | None:
    """Follows positions 0, 1, 2… too many to keep, so that a look-up past a table's end is still caught."""
    if op == "Range" and None not in (start := inputs[0].scalar, step := inputs[2].scalar):
        return int(max(start, start + step * (output.size - 1)))
    if op in RESHAPES or op in ("Expand", "Tile", "Transpose"):
        return largest(inputs[0])
    if op == "Add" and 1 in (inputs[0].size, inputs[1].size):
        left, right = map(largest, inputs)
        return None if left is None or right is None else left + right
    return None


def _register_families() -> None:
    def unary(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x, shape: function(x)

    def folded(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *inputs, shape: reduce(function, inputs)

    def reduced(function: Callable[..., Any]) -> Callable[..., Any]:
        def rule(x: Array, given: Any = None, *, axes: Any = (), noop_with_empty_axes: int = 0, **_: Any) -> Any:
            axes = tuple(axes if given is None else given)
            return function(x, axes if axes or noop_with_empty_axes else None)

        return rule

    for table, make in ((_UNARY, unary), (_FOLDED, folded), (_REDUCED, reduced)):
        RULES.update({op: make(function) for op, function in table.items()})


_register_families()


@RULES.register(*RESHAPES)
def _same_elements(x: Array, *_: Array, **__: Any) -> Array:
    return x


@RULES.register("Div")
def _div(a: Array, b: Array, *, shape: Shape) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b  # integers round toward zero


@RULES.register("Mod")
def _mod(a: Array, b: Array, *, fmod: int = 0, shape: Shape) -> Any:
    return np.fmod(a, b) if fmod else np.mod(a, b)


@RULES.register("Where")
def _where(condition: Array, a: Array, b: Array, *, shape: Shape) -> Array:
    return np.where(condition, a, b)


@RULES.register("Clip")
def _clip(x: Array, low: Any = None, high: Any = None, *, min: Any = None, max: Any = None, shape: Shape) -> Any:
    low, high = min if low is None else low, max if high is None else high
    return np.clip(x, x if low is None else low, high)


@RULES.register("Concat")
def _concat(*parts: Array, axis: int, shape: Shape) -> Array:
    return np.concatenate(parts, axis)


@RULES.register("Split")
def _split(x: Array, sizes: Any = None, *, axis: int = 0, split: Any = None, shape: Shape, **_: Any) -> list[Array]:
    sizes = split if sizes is None else sizes
    return np.split(x, range(shape[axis], x.shape[axis], shape[axis]) if sizes is None else np.cumsum(sizes), axis)


@RULES.register("Gather")
def _gather(x: Array, indices: Array, *, axis: int = 0, shape: Shape) -> Any:
    return np.take(x, indices, axis)


@RULES.register("GatherElements")
def _gather_elements(x: Array, indices: Array, *, axis: int = 0, shape: Shape) -> Any:
    index = list(np.indices(shape))
    index[axis] = indices
    return x[tuple(index)]


@RULES.register("GatherND")
def _gather_nd(x: Array, indices: Array, *, batch_dims: int = 0, shape: Shape) -> Any:
    return x[(*np.indices(indices.shape[:-1])[:batch_dims], *np.moveaxis(indices, -1, 0))]


@RULES.register("ScatterND")
def _scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none", shape: Shape) -> Array:
    if reduction != "none":
        raise ValueError(reduction)
    result = x.copy()
    result[tuple(np.moveaxis(indices, -1, 0))] = updates
    return result


@RULES.register("Slice")
def _slice(x: Array, *given: Any, shape: Shape, starts: Any = (), ends: Any = (), axes: Any = None) -> Array:
    starts, ends, axes, steps = (*(given or (starts, ends, axes)), None, None)[:4]
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        index[axis] = slice(int(starts[i]), int(ends[i]), 1 if steps is None else int(steps[i]))
    return x[tuple(index)]


@RULES.register("Transpose")
def _transpose(x: Array, *, perm: Sequence[int] | None = None, shape: Shape) -> Array:
    return x.transpose(perm)


@RULES.register("Expand")
def _expand(x: Array, _: Array, *, shape: Shape) -> Array:
    return np.broadcast_to(x, shape)


@RULES.register("Tile")
def _tile(x: Array, repeats: Array, *, shape: Shape) -> Array:
    return np.tile(x, repeats)


@RULES.register("ConstantOfShape")
def _fill(_: Array, *, value: Any = 0, shape: Shape) -> Array:
    return np.full(shape, np.reshape(value, ()))


@RULES.register("Range")
def _range(start: Array, _: Array, step: Array, *, shape: Shape, **__: Any) -> Any:
    return start + step * np.arange(shape[0])


@RULES.register("CumSum")
def _cumulative_sum(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0, shape: Shape) -> Any:
    flipped = axis.item() if reverse else ()
    return np.flip(np.flip(x, flipped).cumsum(axis.item()), flipped) - x * exclusive


@RULES.register("Pad")
def _pad(x: Array, pads: Array, fill: Any = None, *, mode: Any = "constant", shape: Shape) -> Any:
    options = {"constant_values": fill.item()} if fill is not None and mode == "constant" else {}
    return np.pad(x, pads.reshape(2, -1).T, mode, **options)
