"""Weights that the bodies of If, Loop and Scan read or store. The expected sizes follow from the shapes."""

import numpy as np
import onnx
import pytest

import memest
from tests.from_onnx.helpers import parse

KIB, MIB = 1 << 10, 1 << 20
SQUARE, WEIGHT = (512, 512), MIB
RUNTIMES = ("torch", "keep-all", "onnxruntime")
HEAD = "g (float[N,512] x, bool flag) => (float[?,?] y)"


def branches(then, otherwise, output="y"):
    a, b = f"{output}_a", f"{output}_b"
    return f"""{output} = If(flag) <then_branch = a () => (float[?,?] {a}) {{ {then.replace("OUT", a)} }},
        else_branch = b () => (float[?,?] {b}) {{ {otherwise.replace("OUT", b)} }}>"""


def loop(body, output="y"):
    return f"""{output} = Loop(trips, yes, x) <body = b (int64 i, bool go, float[?,?] h) => (bool on, float[?,?] next)
        {{ on = Identity(go)  {body.replace("OUT", "next")} }}>"""


def model(nodes, head=HEAD, **stored):
    return parse(f"{head} {{ {nodes} }}", trips=100, yes=True, **stored)


def innermost(graph):
    bodies = [each.g for node in graph.node for each in node.attribute if each.type == each.GRAPH]
    return innermost(bodies[0]) if bodies else graph


def with_weight_inside(proto, as_node=False):
    tensor, body = onnx.numpy_helper.from_array(np.ones(SQUARE, "float32"), "w"), innermost(proto.graph)
    if as_node:
        body.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=tensor))
    else:
        body.initializer.append(tensor)
    return proto


PRODUCT, RECURRENCE = "OUT = MatMul(x, w)", "OUT = MatMul(h, w)"
SCAN = """y = Scan(x, steps) <num_scan_inputs=1, body = b (float[?,?] h, float[?,?] item) => (float[?,?] next)
    { sum = Add(h, item)  next = MatMul(sum, w) }>"""
SCAN_HEAD = "g (float[N,512] x, float[100,N,512] steps) => (float[?,?] y)"
IN_A_FUNCTION = f"""{HEAD} {{ y = custom.F(x, flag, w) }}
    <domain: "custom", opset_import: ["" : 18]> F (x, flag, w) => (y) {{ {branches(PRODUCT, PRODUCT)} }}"""
MODELS = {
    "if": model(branches(PRODUCT, PRODUCT), w=SQUARE),
    "loop": model(loop(RECURRENCE), w=SQUARE),
    "scan": model(SCAN, SCAN_HEAD, w=SQUARE),
    "if in a loop": model(loop(branches(RECURRENCE, RECURRENCE, "next")), w=SQUARE),
    "loop in an if": model(branches(loop(RECURRENCE, "y_a"), PRODUCT), w=SQUARE),
    "if in a function": parse(IN_A_FUNCTION, w=SQUARE),
    "transposed for the cheaper branch": model(
        "v = Transpose(w) " + branches("OUT = MatMul(x, v)", "t = Relu(x)  OUT = Relu(t)"), w=SQUARE
    ),
    "stored in a loop": with_weight_inside(model(loop(RECURRENCE))),
    "a Constant in a scan": with_weight_inside(model(SCAN, SCAN_HEAD), as_node=True),
    "stored in a nested branch": with_weight_inside(model(loop(branches(RECURRENCE, "OUT = Relu(h)", "next")))),
    "stored in the cheaper branch": with_weight_inside(model(branches(PRODUCT, "t = Relu(x)  OUT = Relu(t)"))),
}


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("name", MODELS)
def test_a_weight_counts_once(name, runtime):
    result = memest.estimate(MODELS[name], batch=2, runtime=runtime, mode="infer")
    assert result.totals.weights == WEIGHT
    assert result.peak.breakdown["weights"] == pytest.approx(WEIGHT, abs=KIB)


@pytest.mark.parametrize("runtime", RUNTIMES[:2])
@pytest.mark.parametrize("name", MODELS)
def test_a_weight_is_trained_in_the_chosen_precision(name, runtime):
    result = memest.estimate(MODELS[name], batch=2, runtime=runtime, precision="bf16")
    assert (result.step.mode, result.totals.weights, result.totals.optimizer) == ("train", WEIGHT // 2, WEIGHT)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("flag", [0, 1])
@pytest.mark.parametrize("nest", [lambda text: text, lambda text: loop(text.replace("y = If", "next = If"))])
def test_the_branch_that_is_not_taken_keeps_its_weights(nest, flag, runtime):
    proto = model(nest(branches(PRODUCT, "t = MatMul(x, w)  OUT = MatMul(t, v)")), w=SQUARE, v=SQUARE)
    result = memest.estimate(proto, runtime=runtime, mode="infer", values={"flag": flag})
    assert result.totals.weights == 2 * WEIGHT


@pytest.mark.parametrize("values", [{}, {"flag": 1}])
def test_onnxruntime_holds_what_each_branch_folds_and_not_the_original(values):
    folding = "OUT_t = Transpose(w)  OUT = MatMul(x, OUT_t)"
    proto = model(branches(folding, folding), w=(2048, 512))
    assert memest.estimate(proto, runtime="onnxruntime", values=values).totals.weights == 2 * 4 * MIB
    assert memest.estimate(proto, mode="infer", values=values).totals.weights == 4 * MIB


def test_onnxruntime_does_not_fold_what_a_branch_sizes_by_the_input():
    filled = "OUT_s = Shape(x)  OUT_z = ConstantOfShape(OUT_s)  OUT = Add(x, OUT_z)"
    assert memest.estimate(model(branches(filled, filled)), batch=64, runtime="onnxruntime").totals.weights == 0


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_loop_saves_for_backward_what_pytorch_does(precision):
    torch = pytest.importorskip("torch")
    dtype, saved = {"fp32": torch.float32, "bf16": torch.bfloat16}[precision], {}
    w, h = torch.zeros(64, 64, dtype=dtype, requires_grad=True), torch.zeros(128, 64, dtype=dtype)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.setdefault(x.data_ptr(), x), lambda x: x):
        for _ in range(100):
            h = torch.tanh(h @ w)
    del saved[w.data_ptr()]
    proto = model(loop("t = MatMul(h, w)  OUT = Tanh(t)"), HEAD.replace("512", "64"), w=(64, 64))
    result = memest.estimate(proto, batch=128, precision=precision, loss="mean")
    assert sum(row.saved for row in result.layers) == sum(x.nbytes for x in saved.values())


def test_keep_all_keeps_every_trip():
    result = memest.estimate(MODELS["loop"], batch=2, runtime="keep-all", mode="infer")
    assert result.peak.breakdown["activations"] == 100 * 2 * 512 * 4


@pytest.mark.parametrize("mode", ["infer", "train"])
def test_a_list_that_a_loop_appends_to_holds_each_result_once(mode):
    """The results of all the trips, which in training are also what backward keeps, and then their stack."""
    proto = model(
        """none = SequenceEmpty()  last, all = Loop(trips, yes, x, none) <
            body = b (int64 i, bool go, float[?,?] h, items) => (bool on, float[?,?] next, more) {
                on = Identity(go)  t = MatMul(h, w)  next = Tanh(t)  more = SequenceInsert(items, next) }>
        y = ConcatFromSequence<axis=0, new_axis=1>(all)""",
        w=SQUARE,
    )
    result = memest.estimate(proto, batch=512, mode=mode, loss="mean")
    assert result.peak.breakdown["activations"] == pytest.approx(2 * 100 * MIB, rel=0.03)
    assert mode == "infer" or result.totals.optimizer == 2 * WEIGHT


def test_unknown_scratch_inside_a_body_makes_the_estimate_incomplete():
    result = memest.estimate(model(branches("OUT = Bernoulli(x)", "OUT = Relu(x)")), runtime="onnxruntime")
    assert result.incomplete and "Bernoulli" in result.warnings[0]
