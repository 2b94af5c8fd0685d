"""Sizes that depend on the data, unknown operators, and ONNX Runtime's own."""

import numpy as np
import pytest

from memest.errors import ShapeError
from tests.from_onnx.helpers import assert_agrees_with_onnxruntime, graph_of, output_shapes, parse

MASKED = "g (float[N,5] x) => (float[found] y) { at = NonZero(x)  rows = Transpose(at)  y = GatherND(x, rows) }"


def test_non_zero_takes_its_upper_bound():
    graph = graph_of(parse(MASKED), batch=3)
    assert_agrees_with_onnxruntime(parse(MASKED), graph)  # all ones reach the bound
    assert "--dim at=N" in str(graph.assumptions[0])


def test_a_dim_replaces_the_bound():
    graph = graph_of(parse(MASKED), batch=3, dims={"at": 4})
    assert (output_shapes(graph), graph.assumptions) == ([(4,)], [])


def test_suppression_keeps_at_most_its_limit_for_each_class():
    model = parse(
        "g (float[N,9,4] boxes, float[N,3,9] scores) => (int64[kept,3] y) {"
        " y = NonMaxSuppression(boxes, scores, most) }",
        most=[5],
    )
    apart = np.arange(9, dtype="float32")[:, None] * 2 + np.array([0, 0, 1, 1], "float32")
    assert_agrees_with_onnxruntime(model, graph_of(model, batch=2), boxes=np.stack([apart, apart]))
    assert output_shapes(graph_of(model, dims={"kept": 7})) == [(7, 3)]


DURATIONS = """g (float[N,6] x) => (y) {
    total = ReduceSum<keepdims=0>(x)  length = Cast<to=7>(total)  frames = Range(zero, length, one)
    sizes = Unsqueeze(length, first)  blank = ConstantOfShape(sizes)  cast = Cast<to=1>(frames)
    y = Add(blank, cast) }"""


def test_a_size_without_a_bound_names_the_node_and_one_dim_settles_all_its_uses():
    model = parse(DURATIONS, zero=0, one=1, first=[0])
    with pytest.raises(ShapeError, match=r"'Range_2'.*depends on the data.*--dim total=N"):
        graph_of(model)
    assert_agrees_with_onnxruntime(model, graph_of(model, batch=2, dims={"total": 12}))


def test_a_size_from_an_input_asks_for_its_value():
    model = parse("g (float[N,6] x, int64[2] target) => (y) { y = Reshape(x, target) }")
    with pytest.raises(ShapeError, match="--value target=V,V"):
        graph_of(model)
    assert output_shapes(graph_of(model, values={"target": (2.0, 3.0)})) == [(2, 3)]


CUSTOM = "g (float[{},8] x) => (y) {} {{ t = custom.Mystery(x)  y = Relu(t) }}"


def test_an_unknown_operator_asks_for_its_shape():
    with pytest.raises(ShapeError, match=r"custom\.Mystery.*--shape t=SHAPE"):
        graph_of(parse(CUSTOM.format("N", "")))


@pytest.mark.parametrize("batch_dim", ["N", "1"])
def test_a_given_shape_follows_the_batch_and_the_result_is_incomplete(batch_dim):
    model = parse(CUSTOM.format(batch_dim, ""))
    graph = graph_of(model, (4, 8), shapes={"t": (4, 16)})
    assert output_shapes(graph) == [(4, 16)]
    assert "custom.Mystery" in graph.doubts[0]
    assert output_shapes(graph_of(model, (4, 8), batch=5, shapes={"t": (4, 16)})) == [(5, 16)]
    assert output_shapes(graph_of(model, (4, 8), batch=5, shapes={"t": (7, 16)})) == [(7, 16)]


@pytest.mark.parametrize("batch_dim", ["N", "1"])
def test_an_unknown_operator_takes_the_shape_that_the_file_states(batch_dim):
    graph = graph_of(parse(CUSTOM.format(batch_dim, f"<float16[{batch_dim},3] t>")), batch=6)
    assert (output_shapes(graph), graph.tensors["y"].dtype, len(graph.doubts)) == ([(6, 3)], "float16", 1)


def test_stated_shapes_of_known_operators_are_ignored():
    model = parse("g (float[N,8] x) => (float[1,8] y) <float[1,8] t> { t = Relu(x)  y = Relu(t) }")
    assert output_shapes(graph_of(model, batch=6)) == [(6, 8)]


@pytest.mark.parametrize("flag", [{"dims": {"hieght": 3}}, {"shapes": {"hieght": (3,)}}, {"values": {"hieght": 3}}])
def test_a_name_that_means_nothing_is_refused(flag):
    with pytest.raises(ShapeError, match="names 'hieght'"):
        graph_of(parse("g (float[N,8] x) => (y) { y = Relu(x) }"), **flag)


def bytes_of(*shape):
    return np.ones(shape, "uint8")


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ('(float[N,3,9,9] x) => (y) { y = com.microsoft.FusedConv<activation="Relu">(x, w) }', {"w": (4, 3, 3, 3)}),
        ('(float[N,3] x) => (y) { y = com.microsoft.FusedGemm<activation="Relu">(x, w) }', {"w": (3, 5)}),
        ("(float[N,2,3] x) => (y) { y = com.microsoft.FastGelu(x) }", {}),
        ("(float[N,2,3] x) => (y) { y = SimplifiedLayerNormalization(x, w) }", {"w": (3,)}),
        (
            "(float[N,2,3] x) => (y) { y = com.microsoft.DynamicQuantizeMatMul(x, w, s) }",
            {"w": bytes_of(3, 5), "s": ()},
        ),
        (
            "(float[N,32] x) => (y) { y = com.microsoft.MatMulNBits<K=32, N=5, bits=4, block_size=32>(x, w, s) }",
            {"w": bytes_of(5, 1, 16), "s": (5,)},
        ),
        (
            "(float[N,32] x) => (y) { y = com.microsoft.MatMulBnb4<K=32, N=5, block_size=32, quant_type=1>(x, w, s) }",
            {"w": bytes_of(80), "s": (5,)},
        ),
        (
            "(int64[N,7] x) => (y) { y = com.microsoft.GatherBlockQuantized<block_size=32>(w, x, s) }",
            {"w": bytes_of(9, 16), "s": (9, 1)},
        ),
        (
            "(float[N,5,3] x) => (y, h, c) { y, h, c = com.microsoft.DynamicQuantizeLSTM<hidden_size=2>"
            "(x, w, r, , , , , , s, z, s, z) }",
            {"w": bytes_of(1, 3, 8), "r": bytes_of(1, 2, 8), "s": (1,), "z": bytes_of(1)},
        ),
    ],
)
def test_runtime_operators(text, stored):
    model = parse(f"g {text}", **stored)
    graph = graph_of(model, batch=3)
    assert_agrees_with_onnxruntime(model, graph)
    assert not graph.doubts


def test_a_quantized_graph_cannot_be_trained():
    model = parse("g (float[N,3] x) => (y) { q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z) }")
    assert "quantized" in graph_of(model).untrainable
    assert graph_of(parse("g (float[N,3] x) => (y) { y = Relu(x) }")).untrainable is None


DECODER = """g (float[batch,seq,8] x, int64[batch,total_seq] mask, float[batch,past_seq,8] old) => (y, new) {
    new = Concat<axis=1>(old, x)  keys = Transpose<perm=[0,2,1]>(new)  scores = MatMul(x, keys)
    y = Softmax(scores) }"""


@pytest.mark.parametrize(
    ("dims", "total"), [({}, 5), ({"past_seq": 0}, 5), ({"past_seq": 7}, 12), ({"total_seq": 9}, 9)]
)
def test_a_cache_is_found_by_its_structure_and_its_lengths_add_up(dims, total):
    graph = graph_of(parse(DECODER), (2, 5, 8), dims=dims)
    assert_agrees_with_onnxruntime(parse(DECODER), graph)
    assert graph.kv_cache == ("old", "new")
    assert (graph.tensors["mask"].shape, graph.tensors["new"].shape) == ((2, total), (2, total, 8))
    assert bool(graph.assumptions) == (not dims)
