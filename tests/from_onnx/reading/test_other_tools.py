"""Files as tf2onnx, onnxruntime's optimizer and other tools write them."""

import numpy as np
import pytest

import memest
from memest.errors import ModelError, ShapeError
from memest.report import render
from tests.from_onnx.helpers import assert_agrees_with_onnxruntime, graph_of, parse, run

LOOP = """g (float[batch,40] x) => (float[batch,40] y) {{
    y{results} = Loop<body = body (int64 i, bool go, float[?,40] state{inside})
        => (bool go_on, float[?,40] next{back}) {{
        wide = MatMul(state, {w})  narrow = MatMul(wide, {v})  next = Tanh(narrow)  go_on = Identity(go)  {copy}
    }}>(trips, yes, x{given}) }}"""
WEIGHTS = {"w": (40, 160), "v": (160, 40), "trips": np.int64(200), "yes": True}


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime"])
def test_weights_that_a_loop_only_hands_on_count_once(runtime):
    names = {"results": ", w_out, v_out", "inside": ", float[40,160] w_in, float[160,40] v_in", "given": ", w, v"}
    names |= {"back": ", float[40,160] w_in, float[160,40] v_copy", "copy": "v_copy = Identity(v_in)"}
    carried = parse(LOOP.format(w="w_in", v="v_in", **names), **WEIGHTS)
    outer = parse(LOOP.format(w="w", v="v", **dict.fromkeys(names, "")), **WEIGHTS)
    assert_agrees_with_onnxruntime(carried, graph_of(carried, (4, 40)))
    first, second = (memest.estimate(each, batch=4, runtime=runtime) for each in (carried, outer))
    assert first.peak.allocated == second.peak.allocated and first.totals.weights == 2 * 40 * 160 * 4


def test_frames_of_one_recording_are_no_batch_of_states():
    model = parse(
        """g (float[length,576] audio, float[1,1,8] h, float[1,1,8] c) => (y) {
            mono = Unsqueeze(audio, one)  features = Conv<strides=[576]>(mono, filters)
            sequence = Transpose<perm=[0,2,1]>(features)  y = LSTM<hidden_size=8>(sequence, w, r, "", "", h, c) }""",
        filters=(8, 1, 576),
        one=[1],
        w=(1, 32, 8),
        r=(1, 32, 8),
    )
    assert_agrees_with_onnxruntime(model, graph_of(model, (100, 576)))
    assert memest.estimate(model, batch=50).outputs[0].shape == (50, 1, 1, 8)


@pytest.mark.parametrize("call", ["LayerNormalization<axis=-1>(x, scale, scale)", "Affine<alpha=2.0, beta=1.0>(x)"])
def test_operators_that_onnxruntime_has_before_the_standard(call):
    model = parse(f"g (float[batch,5,8] x) => (y) {{ z = {call}  y = Relu(z) }}", 9, scale=(8,))
    assert_agrees_with_onnxruntime(model, graph_of(model, (4, 5, 8)))


def test_a_file_for_a_cpu_is_named_as_such():
    model = parse("g (float[1,8,4,4] x) => (y) { y = custom.ReorderInput(x) }")
    model.graph.node[0].domain = model.opset_import[-1].domain = "com.microsoft.nchwc"
    with pytest.raises(ModelError, match=r"for a CPU.*ORT_ENABLE_EXTENDED"):
        memest.estimate(model)


FOR_ONNXRUNTIME = {
    "Gelu": "y = com.microsoft.Gelu(x)",
    "QuantizeLinear": "q = QuantizeLinear(x, scale)  y = DequantizeLinear(q, scale)",
}


@pytest.mark.parametrize("operator", FOR_ONNXRUNTIME)
def test_a_file_that_only_onnxruntime_runs_is_estimated_for_it(operator):
    model = parse(f"g (float[batch,64] x) => (y) {{ {FOR_ONNXRUNTIME[operator]} }}", scale=np.float32(0.1))
    result = memest.estimate(model, batch=4)
    assert result.step.runtime == "onnxruntime" and not result.warnings
    assert any(operator in each and "ONNX Runtime" in each for each in result.assumptions)
    for settings in ({"runtime": "torch"}, {"precision": "fp16"}, {"allocator": "expandable-segments"}):
        assert memest.estimate(model, batch=4, **settings).step.runtime == "torch"


def pyramid():
    """It halves its input five times, so it takes the multiples of 32, and by rounding some of their neighbours."""
    pools = " ".join(f"p{at + 1} = MaxPool<kernel_shape=[2,2], strides=[2,2]>(p{at})" for at in range(1, 5))
    return parse(
        f"""g (float[batch,3,height,width] x) => (y) {{ p1 = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w)  {pools}
            up4 = Resize(p5, "", twice)  sum4 = Add(p4, up4)  up3 = Resize(sum4, "", twice)  y = Add(p3, up3) }}""",
        w=(32, 3, 3, 3),
        twice=np.float32([1, 1, 2, 2]),
    )


@pytest.mark.parametrize("sides", [(1088, 1920), (1920, 1920)])
def test_the_largest_size_is_on_the_grid_and_set_by_memory(sides):
    fit = memest.fit(pyramid(), (4, 3, *sides), solve="size", gpu="rtx3060")
    height, width = fit.inputs[0].shape[2:]
    assert fit.limited_by == "memory" and width == fit.size > 3840
    assert height % 32 == width % 32 == 0 and abs(height - width * sides[0] / sides[1]) <= 16


def test_the_sizes_that_an_error_suggests_are_on_the_grid():
    with pytest.raises(ShapeError, match="that work: 64x192, 96x192"):
        memest.estimate(pyramid(), (1, 3, 88, 192))
    assert run(pyramid(), x=np.zeros((1, 3, 96, 192), "float32"))["y"].shape == (1, 32, 12, 24)


def test_the_states_of_a_recurrent_layer_are_no_key_value_cache():
    model = parse(
        """g (float[1,batch,4] x, float[1,batch,8] past_state) => (y, float[1,batch,8] present_state) {
            all, present_state = GRU<hidden_size=8>(x, w, r, "", "", past_state)
            scores = MatMul(present_state, head)  y = Softmax(scores) }""",
        w=(1, 24, 4),
        r=(1, 24, 8),
        head=(8, 3),
    )
    assert memest.estimate(model, batch=2).totals.kv_cache == 0


def test_simplenn_shows_the_channels_of_a_channels_last_image_as_its_depth():
    text = "g (float[1,48,48,3] x) => (y) { t = Transpose<perm=[0,3,1,2]>(x)  c = Conv(t, w)"
    model = parse(text + " y = Transpose<perm=[0,2,3,1]>(c) }", w=(16, 3, 3, 3))
    lines = render(memest.estimate(model), "simplenn").replace(" ", "").splitlines()
    assert "datadepth|3|3|16|16|" in lines and "datasize|48|48|46|46|" in lines


def test_the_loss_of_a_language_model_has_a_row_that_holds_the_peak():
    text = "g (int64[batch,128] ids) => (y) { e = Gather(table, ids)  y = MatMul(e, head) }"
    result = memest.estimate(parse(text, table=(4096, 8), head=(8, 4096)), batch=16, loss="cross-entropy")
    loss, logits = result.layers[-1], 16 * 128 * 4096 * 4
    assert loss.name == result.peak.layer == "loss" and result.peak.layer_index == len(result.layers) - 1
    assert loss.saved == logits and loss.gradient == pytest.approx(2 * logits, abs=64)  # of log_softmax, both ways


def test_onnxruntime_names_the_layer_at_which_its_block_is_fullest():
    text = """g (float[batch,length,64] x) => (y) { k = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, k)  p = Softmax(s)
        mixed = MatMul(p, x)  t = Tanh(mixed)  y = Relu(t) }"""
    result = memest.estimate(parse(text), (64, 4096, 64), runtime="onnxruntime")
    assert result.layers[result.peak.layer_index].type == "Softmax"


def test_compare_says_when_the_index_limit_sets_the_batch():
    model = parse("g (float[batch,784] x) => (y) { y = MatMul(x, w) }", w=(784, 10))
    result = memest.compare(model, runtime="onnxruntime", gpus=["rtx4060", "h100"])
    assert [card.at_index_limit for card in result.cards] == [False, True]
    assert result.cards[1].largest_batch == (2**31 - 1) // 784 and "2³¹" in render(result, "table")


def test_an_rnn_with_relu_runs_on_the_cpu():
    text = 'g (float[600,batch,256] x) => (y) { y = RNN<hidden_size=256, activations=["Relu"]>(x, w, w) }'
    result = memest.estimate(parse(text, w=(1, 256, 256)), batch=8, runtime="onnxruntime")
    assert [row.type for row in result.layers] == ["RNN (CPU)"]
