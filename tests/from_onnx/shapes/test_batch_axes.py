"""Which axis is the batch, where the file's names don't tell or its sizes mislead."""

import numpy as np
import pytest

import memest
from memest.from_onnx.model import load
from tests.from_onnx.helpers import export, graph_of, output_shapes, parse

GRU = {"W": (1, 24, 16), "R": (1, 24, 8)}
RECUR = 'y = GRU<hidden_size=8>(e, W, R, "", "", h0)'


def input_shapes(graph):
    return [graph.tensors[name].shape for name in graph.inputs]


@pytest.mark.parametrize(
    ("declared", "route", "stored"),
    [
        ("int64[100,2]", "e = Gather(table, x)", {"table": (50, 16)}),
        ("int64[100,2]", "i = Cast<to=6>(x)  t = Gather(table, i)  e = Dropout(t)", {"table": (50, 16)}),
        ("float[100,2,4]", "t = MatMul(x, w)  e = Relu(t)", {"w": (4, 16)}),
        ("float[100,2]", "t = Unsqueeze(x, last)  e = MatMul(t, w)", {"w": (1, 16), "last": [2]}),
        ("float[100,2,16]", "e = LayerNormalization(x, w)", {"w": (16,)}),
        (
            "float[100,2,4]",
            "f = Reshape(x, flat)  t = Gemm(f, w)  e = Reshape(t, back)",
            {"w": (4, 16), "flat": [200, 4], "back": [100, 2, 16]},
        ),
        (
            "float[100,2,4]",
            "f = Transpose<perm=[1,2,0]>(x)  t = Conv(f, w)  e = Transpose<perm=[2,0,1]>(t)",
            {"w": (16, 4, 1)},
        ),
    ],
)
def test_time_comes_first_whatever_lies_before_the_recurrent_layer(declared, route, stored):
    model = parse(f"g ({declared} x) => (y) {{ {route}  {RECUR} }}", h0=(1, 2, 8), **GRU, **stored)
    graph = graph_of(model, batch=64)
    assert (input_shapes(graph)[0][:2], output_shapes(graph)) == ((100, 64), [(100, 1, 64, 8)])
    assert graph_of(model, input_shapes(graph)[0]).batch == 64


@pytest.mark.parametrize(("perm", "axis"), [("0,1,2", 1), ("1,0,2", 0)])
@pytest.mark.parametrize("dims", ["?,?", "1,1", "7,7", "a,c"])
def test_the_route_decides_where_the_sizes_do_not(dims, perm, axis):
    nodes = f"t = Gather(table, x)  e = Transpose<perm=[{perm}]>(t)  y = GRU<hidden_size=8>(e, W, R)"
    model = parse(f"g (int64[{dims}] x, int64[{dims}] mask) => (y) {{ {nodes} }}", table=(50, 16), **GRU)
    assert load(model).batch_axes == {"x": axis, "mask": axis}


def test_a_scan_runs_along_time():
    model = parse(
        """g (float[9,2,4] x, float[2,4] h) => (y) { y = Scan(h, x) <num_scan_inputs=1,
            body = b (float[?,?] old, float[?,?] item) => (float[?,?] new) { new = Add(old, item) }> }"""
    )
    assert input_shapes(graph_of(model, batch=5)) == [(9, 5, 4), (5, 4)]


@pytest.mark.parametrize(("batch_first", "shape"), [(False, (6, 5, 8)), (True, (5, 3, 8))])
def test_attention_runs_along_time(batch_first, shape):
    torch = pytest.importorskip("torch")
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first, activation=torch.tanh)
    assert input_shapes(graph_of(export(torch.nn.Sequential(layer), torch.ones(6, 3, 8)), batch=5)) == [shape]


FIRST = "e = Transpose<perm=[1,0,2]>(x)"


@pytest.mark.parametrize(
    ("state", "nodes", "shapes"),
    [
        (", float[1,1,8] h0", f"{FIRST} {RECUR}", [(1, 6, 8)]),
        (", float[2,1,8] both", f"{FIRST}  h0, other = Split<num_outputs=2>(both)  {RECUR}", [(2, 6, 8)]),
        (", float[1,8] h", f"{FIRST}  h0 = Unsqueeze(h, zero)  {RECUR}", [(6, 8)]),
        (", float[1,8] h", "f = Flatten(x)  y = Concat<axis=1>(f, h)", [(6, 8)]),
        ("", f"{FIRST}  h0 = Identity(zeros)  {RECUR}", []),
    ],
)
def test_a_state_at_batch_1_follows_a_free_batch(state, nodes, shapes):
    model = parse(f"g (float[N,1,16] x{state}) => (y) {{ {nodes} }}", zero=[0], zeros=(1, 1, 8), **GRU)
    graph = graph_of(model, batch=6)
    assert input_shapes(graph) == [(6, 1, 16), *shapes]
    assert graph.fixed_batch == 1
    assert memest.fit(model, gpu="t4", mode="infer").batch > 1000


def zeroed(declared, nodes="y = Relu(x)"):
    return parse(f"g ({declared}) => (y) {{ {nodes} }}")


@pytest.mark.parametrize(
    ("declared", "given", "shapes"),
    [
        ("float[0,28] x", [], [(64, 28)]),
        ("float[0,3,0,0] x", [(1, 3, 9, 9)], [(64, 3, 9, 9)]),
        ("int64[0,0] x, int64[0,0] mask, int64[0] lengths", [(1, 9)], [(64, 9), (64, 9), (64,)]),
        ("float[0,4] x, float[0,2,0,8] past_key", [], [(64, 4), (64, 2, 0, 8)]),
        ("float[?,4] x, float[0] roi", [], [(64, 4), (0,)]),
    ],
)
def test_a_size_stored_as_0_is_free(declared, given, shapes):
    assert input_shapes(graph_of(zeroed(declared, "y = Identity(x)"), *given, batch=64)) == shapes


@pytest.mark.parametrize(("given", "message"), [([], "leaves open"), ([(1, 3, 0, 0)], "size of 0")])
def test_an_image_is_never_empty(given, message):
    with pytest.raises(memest.ShapeError, match=message):
        graph_of(zeroed("float[1,3,0,0] x"), *given)


def test_onnxruntime_takes_a_size_of_0_literally():
    onnxruntime, model = pytest.importorskip("onnxruntime"), zeroed("float[0,28] x")
    with pytest.raises(Exception, match="Expected: 0"):
        onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": np.ones((2, 28), "float32")})
    assert "will refuse" in memest.estimate(model, batch=2, runtime="onnxruntime").warnings[0]


@pytest.mark.parametrize(("shape", "what"), [((2, 28), "batch"), ((1, 30), "size")])
def test_onnxruntime_refuses_other_sizes_than_the_declared_ones(shape, what):
    assert f"takes this {what}" in memest.estimate(zeroed("float[1,28] x"), shape, runtime="onnxruntime").warnings[0]


def test_stacked_layers_cut_their_states_from_one_input():
    nodes = f"{FIRST}  h0, other = Split<num_outputs=2>(both)  {RECUR}"
    model = parse(f"g (float[2,5,16] x, float[2,2,8] both) => (y) {{ {nodes} }}", **GRU)
    assert input_shapes(graph_of(model, batch=6)) == [(6, 5, 16), (2, 6, 8)]


def test_a_loop_that_carries_a_state_runs_along_time():
    model = parse(
        """g (float[9,2,4] x) => (y) { y = Loop(trips, "", start) <body = b (int64 i, bool go, float[?,?] h)
            => (bool on, float[?,?] next) { on = Identity(go)  item = Gather(x, i)  next = Add(h, item) }> }""",
        trips=9,
        start=(2, 4),
    )
    graph = graph_of(model, batch=5)
    assert (input_shapes(graph), output_shapes(graph)) == ([(9, 5, 4)], [(5, 4)])


def test_a_batch_stored_as_0_is_followed_through_constants_that_hold_1():
    model = parse("g (float[0,4,7] x) => (y) { y = Reshape(x, flat) }", flat=[1, 28])
    assert output_shapes(graph_of(model, batch=5)) == [(5, 28)]


def test_features_are_not_taken_for_the_batch():
    model = parse("g (float[?,16] x) => (y) { e = Unsqueeze(x, one)  y = GRU<hidden_size=8>(e, W, R) }", one=[1], **GRU)
    assert load(model).batch_axes == {"x": 0}
