"""Sharing of buffers, the memory pattern, placement, and what the result says of itself."""

from dataclasses import replace

import numpy as np
import pytest

import memest
from memest.errors import OptionError
from memest.from_onnx.graph import Declared
from memest.from_onnx.model import load
from memest.from_onnx.onnxruntime import make_allocator, simulate
from memest.options import Options
from memest.timeline.replay import replay
from tests.from_onnx.helpers import parse
from tests.from_onnx.onnxruntime.oracle import H100, model, simulated

ROWS = "(float[N,1024] x) => (float[?,?] y)"
TENSOR = 256 * 1024 * 4  # one of ROWS at batch 256
EXACT = Options(arena="same-as-requested")


def activations(simulation):
    return [(row.type, row.activation // TENSOR) for row in simulation.layers]


def test_views_and_last_readers_take_no_memory_and_dead_buffers_are_taken_again():
    body = "a = Exp(x) b = Relu(a) c = Flatten(b) d = Sin(c) e = Cos(d) y = Relu(e)"
    expected = [("Exp", 1), ("Relu", 0), ("Flatten", 0), ("Sin", 1), ("Cos", 0), ("Relu", 1)]
    assert activations(simulated(model(ROWS, body), batch=256)) == expected


def test_nothing_is_shared_where_the_size_has_no_name():
    proto = model("(float[?,1024] x) => (float[?,?] y)", "a = Exp(x) b = Relu(a) c = Sin(b) y = Cos(c)")
    assert [size for _, size in activations(simulated(proto, batch=256))] == [1, 1, 1, 1]


def test_free_image_sides_stop_the_sharing_unless_the_file_names_them():
    proto = model("(float[N,4,H,W] x) => (float[?,?,?,?] y)", "a = Conv(x, w) b = Relu(a) y = Exp(b)", w=(4, 4, 1, 1))
    loaded, options = load(proto), Options(inputs={"x": (1, 4, 256, 256)})
    named = [Declared(name, "float32", ("N", 4, "H", "W")) for name in "xab"]
    bare, full = (simulate(replace(loaded.graph(options), declared=each), options, H100) for each in (named[:1], named))
    assert (activations(bare)[1], activations(full)[1]) == (("Relu", 1), ("Relu", 0))


def test_the_second_run_adds_one_block_for_the_tensors_that_the_first_held_apart():
    timeline = simulated(model(ROWS, "a = Exp(x) b = Sin(a) y = Cos(b)"), batch=256, arena=EXACT.arena).timeline
    after_three = replay(timeline, make_allocator(EXACT, None)).reserved
    del timeline.steps[1:]
    after_one = replay(timeline, make_allocator(EXACT, None)).reserved
    assert (after_one, after_three) == (3 * TENSOR, 5 * TENSOR)  # x, a and b, where y takes a's place; then a + b


def test_under_a_cap_it_goes_without_the_pattern_but_not_without_a_tensor():
    timeline = simulated(model(ROWS, "a = Exp(x) b = Sin(a) y = Cos(b)"), batch=256, arena=EXACT.arena).timeline
    assert not replay(timeline, make_allocator(EXACT, 3 * TENSOR)).refused
    assert replay(timeline, make_allocator(EXACT, 3 * TENSOR - 1)).refused


def test_a_node_without_a_cuda_kernel_is_named_and_its_result_is_copied_back():
    simulation = simulated(model(ROWS, "a = Exp(x) b = Hardmax(a) y = Sin(b)"), batch=256)
    assert [row.type for row in simulation.layers] == ["Exp", "MemcpyToHost", "Hardmax (CPU)", "MemcpyFromHost", "Sin"]
    assert "Hardmax" in simulation.warnings[0]


def test_a_quantized_weight_stays_small_and_is_widened_in_every_run():
    weights = {"q": np.ones((1024, 1024), np.int8), "scale": 0.5}
    simulation = simulated(model(ROWS, "w = DequantizeLinear(q, scale) y = MatMul(x, w)", **weights), batch=1)
    assert (simulation.layers[0].weights, simulation.layers[0].activation) == ((1 << 20) + 4, 4 << 20)


def test_an_operator_that_is_expanded_at_load_makes_the_estimate_incomplete():
    simulation = simulated(model(ROWS, "y = Bernoulli(x)", opset=18), batch=256)
    assert simulation.incomplete and "Bernoulli" in simulation.doubts[0]


def test_the_body_of_a_loop_counts_with_its_weights():
    body = """y = Loop(trips, "", x) <body = step (int64 i, bool go, float[N,1024] h) => (bool on, float[N,1024] next) {
        on = Identity(go) m = MatMul(h, w) next = Exp(m) }>"""
    simulation = simulated(model(ROWS, body, trips=3, w=(1024, 1024)), batch=256)
    [loop] = [row for row in simulation.layers if row.type == "Loop"]
    assert 4 << 20 <= loop.weights < 5 << 20
    assert loop.workspace >= 3 * TENSOR  # h, m and next
    assert any("Loop" in str(assumption) for assumption in simulation.assumptions)


def test_a_tensor_past_32_bit_indices_never_fits():
    simulation = simulated(model(ROWS, "a = Exp(x) y = Sin(a)"), batch=1 << 21, arena=EXACT.arena)
    assert "32 bits" in simulation.cannot_run and simulation.cannot_run in simulation.warnings


def test_training_mode_batch_norm_is_warned_of():
    body = "y, m, v = BatchNormalization<training_mode=1>(x, a, a, a, a)"
    assert "eval mode" in simulated(model(ROWS, body, a=(1024,)), batch=2).warnings[0]


@pytest.mark.parametrize("precision", ["fp16", "amp-bf16"])
def test_only_the_files_own_precision_is_taken(precision):
    proto = model(ROWS, "y = MatMul(x, w)", w=(1024, 8))
    assert simulated(proto, precision="fp32").layers == simulated(proto).layers
    with pytest.raises(OptionError, match="own precision, here fp32"):
        simulated(proto, precision=precision)


def test_an_input_counts_towards_the_index_limit():
    proto = model(ROWS, "y = MatMul(x, w)", w=(1024, 8))
    assert not simulated(proto, batch=(1 << 21) - 1, arena=EXACT.arena).cannot_run
    assert "32 bits" in simulated(proto, batch=1 << 21, arena=EXACT.arena).cannot_run


@pytest.mark.parametrize(("gpu", "size", "expanded"), [("a100", 128, False), ("t4", 128, True), ("a100", 512, True)])
def test_grouped_attention_without_flash_attention_expands_both_caches(gpu, size, expanded):
    proto = parse(
        f"""g (float16[2,1,{32 * size}] q, float16[2,1,{8 * size}] k, float16[2,8,1023,{size}] past, int32[2] lengths)
            => (y, keys, values) {{ y, keys, values = com.microsoft.GroupQueryAttention<num_heads=32, kv_num_heads=8>(
                q, k, k, past, past, lengths, total) }}""",
        total=np.int32(1024),
    )
    (row,) = memest.estimate(proto, runtime="onnxruntime", gpu=gpu).layers
    both_caches = 2 * (2 * 32 * 1024 * size * 2)
    assert row.workspace == pytest.approx(both_caches * expanded, abs=1 << 18)
