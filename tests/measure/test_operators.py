"""One node at a time against ONNX Runtime. A shape stands for a random input; anything else is stored."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from memest.errors import MeasureError
from memest.from_onnx.pytorch.ops import RULES
from memest.measure.ops import OPERATORS
from memest.measure.runner import CONTROL_FLOW
from tests.measure.running import run_in_onnxruntime, run_in_torch

X, ROWS = (2, 4, 6, 6), (3, 4)
RANDOM = np.random.default_rng(0)


def weights(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def case(op, *inputs, outputs=1, opset=23, **attributes):
    return pytest.param(op, inputs, outputs, opset, attributes, id=op)


UNARY = "Abs Atan Ceil Celu Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu LogSoftmax Mish Neg Relu Round"
UNARY += " Selu Sigmoid Sign Sin Softmax Softplus Softsign Tanh ThresholdedRelu Transpose Flatten Trilu ArgMax IsNaN"
BINARY = "Add Sub Mul Div Max Min Mean Sum Less GreaterOrEqual Equal"
REDUCTIONS = "Mean Sum Max Min Prod L1 L2 LogSumExp SumSquare"
CASES = [
    *(case(op, ROWS) for op in UNARY.split()),
    *(case(op, ROWS, (4,)) for op in BINARY.split()),
    *(case(f"Reduce{kind}", X, [1, -1]) for kind in REDUCTIONS.split()),
    case("ReduceMean", X, axes=[2], keepdims=0, opset=11),
    case("Softmax", X, axis=1, opset=11),
    case("Clip", X, 0.0, 0.5),
    case("Clip", X, None, 0.5),
    case("Pow", X, 2.0),
    case("PRelu", X, weights(4, 1, 1)),
    case("CumSum", ROWS, 1, reverse=1, exclusive=1),
    case("Cast", ROWS, to=7),
    case("Conv", X, weights(6, 2, 3, 3), weights(6), group=2, pads=[0, 1, 2, 0], dilations=[2, 1]),
    case("Conv", X, weights(3, 4, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
    case("Conv", (1, 2, 4, 4, 4), weights(3, 2, 2, 2, 2)),
    case("ConvTranspose", X, weights(4, 2, 3, 3), strides=[2, 2], pads=[0, 1, 1, 0]),
    case("MaxPool", X, kernel_shape=[3, 3], strides=[2, 2], pads=[0, 0, 1, 1]),
    case("MaxPool", (2, 3, 9), kernel_shape=[2], strides=[2], ceil_mode=1),
    case("AveragePool", X, kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
    case("AveragePool", X, kernel_shape=[3, 3], pads=[0, 0, 2, 1]),
    case("LpPool", X, kernel_shape=[2, 2], p=3),
    case("GlobalMaxPool", X),
    case("GlobalAveragePool", X),
    case("Resize", X, None, [1.0, 1.0, 2.0, 2.0]),
    case("Resize", X, None, None, [2, 4, 9, 9], mode="linear", coordinate_transformation_mode="align_corners"),
    case("Resize", X, None, [1.0, 2.0, 2.0, 1.0], mode="linear"),
    case("GridSample", X, (2, 3, 3, 2)),
    case("LRN", X, size=3, alpha=0.5),
    case("LpNormalization", ROWS),
    case("InstanceNormalization", X, weights(4), weights(4)),
    case("RMSNormalization", X, weights(6)),
    case("Gemm", ROWS, (3, 5), weights(5), transA=1, alpha=0.5, beta=2.0),
    case("Einsum", X, X, equation="bhid,bhjd->bhij"),
    case("Attention", X, (2, 2, 6, 6), (2, 2, 6, 6), weights(6, 6), is_causal=1),
    case("RotaryEmbedding", X, weights(2, 6, 3), weights(2, 6, 3), interleaved=1),
    case("LSTM", (5, 2, 3), weights(1, 16, 3), weights(1, 16, 4), None, None, (1, 2, 4), outputs=3, hidden_size=4),
    case("RNN", (5, 2, 3), weights(1, 4, 3), weights(1, 4, 4), weights(1, 8), hidden_size=4, direction="reverse"),
    case("Slice", X, [-1, 1], [-9, 5], [3, 1], [-2, 2]),
    case("Split", X, [1, 3], axis=1, outputs=2),
    case("Pad", X, [0, 1, 2, 0, 0, 0, -1, 1], 3.0),
    case("Pad", X, [0, 1, 2, 0, 0, 2, 1, 0], mode="reflect"),
    case("Tile", ROWS, [2, 3]),
    case("Expand", (3, 1), [2, 1, 4]),
    case("DepthToSpace", X, blocksize=2),
    case("DepthToSpace", X, blocksize=2, mode="CRD"),
    case("SpaceToDepth", X, blocksize=2),
    case("Gather", X, [[-1, 0]], axis=1),
    case("GatherElements", ROWS, [[0, -1], [1, 1], [3, 2]], axis=1),
    case("GatherND", X, [[1], [3]], batch_dims=1),
    case("ScatterElements", ROWS, [[0], [-1], [2]], (3, 1), axis=1, reduction="add"),
    case("ScatterND", ROWS, [[2], [0]], (2, 4)),
    case("TopK", ROWS, [2], outputs=2),
]


def model_of(op, inputs, outputs, opset, attributes):
    names = ["" if given is None else f"x{index}" for index, given in enumerate(inputs)]
    feed = {name: weights(*given) for name, given in zip(names, inputs) if isinstance(given, tuple)}
    stored = {name: np.array(given) for name, given in zip(names, inputs) if name and name not in feed}
    results = [f"y{index}" for index in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, **attributes)],
        op,
        [helper.make_tensor_value_info(name, 1, x.shape) for name, x in feed.items()],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(x.astype("float32") if x.dtype == float else x, name) for name, x in stored.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), feed


@pytest.mark.parametrize(("op", "inputs", "outputs", "opset", "attributes"), CASES)
def test_operator_equals_onnxruntime(op, inputs, outputs, opset, attributes):
    model, feed = model_of(op, inputs, outputs, opset, attributes)
    for ours, theirs in zip(run_in_torch(model, feed), run_in_onnxruntime(model, feed), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


def test_an_unsupported_operator_is_named_with_the_ways_around_it():
    with pytest.raises(MeasureError, match=r"can't run Det in torch.*--module.*--runtime onnxruntime"):
        run_in_torch(*model_of("Det", [(3, 3)], 1, 22, {}))


def test_whatever_layers_invents_can_be_run():
    """A layer that is no ONNX operator has no other way to be verified. Control flow is refused by name."""
    from onnx.defs import has

    assert {op for op in RULES if op.isidentifier() and not has(op)} - OPERATORS.keys() == CONTROL_FLOW.keys()
