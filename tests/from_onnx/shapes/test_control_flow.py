import numpy as np
import onnx
import pytest

from memest.errors import ModelError, ShapeError
from memest.from_onnx.graph import Graph
from tests.from_onnx.helpers import assert_agrees_with_onnxruntime, graph_of, output_shapes, parse

BRANCHES = """g (float[N,4] x, int64 rate) => (y) {
    high = Equal(rate, wanted)
    y = If(high) <
        then_branch = a () => (float[?,?] out) <float[4,2] w = {1,1,1,1,1,1,1,1}> { out = MatMul(x, w) },
        else_branch = b () => (float[?,?] out) <float[4,1] w = {1,1,1,1}> { out = MatMul(x, w) }> }"""


@pytest.mark.parametrize(("rate", "weights", "idle"), [(16000, 32, 16), (8000, 16, 32)])
def test_a_decided_branch_is_inlined(rate, weights, idle):
    model = parse(BRANCHES, wanted=16000)
    graph = graph_of(model, batch=3, values={"rate": rate})
    assert_agrees_with_onnxruntime(model, graph, rate=np.array(rate))
    assert [node.op for node in graph.nodes] == ["Equal", "MatMul", "Identity"]
    assert graph.tensors[graph.nodes[1].inputs[1]].bytes == weights
    assert [tensor.bytes for tensor in graph.idle_weights.values()] == [idle]


def test_an_undecided_branch_counts_its_larger_output_and_names_the_flag():
    graph = graph_of(parse(BRANCHES, wanted=16000), batch=3)
    node = graph.nodes[-1]
    assert output_shapes(graph) == [(3, 2)]
    assert node.inputs == ("high", "x")
    assert output_shapes(node.attributes["else_branch"]) == [(3, 1)]
    assert node.attributes["then_branch"].tensors["x"].shape == (3, 4)
    assert "--value rate=" in str(graph.assumptions[0])


def loop(body, limit="trips", start="yes", batch="N", **stored):
    return parse(
        f"""g (float[{batch},4] x) => (last, all) {{ last, all = Loop({limit}, {start}, x) <
            body = b (int64 i, bool go, float[?,?] h) => (bool again, float[?,?] next, float[?,?] kept) {{
                {body}  kept = Relu(x) }}> }}""",
        yes=True,
        **stored,
    )


STEADY = "again = Identity(go)  next = Add(h, x)"
GROWING = "again = Identity(go)  next = Concat<axis=1>(h, x)"
COUNTING = "again = Less(i, stop)  next = Add(h, x)"
SEARCHING = "top = ReduceMax<keepdims=0>(h)  again = Greater(top, zero)  next = Add(h, x)"


@pytest.mark.parametrize(
    ("body", "stored", "trips"),
    [
        (STEADY, {"trips": 1}, 1),
        (STEADY, {"trips": 200}, 200),
        (GROWING, {"trips": 70}, 70),
        (COUNTING, {"trips": 2**63 - 1, "stop": 11}, 12),
        (COUNTING, {"trips": 100, "stop": 11}, 12),
        (SEARCHING, {"trips": 30, "zero": np.float32(0)}, 30),
    ],
)
def test_loops(body, stored, trips):
    model = loop(body, **stored)
    graph = graph_of(model, batch=3)
    assert_agrees_with_onnxruntime(model, graph)
    assert graph.nodes[0].attributes["trip_count"] == trips
    assert isinstance(graph.nodes[0].attributes["body"], Graph)


def test_a_loop_follows_a_baked_batch():
    graph = graph_of(loop(STEADY, batch=1, trips=9), batch=5)
    assert output_shapes(graph) == [(5, 4), (9, 5, 4)]
    assert graph.nodes[0].attributes["body"].tensors["next"].shape == (5, 4)


def test_a_steady_loop_of_any_length_is_arithmetic():
    assert output_shapes(graph_of(loop(STEADY, trips=10**9)))[1] == (10**9, 1, 4)


@pytest.mark.parametrize("model", [loop(GROWING, trips=10**6), loop(COUNTING, trips=2**62, stop=10**9)])
def test_a_loop_past_the_limit_is_refused(model):
    with pytest.raises(ModelError, match="limit of 4,096 iterations"):
        graph_of(model)


def test_an_open_ended_loop_asks_for_its_trips():
    model = loop(SEARCHING, limit='""', zero=np.float32(0))
    with pytest.raises(ShapeError, match="--dim Loop_0=N"):
        graph_of(model)
    assert output_shapes(graph_of(model, dims={"Loop_0": 25}))[1] == (25, 1, 4)


def test_scan():
    model = parse(
        """g (float[N,4] start, float[N,7,4] x) => (last, all) {
            last, all = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[-1],
                body = b (float[?,?] h, float[?,?] item) => (float[?,?] next, float[?,?] kept) {
                    next = Add(h, item)  kept = Relu(next) }> }"""
    )
    assert_agrees_with_onnxruntime(model, graph_of(model, batch=3))


def test_sequences():
    model = parse(
        """g (float[N,7] x) => (y, joined, count) {
            parts = SplitToSequence<axis=1>(x, three)  y = SequenceAt(parts, last)
            more = SequenceInsert(parts, x)  fewer = SequenceErase(more, zero)
            mapped = SequenceMap(fewer) <body = b (float[?,?] item) => (float[?,?] out) {
                out = Concat<axis=0>(item, item) }>
            joined = ConcatFromSequence<axis=1>(mapped)  count = SequenceLength(more) }""",
        three=3,
        last=-1,
        zero=0,
    )
    graph = graph_of(model, batch=2)
    assert_agrees_with_onnxruntime(model, graph)
    assert graph.tensors["more"].bytes == 2 * 14 * 4


FUNCTION = '<domain: "custom", opset_import: ["" : 18, "custom" : 1]> '


def test_local_functions_are_inlined_with_their_attributes():
    model = parse(
        f"""g (float[N,4] x) => (y) {{ wide = custom.Twice<along=1>(x)  y = custom.Outer(wide) }}
        {FUNCTION} Twice <along> (a) => (b) {{ t = Relu(a)  b = Concat<axis: int = @along>(t, t) }}
        {FUNCTION} Outer (a) => (b) {{ t = custom.Twice<along=0>(a)  b = Neg(t) }}"""
    )
    before = model.SerializeToString()
    graph = graph_of(model, batch=3)
    assert_agrees_with_onnxruntime(model, graph)
    assert [node.op for node in graph.nodes] == ["Relu", "Concat", "Relu", "Concat", "Neg"]
    assert len({node.name for node in graph.nodes}) == 5
    assert model.SerializeToString() == before


def test_a_function_that_calls_itself_is_refused():
    model = parse(f"g (float[1] x) => (y) {{ y = custom.F(x) }} {FUNCTION} F (a) => (b) {{ b = custom.F(a) }}")
    with pytest.raises(ModelError, match="calls itself"):
        graph_of(model)


def test_functions_that_expand_past_the_node_limit_are_refused():
    doubling = (f"{FUNCTION} F{i} (a) => (b) {{ t = custom.F{i + 1}(a) b = custom.F{i + 1}(t) }}" for i in range(22))
    with pytest.raises(ModelError, match="more than 500,000 nodes"):
        graph_of(parse("g (float[1] x) => (y) { y = custom.F0(x) }" + " ".join(doubling)))


def test_nesting_past_the_limit_is_refused():
    model = parse("g (bool x) => (y) { y = Identity(x) }")
    graph = model.graph
    for _ in range(26):
        node = graph.node.add(op_type="If", input=["x"], output=["z"])
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
    with pytest.raises(ModelError, match="nest more than 24 deep"):
        graph_of(model)
