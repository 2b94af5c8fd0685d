"""Seeded: generated graphs agree with onnxruntime, and damaged files never get past a named error."""

import random

import numpy as np
import pytest

from memest.errors import MemestError
from memest.from_onnx.model import load
from memest.from_onnx.reading import model_file
from memest.options import Options
from tests.from_onnx.helpers import assert_agrees_with_onnxruntime, graph_of, parse, run
from tests.from_onnx.shapes import test_control_flow


def layer(rng, shape, batch):
    """One node over `{x}`, as text and stored tensors. Reshape and Resize hold the batch, as a static export's do."""
    _, channels, height, width = shape
    kernel, stride = rng.randint(1, min(3, height, width)), rng.randint(1, 2)
    window = f"kernel_shape=[{kernel},{kernel}], strides=[{stride},{stride}]"
    return rng.choice(
        [
            (f"Conv<{window}, pads=[1,0,0,1]>({{x}}, {{a}})", [(rng.randint(1, 4), channels, kernel, kernel)]),
            (f"ConvTranspose<{window}>({{x}}, {{a}})", [(channels, 2, kernel, kernel)]),
            (f"MaxPool<{window}>({{x}})", []),
            ('AveragePool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_UPPER">({x})', []),
            (f"Concat<axis={rng.randint(1, 3)}>({{x}}, {{x}})", []),
            (f"Transpose<perm={[0, *rng.sample([1, 2, 3], 3)]}>({{x}})", []),
            ("Add({x}, {a})", [(channels, 1, 1)]),
            ("MatMul({x}, {a})", [(width, rng.randint(1, 5))]),
            ("Pad({x}, {a})", [[0, 0, 1, 2, 0, 0, 0, 1]]),
            ("Reshape({x}, {a})", [[batch, rng.choice([-1, channels * height]), width, 1]]),
            ("Resize({x}, , , {a})", [[batch, channels, rng.randint(1, 6), rng.randint(1, 6)]]),
            ("Slice({x}, {a}, {b}, {c})", [[0, 0], [batch, rng.randint(1, 9)], [0, rng.randint(1, 3)]]),
            ("ReduceMean({x}, {a})", [[rng.randint(1, 3)]]),
            ("Gather<axis=1>({x}, {a})", [[0, -1]]),
        ]
    )


def generated(seed, batch):
    rng = random.Random(seed)
    first = shape = (batch, rng.randint(1, 3), rng.randint(1, 8), rng.randint(1, 8))
    lines, stored = [], {}
    for index in range(6):
        call, values = layer(rng, shape, batch)
        names = {letter: f"{letter}{index}" for letter in "abc"}
        stored.update(zip(names.values(), values))
        lines.append(f"t{index + 1} = {call.format(x=f't{index}', **names)}")
        model = parse(f"g (float{list(first)} t0) => (t{index + 1}) {{ {' '.join(lines)} }}", **stored)
        shape = run(model, t0=np.ones(first, "float32"))[f"t{index + 1}"].shape
    return model


@pytest.mark.parametrize("seed", range(40))
def test_generated_graphs_agree_with_onnxruntime_at_their_own_batch_and_another(seed):
    baked, other = generated(seed, 1 + seed % 2), generated(seed, 5)
    assert_agrees_with_onnxruntime(baked, graph_of(baked))
    assert_agrees_with_onnxruntime(other, graph_of(baked, batch=5))


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at = rng.randrange(len(data))
        data[at] = rng.choice([0, 1, 0xFF, rng.randrange(256), data[at] ^ 1, data[at] ^ 2])
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


def survives(path, batch):
    try:
        graph = load(path).graph(Options(batch=batch))
    except MemestError as error:
        assert 0 < len(str(error)) < 1000
        return False
    for node in graph.nodes:
        assert all(graph.tensors[name].bytes >= 0 for name in (*node.inputs, *node.outputs) if name)
    assert all(name in graph.tensors for name in graph.outputs)
    return True


@pytest.mark.parametrize("seed", range(8))
def test_damaged_files_give_a_graph_or_a_named_error(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(model_file, "_PARSE_WHOLE_BELOW", seed % 2 * 10**9)
    model = [
        generated(seed, 1),
        generated(seed, 2),
        parse(test_control_flow.BRANCHES, wanted=1),
        test_control_flow.loop(test_control_flow.GROWING, trips=5),
    ][seed % 4]
    rng, path, outcomes = random.Random(seed), tmp_path / "model.onnx", set()
    for _ in range(300):
        path.write_bytes(damaged(model.SerializeToString(), rng))
        outcomes.add(survives(path, rng.choice([None, 3])))
    assert outcomes == {True, False}
