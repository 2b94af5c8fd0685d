"""torch.einsum, after einsum and sumproduct_pair in ATen/native/Linear.cpp."""

from __future__ import annotations

from collections import Counter
from math import prod
from typing import NamedTuple

from memest.from_onnx.pytorch.device import Tensor
from memest.from_onnx.pytorch.methods import permute, reshape, to_low_precision
from memest.from_onnx.pytorch.ops.arithmetic import multiply
from memest.from_onnx.pytorch.ops.fallback import one_kernel
from memest.from_onnx.pytorch.ops.products import product
from memest.from_onnx.pytorch.ops.reductions import summed
from memest.from_onnx.pytorch.ops.registry import Call, rule

_ELLIPSIS_LABELS = "0123456789"


@rule("Einsum")
def einsum(call: Call, *operands: Tensor, equation: str = "") -> Tensor | list[Tensor | None]:
    """The operands are contracted from left to right."""
    labels = _parse(equation, [len(x.shape) for x in operands])
    if any(len(set(own)) != len(x.shape) for own, x in zip(labels.operands, operands)):  # it takes a diagonal
        return one_kernel(call, *operands)
    kept = len(labels.result)
    order = "".join(dict.fromkeys(labels.result + "".join(sorted("".join(labels.operands)))))
    result, *others = (_aligned(to_low_precision(x), own, order) for x, own in zip(operands, labels.operands))
    while others:
        other = others.pop(0)
        done = [axis for axis in range(kept, len(order)) if all(x.shape[axis] == 1 for x in others)]
        result = _contracted(result, other, [a for a in done if result.shape[a] > 1 and other.shape[a] > 1])
    if prod(result.shape[kept:]) > 1:
        return summed(result, tuple(range(kept, len(order))), call.shape, mean=False)
    return reshape(result, call.shape)


class _Labels(NamedTuple):
    operands: list[str]
    result: str


def _parse(equation: str, ranks: list[int]) -> _Labels:
    """The axes of an ellipsis get digits as their labels, aligned at the right."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    widths = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks)]
    digits = _ELLIPSIS_LABELS[: max(widths)]
    if not arrow:
        result = "..." + "".join(
            sorted(label for label, uses in Counter(left).items() if label.isalpha() and uses == 1)
        )
    operands = [term.replace("...", digits[len(digits) - width :]) for term, width in zip(terms, widths)]
    return _Labels(operands, result.replace("...", digits))


def _aligned(x: Tensor, own: str, order: str) -> Tensor:
    """A view with an axis for every label in the equation."""
    sizes = dict(zip(own, x.shape))
    x = permute(x, tuple(own.index(label) for label in order if label in own))
    return reshape(x, tuple(sizes.get(label, 1) for label in order))


def _contracted(a: Tensor, b: Tensor, axes: list[int]) -> Tensor:
    """One bmm. Each operand is permuted and flattened first, which copies it unless its strides allow a view."""
    shape = tuple(1 if axis in axes else max(sizes) for axis, sizes in enumerate(zip(a.shape, b.shape)))
    if not axes:
        return multiply(a, b, shape, a.dtype)
    free = [axis for axis in range(len(shape)) if axis not in axes]
    batch = [axis for axis in free if a.shape[axis] > 1 and b.shape[axis] > 1]
    rows = [axis for axis in free if a.shape[axis] > 1 and axis not in batch]
    columns = [axis for axis in free if a.shape[axis] == 1]
    count, height, width = (prod(shape[axis] for axis in group) for group in (batch, rows, columns))
    depth = prod(a.shape[axis] for axis in axes)
    a = reshape(permute(a, (*batch, *rows, *axes, *columns)), (count, height, depth))
    b = reshape(permute(b, (*batch, *axes, *columns, *rows)), (count, depth, width))
    order = (*batch, *rows, *axes, *columns)
    y = reshape(product(a, b, (count, height, width)), tuple(shape[axis] for axis in order))
    return permute(y, tuple(order.index(axis) for axis in range(len(shape))))
