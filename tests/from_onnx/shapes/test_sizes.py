"""Other image sizes and lengths: those the original network takes work, and the rest are refused with a cure."""

import pickle
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from memest.errors import ShapeError
from memest.from_onnx.model import load
from memest.options import Options
from tests.from_onnx.helpers import export, graph_of, output_shapes, parse

FREE_BATCH = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch"}, "y": {0: "batch"}}}


def classifier(pool):
    return nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), pool, nn.Flatten(), nn.Linear(64, 5))


@pytest.mark.parametrize("settings", [{}, FREE_BATCH, {"dynamo": True}], ids=["static", "script", "dynamo"])
@pytest.mark.parametrize("exported_side", [8, 16])
def test_adaptive_pooling_is_restored(settings, exported_side):
    network = classifier(nn.AdaptiveAvgPool2d(4))
    model = export(network, torch.randn(1, 3, exported_side, exported_side), **settings)
    graph = graph_of(model, (4, 3, 50, 38))
    (pool,) = (node for node in graph.nodes if node.op == "AveragePool")
    assert pool.attributes["adaptive"]
    assert graph.tensors[pool.outputs[0]].shape == network[:2](torch.randn(4, 3, 50, 38)).shape
    assert output_shapes(graph) == [(4, 5)]
    assert any("adaptive pooling" in assumption for assumption in graph.assumptions)
    with pytest.raises(ShapeError, match=f"runs the file as it is.*{exported_side}x{exported_side}"):
        graph_of(model, (4, 3, 48, 48), runtime="onnxruntime")


@pytest.mark.parametrize("pool", [nn.AvgPool2d(2), nn.MaxPool2d(2)])
def test_fixed_pooling_stays_fixed(pool):
    with pytest.raises(ShapeError, match=r"64 features.*16x16"):
        graph_of(export(classifier(pool), torch.randn(1, 3, 16, 16)), (1, 3, 32, 32))


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(3, 4, 3, 4, 1)

    def forward(self, x):
        features = self.down(x)
        side, image = [int(size) for size in features.shape[2:]], [int(size) for size in x.shape[2:]]
        features = features.view(1, 2, 2, *side).transpose(1, 2).reshape(1, 4, *side)
        context = F.interpolate(features.mean((2, 3), keepdim=True), size=side, mode="bilinear")
        return F.interpolate(torch.cat([features, context], 1), size=image, mode="bilinear")


def test_frozen_resizes_and_channel_shuffles_follow_the_image():
    graph = graph_of(export(Segmenter(), torch.randn(1, 3, 32, 32)), (3, 3, 50, 70))
    assert output_shapes(graph) == [(3, *Segmenter()(torch.randn(1, 3, 50, 70)).shape[1:])]
    assert any("Resize nodes hold the sizes of the export" in assumption for assumption in graph.assumptions)


def test_a_reshape_may_not_change_the_batch():
    model = parse(
        "g (float[N,5,H,W] x) => (float[N,5] y) { flat = Reshape(x, rows) y = MatMul(flat, w) }",
        rows=[-1, 180],
        w=(180, 5),
    )
    with pytest.raises(ShapeError, match=r"changes the batch from 4 to 25.*6x6"):
        graph_of(model, (4, 5, 15, 15))


def test_a_baked_reshape_refuses_other_sizes():
    model = parse("g (float[1,3,8,8] x) => (y) { y = Reshape(x, flat) }", flat=[1, 192])
    with pytest.raises(ShapeError, match=r"can't reshape 1x3x100x100.*--input x:1x3x8x8"):
        graph_of(model, (1, 3, 100, 100))


def test_a_free_batch_with_baked_constants_is_named():
    model = parse("g (float[N,6] x) => (y) { y = Reshape(x, parts) }", parts=[1, 2, 3])
    with pytest.raises(ShapeError, match="fit only batch 1"):
        graph_of(model, batch=4)


@pytest.mark.parametrize("rows", [512, 100_000])
def test_a_sequence_may_not_outrun_its_position_table(rows):
    model = parse(
        """g (int64[N,L] ids) => (y) {
            size = Shape(ids)  length = Gather(size, one)  count = Range(zero, length, one)
            positions = Unsqueeze(count, first)  y = Gather(table, positions) }""",
        zero=0,
        one=1,
        first=[0],
        table=(rows, 2),
    )
    assert output_shapes(graph_of(model, (2, rows))) == [(1, rows, 2)]
    with pytest.raises(ShapeError, match=f"position {rows} in a table of {rows}.*work: {rows}"):
        graph_of(model, (2, rows + 1))


PYRAMID = """g (float[N,3,H,W] x) => (y) {
    small = MaxPool<kernel_shape=[32,32], strides=[32,32]>(x)  back = Resize(small, , scales)  y = Add(x, back) }"""


@pytest.mark.parametrize(("sides", "advice"), [((500, 500), "480x480, 512x512"), ((500, 300), "480x288")])
def test_a_refused_size_names_the_node_and_sizes_that_work(sides, advice):
    model = parse(PYRAMID, scales=torch.tensor([1.0, 1, 32, 32]).numpy())
    with pytest.raises(ShapeError, match=f"Node 'Add_2'.*{advice}") as refusal:
        graph_of(model, (1, 3, *sides))
    advised = tuple(map(int, re.search(r"--input x:([\dx]+)", str(refusal.value))[1].split("x")))
    assert output_shapes(graph_of(model, advised)) == [advised]
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)


def test_an_image_too_small_for_the_pooling():
    model = parse(PYRAMID, scales=torch.tensor([1.0, 1, 32, 32]).numpy())
    with pytest.raises(ShapeError, match=r"1x3x20x20 is too small for its 32x32 window.*32x32"):
        graph_of(model, (1, 3, 20, 20))


@pytest.mark.parametrize(
    ("declared", "given", "size", "at_100"),
    [
        ("float[1,3,32,32] a", {}, 32, [(1, 3, 100, 100)]),
        ("float[1,32,32,3] a", {}, 32, [(1, 100, 100, 3)]),
        ("float[N,3,H,W] a", {0: (2, 3, 20, 40)}, 40, [(2, 3, 50, 100)]),
        ("float[1,3,16,64,64] a", {}, 64, [(1, 3, 16, 100, 100)]),
        ("float[1,1,64,64,64] a", {}, 64, [(1, 1, 100, 100, 100)]),
        ("float[N,80,T] a", {0: (2, 80, 30)}, 30, [(2, 80, 100)]),
        ("float[1,30,256] a", {}, 30, [(1, 100, 256)]),
        ("int64[1,16] a, int64[1,16] b, float[1,7] c", {}, 16, [(1, 100), (1, 100), (1, 7)]),
        (
            "float[1,3,32,32] a, float[1,1,32,32] b, float[1,32] c",
            {},
            32,
            [(1, 3, 100, 100), (1, 1, 100, 100), (1, 32)],
        ),
        (
            "int64[batch,seq] a, int64[batch,total] b, float[batch,2,past,8] c",
            {0: (2, 8), 2: (2, 2, 8, 8)},
            8,
            [(2, 100), (2, 108), (2, 2, 8, 8)],
        ),
    ],
)
def test_with_size(declared, given, size, at_100):
    model, options = load(parse(f"g ({declared}) => (y) {{ y = Identity(a) }}")), Options(inputs=given)
    assert model.size(options) == size
    assert list(model.input_shapes(model.with_size(options, 100)).values()) == at_100


def test_with_size_needs_no_size_to_start_from():
    model = load(parse("g (float[N,3,H,W] x) => (y) { y = Relu(x) }"))
    assert output_shapes(model.graph(model.with_size(Options(batch=2), 96))) == [(2, 3, 96, 96)]
