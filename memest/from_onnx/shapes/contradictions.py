"""Catches input shapes that onnx's rules accept but no runtime does. A check raises Contradiction or returns."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from memest.from_onnx.reading.facts import NOTHING, Contradiction, Fact, text
from memest.from_onnx.reading.limits import MAX_SIZE
from memest.from_onnx.shapes.small_values import largest
from memest.registry import Registry

CHECKS = Registry()


def expect(what: str, expected: int, x: Fact, axis: int) -> None:
    if x.shape[axis] != expected:
        raise Contradiction(f"it takes {expected} {what}, but its input {text(x.shape)} has {x.shape[axis]}")


@CHECKS.register("Flatten")
def _countable(x: Fact, **_: Any) -> None:
    if x.size > MAX_SIZE:
        raise Contradiction(f"its input {text(x.shape)} has more than 2^63 elements, the most that ONNX can count")


@CHECKS.register("Reshape")
def _reshape(x: Fact, target: Fact = NOTHING, *, allowzero: int = 0, **_: Any) -> None:
    if target.value is None:
        return
    _countable(x)
    wanted = target.value.tolist()
    sizes = [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(wanted)]
    fixed = prod(size for size in sizes if size != -1)
    if (fixed and x.size % fixed) if -1 in sizes else x.size != fixed:
        raise Contradiction(f"it can't reshape {text(x.shape)} to {wanted}")


@CHECKS.register("MaxPool", "AveragePool", "LpPool")
def _window(
    x: Fact,
    *,
    kernel_shape: Sequence[int],
    dilations: Sequence[int] = (),
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    **_: Any,
) -> None:
    if len(x.shape) != len(kernel_shape) + 2:
        raise Contradiction(f"it takes {len(kernel_shape) + 2} axes, but its input is {text(x.shape)}")
    for axis, kernel in enumerate(() if auto_pad.startswith("SAME") else kernel_shape):
        span = (kernel - 1) * (dilations[axis] if dilations else 1) + 1
        overhang = strides[axis] - 1 if ceil_mode and strides else 0
        if x.shape[axis + 2] + sum(pads[axis :: len(kernel_shape)]) + overhang < span:
            raise Contradiction(f"its input {text(x.shape)} is too small for its {text(kernel_shape)} window")


@CHECKS.register("Conv", "ConvInteger", "FusedConv", "DeformConv")
def _conv(x: Fact, weight: Fact, *_: Fact, group: int = 1, **attributes: Any) -> None:
    _window(x, **{**attributes, "kernel_shape": weight.shape[2:]})
    expect("channels", weight.shape[1] * group, x, 1)


@CHECKS.register("QLinearConv")
def _quantized_conv(*inputs: Fact, **attributes: Any) -> None:
    _conv(inputs[0], inputs[3], **attributes)


@CHECKS.register("ConvTranspose", "InstanceNormalization", "BatchNormalization")
def _channels(x: Fact, weight: Fact, *_: Fact, **__: Any) -> None:
    if len(x.shape) > 1:
        expect("channels", weight.shape[0], x, 1)


@CHECKS.register("Gemm")
def _gemm(a: Fact, b: Fact, *_: Fact, transA: int = 0, transB: int = 0, **__: Any) -> None:
    if len(a.shape) == len(b.shape) == 2:
        expect("features", b.shape[1 if transB else 0], a, 0 if transA else 1)


@CHECKS.register("MatMul", "MatMulInteger")
def _matmul(a: Fact, b: Fact, *_: Fact) -> None:
    expect("features", b.shape[-2:][0], a, -1)


@CHECKS.register("MatMulNBits")
def _packed_matmul(a: Fact, *_: Fact, K: int, **__: Any) -> None:
    expect("features", K, a, -1)


@CHECKS.register("LayerNormalization", "RMSNormalization", "PRelu")
def _scaled(x: Fact, scale: Fact, *_: Fact, **__: Any) -> None:
    if any(size not in (1, own) for size, own in zip(scale.shape[::-1], x.shape[::-1])):
        raise Contradiction(f"its weight is {text(scale.shape)}, which doesn't suit its input {text(x.shape)}")


@CHECKS.register("LSTM", "GRU", "RNN")
def _recurrent(x: Fact, weight: Fact, *others: Fact, layout: int = 0, **_: Any) -> None:
    expect("features", weight.shape[-1], x, -1)
    for state in others[3:5]:
        if state.shape:
            expect("sequences, as in its initial state", state.shape[1 - layout], x, 1 - layout)


@CHECKS.register("Gather", "GatherElements")
def _gather(table: Fact, indices: Fact, *, axis: int = 0) -> None:
    if (index := largest(indices)) is not None and index >= table.shape[axis]:
        raise Contradiction(f"it looks up position {index} in a table of {table.shape[axis]} ({text(table.shape)})")


@CHECKS.register("EmbedLayerNormalization")
def _embedding(ids: Fact, _: Fact, __: Fact, positions: Fact, *___: Fact, **____: Any) -> None:
    if ids.shape[1] > positions.shape[0]:
        raise Contradiction(f"its input has {ids.shape[1]} positions, but its table has {positions.shape[0]}")


@CHECKS.register("DepthToSpace")
def _depth_to_space(x: Fact, *, blocksize: int, **_: Any) -> None:
    if x.shape[1] % blocksize**2:
        raise Contradiction(f"the channels of {text(x.shape)} don't divide by {blocksize**2}")


@CHECKS.register("SpaceToDepth")
def _space_to_depth(x: Fact, *, blocksize: int, **_: Any) -> None:
    if any(size % blocksize for size in x.shape[2:]):
        raise Contradiction(f"the sides of {text(x.shape)} don't divide by {blocksize}")
