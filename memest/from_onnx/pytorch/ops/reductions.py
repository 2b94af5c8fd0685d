"""Sums, means and extremes over axes."""

from __future__ import annotations

from memest.from_onnx.graph import Shape
from memest.from_onnx.pytorch.autograd import Backward, Gradients, Wanted, record
from memest.from_onnx.pytorch.device import Tensor
from memest.from_onnx.pytorch.methods import pointwise, reshape, to_full_precision
from memest.from_onnx.pytorch.ops.registry import Call, rule
from memest.from_onnx.pytorch.ops.views import into_zeros
from memest.from_onnx.pytorch.reduction import reduce
from memest.kernels.layout import Layout, dense, expanded, formatted, is_channels_last, like

_TEMPORARIES_OF_A_PRODUCT = 6  # with a zero among its factors, backward takes cumulative products from both ends


def _axes(call: Call, x: Tensor) -> Shape:
    rank = len(x.shape)
    if call.layer.op.startswith("Global"):
        return tuple(range(2, rank))
    return tuple(axis % rank for axis in call.layer.attributes.get("axes") or call.values(1) or range(rank))


def summed(x: Tensor, axes: Shape, shape: Shape, mean: bool, dtype: str | None = None) -> Tensor:
    """A sum's gradient is a broadcast view; a mean's is that view divided, which makes it real."""
    whole = x.shape

    def backward(_: Wanted, grad: Tensor) -> Gradients:
        grad = reshape(grad, tuple(1 if axis in axes else size for axis, size in enumerate(whole)))
        spread = grad.view(expanded(grad.layout, whole))
        return [pointwise(spread) if mean else spread]

    return record(reduce(x, axes, shape, dtype), (x,), backward)


def pooled(x: Tensor, shape: Shape) -> Tensor:
    """adaptive_avg_pool2d to one pixel is a mean whose result keeps the strides of channels-last."""
    y = summed(x, tuple(range(2, len(x.shape))), shape, mean=True)
    if len(shape) == len(x.shape) > 3 and is_channels_last(x.layout):
        y.layout = formatted(shape, y.dtype, True)
    return y


@rule("ReduceMean", "GlobalAveragePool")
def mean(call: Call, x: Tensor) -> Tensor:
    # The default exporter writes the pooling as a mean over the last axes, backwards.
    if call.layer.op == "GlobalAveragePool" or _axes(call, x) == tuple(range(len(x.shape) - 1, 1, -1)):
        return pooled(x, call.shape)
    return summed(x, _axes(call, x), call.shape, mean=True)


@rule("ReduceSum")
def sum_(call: Call, x: Tensor) -> Tensor:
    half = call.device.autocast and x.dtype in ("float16", "bfloat16")
    return summed(x, _axes(call, x), call.shape, mean=False, dtype="float32" if half else None)


@rule("ReduceMax", "ReduceMin", "GlobalMaxPool")
def extreme(call: Call, x: Tensor) -> Tensor:
    y = reduce(x, _axes(call, x), call.shape)
    if call.layer.origin in ("amax", "amin"):
        return record(y, (x,), _shared_by_ties, saved=(x, y))
    return record(y, (x,), into_zeros, saved=(x.new(dense(call.shape, "int64")),))


def _shared_by_ties(wanted: Wanted, grad: Tensor) -> Gradients:
    """grad / mask.sum() * mask. The sum first casts the mask to int64."""
    assert wanted[0]
    mask = grad.new(like(wanted[0], "bool"))
    mask.new(like(mask.layout, "int64"))
    return [mask.new(like(wanted[0]))]


def _formula(whole: Layout, temporaries: int) -> Backward:
    """A derivative whose intermediate results have the size of the input, and stay until it is done."""
    return lambda _, grad: [grad.new(whole) for _ in range(temporaries + 1)][-1:]


@rule("ReduceLogSumExp")
def log_sum_exp(call: Call, x: Tensor) -> Tensor:
    """It sums exp(x - max), and its derivative is grad * (x - y).exp()."""
    x = to_full_precision(x)
    y = reduce(pointwise(x), _axes(call, x), call.shape)
    return record(y, (x,), _formula(like(x.layout), temporaries=2), saved=(x, y))


@rule("ReduceL1", "ReduceL2", "ReduceProd", "ReduceLogSum", "ReduceSumSquare", "GlobalLpPool")
def norm(call: Call, x: Tensor) -> Tensor:
    """Autocast asks these for an fp32 result, which the kernel makes without a copy of its input."""
    dtype = "float32" if call.device.autocast and x.dtype != "float64" else x.dtype
    temporaries = _TEMPORARIES_OF_A_PRODUCT if call.layer.op == "ReduceProd" else 1  # grad * (x / norm)
    y = reduce(x, _axes(call, x), call.shape, dtype)
    return record(y, (x,), _formula(like(x.layout, dtype), temporaries), saved=(x, y))
