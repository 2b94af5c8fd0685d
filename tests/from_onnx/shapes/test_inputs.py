import pytest

from memest.errors import ModelError, ShapeError
from memest.from_onnx.model import load
from memest.options import Options
from tests.from_onnx.helpers import graph_of, parse


def model_with(declared):
    return parse(f"g ({declared}) => (y) {{ y = Identity(a) }}")


@pytest.mark.parametrize(
    ("declared", "options", "shapes", "batch"),
    [
        ("float[N,3] a", {}, [(1, 3)], 1),
        ("float[8,3] a", {}, [(8, 3)], 8),
        ("float[N,3] a", {"dims": {"N": 6}}, [(6, 3)], 6),
        ("float[N,3] a", {"inputs": {0: (4, 3)}, "batch": 9}, [(9, 3)], 9),
        ("float[-1,3] a", {"batch": 2}, [(2, 3)], 2),
        ("float[T,batch,3] a", {"dims": {"T": 7}, "batch": 2}, [(7, 2, 3)], 2),
        ("int64[B,L] a, int64[B,L] b", {"inputs": {"b": (4, 9)}}, [(4, 9), (4, 9)], 4),
        ("int64[B,L] a, int64[B,M] b", {"inputs": {"a": (4, 9), 0: (4, 2)}}, [(4, 9), (4, 2)], 4),
        ("float[?,?] a, float[2,?,8] b, int64 c", {"inputs": {0: (4, 9)}}, [(4, 9), (2, 4, 8), ()], 4),
        ("float[1,9] a, float[2,1,8] b, float[3] c", {"batch": 4}, [(4, 9), (2, 4, 8), (3,)], 4),
        ("float[batch,2] a, float[boxes,4] b", {"batch": 3, "dims": {"boxes": 7}}, [(3, 2), (7, 4)], 3),
        ("int64[N,256] a, int64[N,256] b", {"inputs": {0: (4, 9)}}, [(4, 9), (4, 9)], 4),
        ("int64[?,?] a, int64[?,?] b", {"inputs": {0: (4, 9)}}, [(4, 9), (4, 9)], 4),
        (
            'int64[N,L] a, int64[N,"past + 1"] b, float[N,past,8] c',
            {"dims": {"L": 5, "past": 2}},
            [(1, 5), (1, 7), (1, 2, 8)],
            1,
        ),
        ("float[3,H,W] a", {"inputs": {0: (3, 40, 50)}}, [(3, 40, 50)], 1),
        ("float[N,2] a, float[N,?,8] past", {"inputs": {1: (2, 0, 8)}}, [(2, 2), (2, 0, 8)], 2),
    ],
)
def test_shapes(declared, options, shapes, batch):
    graph = graph_of(model_with(declared), **options)
    assert ([graph.tensors[name].shape for name in graph.inputs], graph.batch) == (shapes, batch)


@pytest.mark.parametrize("open_dim", ["?", "-1", " "])
def test_placeholders_are_not_symbols(open_dim):
    model = model_with("float[1,1] a")
    for dim in model.graph.input[0].type.tensor_type.shape.dim:
        dim.dim_param = open_dim
    assert load(model).inputs[0].dims == (None, None)


def test_a_recurrent_input_has_its_batch_second():
    model = parse("g (float[9,1,3] x) => (y) { y = GRU<hidden_size=2>(x, w, r) }", w=(1, 6, 3), r=(1, 6, 2))
    graph = graph_of(model, batch=4)
    assert (load(model).batch_axes, graph.tensors["y"].shape) == ({"x": 1}, (9, 1, 4, 2))


@pytest.mark.parametrize(
    ("declared", "options", "message"),
    [
        ("float[N,3] a", {"inputs": {"b": (1, 3)}}, r"no such input. It has 'a' of shape \[N, 3\]"),
        ("float[N,3] a", {"inputs": {0: (1, 3), 1: (1, 3)}}, "more --input shapes than inputs"),
        ("float[N,3,H,W] a", {"inputs": {0: (3, 8, 8)}}, "has 4 axes.*--input 1x3x8x8"),
        ("float[N,3,H,W] a", {"inputs": {0: (2, 8, 9, 3)}}, "channels first.*--input 2x3x8x9"),
        ("float[N,H,W,3] a", {"inputs": {0: (2, 3, 8, 9)}}, "channels last.*--input 2x8x9x3"),
        ("float[N,3,H,W] a", {"inputs": {0: (2, 3, 0, 8)}}, "size of 0"),
        ("float[N,3] a", {"inputs": {0: (-2, 3)}}, "size of -2"),
        ("float[N,3] a", {"batch": 0}, "--batch 0"),
        ("float[N,3] a", {"batch": 10**30}, r"past 2\^63"),
        ("float[N,3,H,W] a", {}, "--dim H=N --dim W=N, or --input a:1x3xNxN"),
        ('float[N,"length / 2"] a', {}, "--dim 'length / 2=N'"),
        ("float[N,L] a", {"inputs": {0: (1, 3)}, "dims": {"L": 4}}, "contradicts"),
        ("float[N,3] a, float[N,3] b", {"inputs": {0: (2, 3), 1: (4, 3)}}, "same batch"),
        ("float a", {"batch": 2}, "No input has a batch axis"),
        ("int64 a", {"values": {"a": 1.5}}, "whole number"),
        ("int64[1,3] a", {"values": {"a": (1, 2)}}, "holds 3 values"),
    ],
)
def test_bad_options_name_the_cause_and_the_cure(declared, options, message):
    with pytest.raises(ShapeError, match=message):
        graph_of(model_with(declared), **options)


@pytest.mark.parametrize(
    ("declared", "given", "message"),
    [
        ("float[N,3,H,W]", (2, 5, 8, 8), "takes 3 channels.*--input x:2x3x8x8"),
        ("float[N,C,H,W]", (2, 8, 9, 3), "takes 3 channels.*--input x:2x3x8x9"),
    ],
)
def test_wrong_channels(declared, given, message):
    with pytest.raises(ShapeError, match=message):
        graph_of(parse(f"g ({declared} x) => (y) {{ y = Conv(x, w) }}", w=(4, 3, 1, 1)), given)


def test_a_sequence_input_is_refused():
    with pytest.raises(ModelError, match="not a tensor"):
        graph_of(model_with("seq(float[3]) a"))


def test_one_model_serves_many_options():
    model = load(model_with("float[1,3] a"))
    graphs = [model.graph(Options(batch=batch)) for batch in (2, 1, 5, 2)]
    assert [graph.tensors["y"].shape[0] for graph in graphs] == [2, 1, 5, 2]
