"""What CUDA kernels take from the arena besides their outputs, as calibration/ort_sweep.py recorded it on an H100."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from memest.from_onnx.graph import Shape, Tensor
from memest.from_onnx.onnxruntime import attention_scratch, convolution  # noqa: F401 (it registers its rules)
from memest.from_onnx.onnxruntime.scratch_rules import RULES, rule, width
from memest.from_onnx.onnxruntime.session_graph import MICROSOFT, Operation, SessionGraph
from memest.hardware.gpu import Gpu
from memest.kernels.convolution import Convolution
from memest.kernels.recurrent import Cell, Recurrent, dropout_state_size, recurrent_workspace

CUDNN_RECURRENT = ("RNN", "GRU", "LSTM")
# Most standard operators need no scratch, so the exceptions without a rule are listed; for others, the reverse.
STANDARD_WITHOUT_RULE = {"Compress", "DeformConv", "DFT", "NonMaxSuppression", "STFT"}
MICROSOFT_WITHOUT_SCRATCH = {
    *("BiasAdd", "BiasGelu", "BiasSoftmax", "BiasSplitGelu", "DequantizeLinear", "EmbedLayerNormalization", "FastGelu"),
    *("GatherBlockQuantized", "Gelu", "GridSample", "QuantizeLinear", "QuickGelu", "RotaryEmbedding"),
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "Trilu"),
}
# These make their temporary tensors with the plain allocator.
SCRATCH_WITHOUT_STREAM = ("Softmax", "LogSoftmax", "Einsum")
MOST_PASSED_BY_VALUE = 32  # tensors of a Concat or a Split


def scratch(session: SessionGraph, operation: Operation, gpu: Gpu) -> Sequence[int]:
    found = RULES.get(operation.kernel) if operation.on_gpu else None
    outputs = [session.tensors[name] for name in operation.outputs if name]
    if not found or not outputs or not outputs[0].bytes:
        return ()
    inputs = [session.tensors[name] if name else None for name in operation.inputs]
    facts = {"op": operation.op, "outputs": outputs, "opset": session.opset, "capability": gpu.capability}
    sizes: Sequence[int] = found(outputs[0], *inputs, **{**operation.attributes, **facts})
    return sizes


def kept_buffers(session: SessionGraph, operation: Operation, gpu: Gpu) -> Sequence[int]:
    """A recurrent kernel keeps random-number states that it never uses, and the weights again in cuDNN's layout."""
    if operation.op not in CUDNN_RECURRENT or not operation.on_gpu:
        return ()
    weights = [session.tensors[name] for name in operation.inputs[1:3]]  # each gets a bias
    return dropout_state_size(gpu), sum(each.bytes + each.bytes // each.shape[-1] for each in weights)


def has_unknown_scratch(operation: Operation) -> bool:
    if operation.domain == MICROSOFT:
        return operation.kernel not in RULES and operation.op not in MICROSOFT_WITHOUT_SCRATCH
    return operation.op in STANDARD_WITHOUT_RULE


@rule("Conv", "ConvTranspose", "com.microsoft.FusedConv")
def _convolution(
    y: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    op: str,
    strides: Shape = (),
    dilations: Shape = (),
    pads: Shape = (),
    auto_pad: str = "NOTSET",
    group: int = 1,
    **_: Any,
) -> list[int]:
    (batch, channels, *before), (filters, *after), kernel = x.shape, y.shape[1:], weight.shape[2:]
    strides, dilations = strides or (1,) * len(kernel), dilations or (1,) * len(kernel)
    padding = tuple(map(max, pads, pads[len(kernel) :])) or (0,) * len(kernel)
    if auto_pad.startswith("SAME"):
        padding = tuple(dilation * (size - 1) // 2 for size, dilation in zip(kernel, dilations))
    geometry = (tuple(before), tuple(after), kernel, strides, padding, dilations)
    dtype = "float16" if width(x) == 2 else "float32"
    conv = Convolution(batch, channels, filters, *geometry, group, op == "ConvTranspose", dtype)
    return [convolution.workspace(conv)] if x.bytes else []


@rule(*CUDNN_RECURRENT)
def _recurrence(
    y: Tensor,
    x: Tensor,
    weight: Tensor,
    state_weight: Tensor,
    *rest: Any,
    op: Cell,
    direction: str = "forward",
    **_: Any,
) -> list[int]:
    """cuDNN's standard algorithm, between a reversed copy of the input and a reordered one of the output."""
    (steps, batch, size), (sides, _gates, hidden) = x.shape, state_weight.shape
    rnn = Recurrent(op, batch, steps, size, hidden, directions=sides, dtype=x.dtype)
    workspace = recurrent_workspace(rnn, "inference", may_persist=False)
    output = steps * batch * hidden * sides * width(x)
    return [4 * batch, x.bytes * (direction == "reverse"), workspace, output * (direction != "forward")]


def _piece_tables(pieces: Sequence[Tensor], whole: Tensor) -> list[int]:
    """Unequal pieces need their sizes, their offsets, the piece of each index along the axis, and their addresses."""
    axes = [axis for axis, sizes in enumerate(zip(*(piece.shape for piece in pieces))) if len(set(sizes)) > 1]
    table = 8 * len(pieces)
    return [table, table, 8 * whole.shape[axes[0]], table] if axes else [table * (len(pieces) > MOST_PASSED_BY_VALUE)]


@rule("Concat")
def _concat(y: Tensor, *pieces: Tensor, **_: Any) -> list[int]:
    return _piece_tables(pieces, y)


@rule("Split")
def _split(y: Tensor, x: Tensor, *sizes: Any, outputs: list[Tensor], **_: Any) -> list[int]:
    return _piece_tables(outputs, x)


@rule("Resize", "Upsample")
def _resize(y: Tensor, *inputs: Any, mode: str = "nearest", **_: Any) -> list[int]:
    """Where each output index reads."""
    return [8 * sum(y.shape) + 32 if mode == "nearest" else 12 * sum(y.shape[2:])]


@rule("InstanceNormalization")
def _instance_normalization(y: Tensor, *inputs: Any, **_: Any) -> list[int]:
    return [4 * prod(y.shape[:2])] * 4 * (y.shape[0] > 1 or width(y) == 2)


@rule("BatchNormalization")
def _batch_normalization(y: Tensor, x: Tensor, scale: Tensor, *rest: Any, **_: Any) -> list[int]:
    return [4 * prod(scale.shape)] * 4 * (width(scale) == 2)


@rule("Softmax", "LogSoftmax")
def _softmax(y: Tensor, x: Tensor, *, opset: int, axis: int = -1, **_: Any) -> list[int]:
    """Off the last axis it transposes there and back."""
    return [x.bytes] * 2 * (opset >= 13 and axis % len(x.shape) != len(x.shape) - 1)


@rule(
    *(f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"))
)
def _reduction(y: Tensor, x: Tensor, listed: Tensor | None = None, *, op: str, axes: Shape = (), **_: Any) -> list[int]:
    """Sums over the first or the last axes have kernels of their own. cuDNN does the rest, with 4 bytes an element."""
    named = listed.value.flat if listed and listed.value is not None else axes
    reduced = {axis % len(x.shape) for axis in named} or range(len(x.shape))
    pattern = [axis in reduced for axis, size in enumerate(x.shape) if size > 1]
    copies = {"ReduceSumSquare": [x.bytes], "ReduceLogSumExp": [x.bytes, y.bytes]}.get(op, [])
    if op in ("ReduceMean", "ReduceSum", "ReduceSumSquare", "ReduceLogSum"):
        if pattern == sorted(pattern, reverse=True):
            return copies
        if pattern == sorted(pattern):
            return [*copies, 8 * prod(y.shape) + 15]
    return [4 * prod(x.shape), *copies]


@rule("ArgMax", "ArgMin")
def _position_of_extreme(y: Tensor, x: Tensor, *, axis: int = 0, **_: Any) -> list[int]:
    if axis % len(x.shape) == len(x.shape) - 1:
        return []
    return [4 * prod(x.shape) * (width(x) == 2), 8 * prod(x.shape), 4 * prod(y.shape), 4 * prod(y.shape)]


@rule("Loop")
def _loop(y: Tensor, *inputs: Any, outputs: list[Tensor], **_: Any) -> list[int]:
    """It holds the results of every trip until it joins them, and the carried values of the trip before."""
    return [output.bytes for output in outputs]


@rule("Einsum")
def _einsum(y: Tensor, *operands: Tensor, equation: str, **_: Any) -> list[int]:
    """It copies each operand with its axes in the order of their first mention, and multiplies in batches.

    The second operand is transposed for that, and so is whatever else is in another order than the product's.
    """
    copies = [*(operand.bytes for operand in operands), y.bytes]
    terms, arrow, result = equation.replace(" ", "").replace("...", "*").partition("->")
    if len(operands) != 2 or not arrow:
        return [*copies, max(operand.bytes for operand in operands), y.bytes]
    left, right = terms.split(",")
    order = list(dict.fromkeys(left + right))
    batch, summed = ([x for x in order if x in left and x in right and (x in result) == kept] for kept in (True, False))
    rows, columns = [x for x in order if x not in right], [x for x in order if x not in left]
    as_multiplied = batch + rows + summed
    turns_left = as_multiplied != [x for x in order if x in as_multiplied]
    turns_result = batch + rows + columns != list(result)
    return [*copies, operands[0].bytes * turns_left, operands[1].bytes, y.bytes * turns_result]


@rule("MatMul", "com.microsoft.FusedMatMul")
def _product(y: Tensor, left: Tensor, right: Tensor, **_: Any) -> list[int]:
    """A broadcast that strides can't express takes three arrays of addresses."""
    counts = {prod(each.shape[:-2]) for each in (left, right)} - {1, prod(y.shape[:-2])}
    return [8 * prod(y.shape[:-2])] * 3 * bool(counts)


@rule("MatMulInteger")
def _integer_product(y: Tensor, left: Tensor, right: Tensor, *zero_points: Any, **_: Any) -> list[int]:
    """At most: both operands padded to cuBLAS's alignment."""
    return [each.bytes for each in (left, right) if each.shape[-1] % 32]


@rule("com.microsoft.MatMulNBits")
def _packed_product(y: Tensor, x: Tensor, *rest: Any, bits: int = 4, **_: Any) -> list[int]:
    """Past a few rows, the whole weight is dequantized for the call."""
    return [x.shape[-1] * y.shape[-1] * width(x)] * (prod(x.shape[:-1]) > (16 if bits == 4 else 4))
