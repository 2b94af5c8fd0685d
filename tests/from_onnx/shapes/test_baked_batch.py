"""A file fixed at one batch must give, at another, the shapes of an export made at that other batch."""

from pathlib import Path

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.from_onnx.helpers import export, graph_of, output_shapes, parse


class ClassToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.randn(1, 1, 8))
        self.patches = nn.Conv2d(3, 8, 4, 4)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        tokens = torch.cat([self.token.expand(len(x), -1, -1), self.patches(x).flatten(2).transpose(1, 2)], 1)
        return self.attention(tokens, tokens, tokens)[0][:, 0]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(6, 4, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.rnn(x)[0].reshape(len(x), -1)


class Windows(nn.Module):
    def forward(self, x):
        batch = len(x)
        windows = x.view(batch, 2, 4, 2, 4, 5).transpose(2, 3).reshape(batch * 4, 16, 5)
        scores = (windows @ windows.transpose(1, 2)).view(batch, 4, 16, 16) + torch.ones(1, 4, 16, 16)
        return (scores.view(batch * 4, 16, 16) @ windows).view(batch, 64, 5)


class Upsampled(nn.Module):
    def forward(self, x):
        pooled = F.interpolate(x.mean((2, 3), keepdim=True), size=(8, 8), mode="bilinear")
        return torch.cat([x, pooled], 1).view(len(x), 2, 3, 8, 8).transpose(1, 2).reshape(len(x), 6, 8, 8)


class LastToken(nn.Module):
    def forward(self, x):
        return x[torch.arange(len(x)), x.sum(2).argmax(1)]


class TimeMajor(nn.Module):
    def forward(self, x):
        flat = x.transpose(0, 1).reshape(5 * len(x), 6)
        return flat.relu().view(5, len(x), 6)


@pytest.mark.parametrize(("baked", "batch"), [(1, 3), (2, 7), (3, 1)])
@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (ClassToken, (3, 8, 8)),
        (Recurrent, (5, 6)),
        (Windows, (8, 8, 5)),
        (Upsampled, (3, 8, 8)),
        (LastToken, (5, 6)),
        (TimeMajor, (5, 6)),
    ],
)
def test_shapes_are_those_of_an_export_at_that_batch(module, shape, baked, batch):
    network, x = module(), torch.randn(batch, *shape)
    graph = graph_of(export(network, torch.randn(baked, *shape)), batch=batch)
    oracle = onnx.shape_inference.infer_shapes(export(network, x), data_prop=True).graph.value_info
    dims = {each.name: each.type.tensor_type.shape.dim for each in oracle}
    expected = {name: tuple(dim.dim_value for dim in each) for name, each in dims.items()}
    shared = [
        name
        for name, tensor in graph.tensors.items()
        if tensor.depends_on_input and expected.get(name) and all(expected[name]) and name.startswith("/")
    ]
    assert output_shapes(graph) == [tuple(network(x).shape)]
    assert {name: graph.tensors[name].shape for name in shared} == {name: expected[name] for name in shared}
    assert graph.batch == batch
    assert any(f"fixed at batch {baked}" in assumption for assumption in graph.assumptions)


LIGHT = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


@pytest.mark.parametrize("path", LIGHT, ids=lambda path: path.stem)
def test_light_models_at_batch_4(path):
    graph = graph_of(path, batch=4)
    oracle = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True).graph
    compared = 0
    for each in (*oracle.value_info, *oracle.output):
        tensor, at_one = graph.tensors[each.name], tuple(dim.dim_value for dim in each.type.tensor_type.shape.dim)
        if at_one:
            assert tensor.shape == ((4 * at_one[0], *at_one[1:]) if tensor.depends_on_input else at_one)
            compared += 1
    assert compared >= len(graph.nodes)
    assert len(graph.inputs) == 1
    assert {graph.tensors[node.inputs[1]].origin for node in graph.nodes if node.op == "Conv"} == {"initializer"}


def test_stored_tensors_keep_their_shape_and_computed_sizes_follow():
    model = parse("g (float[1,4,6] x) => (y, size) { y = Concat<axis=1>(token, x) size = Shape(y) }", token=(1, 1, 6))
    graph = graph_of(model, batch=9)
    assert graph.tensors["token"].shape == (1, 1, 6)
    assert graph.tensors["size"].value.tolist() == [9, 5, 6]
    assert not graph.tensors["size"].depends_on_input


def test_stored_indices_into_a_flattened_batch():
    model = parse(
        "g (float[1,3] x) => (y) { flat = Reshape(x, all) y = Gather(flat, at) }", all=[-1], at=[[[0], [1], [2]]]
    )
    assert output_shapes(graph_of(model, batch=5)) == [(5, 3, 1)]


@pytest.mark.parametrize("batch_dim", ["1", "N"])
def test_a_huge_batch_is_only_arithmetic(batch_dim):
    model = parse(f"g (float[{batch_dim},3,8,8] x) => (y) {{ y = Conv(x, w) }}", w=(4, 3, 1, 1))
    assert graph_of(model, batch=10**15).tensors["y"].bytes == 10**15 * 4 * 8 * 8 * 4
