"""An nn.Module as the model: what it knows reaches the layers, and it is left as it was."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import memest
from memest.errors import ModelError, OptionError
from memest.from_onnx.layers import lift
from memest.measure.export import export_model
from memest.planning.estimate import estimate_of
from memest.planning.job import Job
from tests.measure.networks import UNet, images


def open_export(module, inputs, settings):
    return export_model(module, inputs, settings).opened()


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head, self.spare = nn.Embedding(50, 8), nn.Linear(8, 50, bias=False), nn.Linear(8, 8)
        self.head.weight = self.embed.weight
        self.register_buffer("offset", torch.ones(6, 8))

    def forward(self, ids, scaled=True):
        x = (self.embed(ids) + self.offset).unsqueeze(1)
        if self.training and torch.rand([]) < 0.1:
            return {"logits": self.head(x)}
        return {"logits": self.head(F.scaled_dot_product_attention(x, x, x, dropout_p=0.25, is_causal=True))[:, 0]}


def test_what_a_cnn_knows_is_kept_and_the_module_is_untouched():
    module, example = UNet().eval(), images(1)
    module.stem.requires_grad_(False)
    module.head[1].bias.requires_grad_(False)
    state, random = {name: x.clone() for name, x in module.state_dict().items()}, torch.get_rng_state()

    job = Job.of(*open_export(module, example[0], {}))
    assert not any(part.training or part._forward_hooks for part in module.modules())
    assert torch.equal(torch.get_rng_state(), random)
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)

    network = lift(job.front_end.graph(job.options), job.options)
    assert [layer.op for layer in network.layers if layer.inplace] == ["Add", "Relu"]
    assert [layer.module for layer in network.layers if layer.op == "BatchNorm"] == ["stem.1", "block.norm"]
    assert [layer.attributes["ratio"] for layer in network.layers if layer.op == "Dropout"] == [pytest.approx(0.3)]
    assert job.options.freeze == ("stem", "head.1.bias") and network.guesses == {"variables"}
    trained = {name for name, role in network.roles.items() if role == "parameter"}
    assert trained == dict(module.named_parameters()).keys()

    result = estimate_of(job.at_batch(7), judged=False)
    assert (result.model, result.outputs[0].shape) == ("UNet", (7, 5, 8, 8))
    assert result.totals.optimizer == 2 * sum(p.nbytes for p in module.parameters() if p.requires_grad)


def test_a_meta_module_with_keywords_a_tied_head_and_a_random_branch():
    with torch.device("meta"):
        module = Language()
    model, options = open_export(module, {"ids": torch.zeros(4, 6, dtype=torch.int64), "scaled": False}, {})
    assert options.inputs == {"ids": (4, 6)}
    (attention,) = (layer for layer in lift(model.graph(options), options).layers if layer.op == "Attention")
    assert attention.attributes["causal"] and attention.attributes["dropout"] == 0.25

    result = estimate_of(Job.of(model, options), judged=False)
    assert result.batch == 4 and result.totals.optimizer == 2 * module.embed.weight.nbytes
    assert result.totals.weights == pytest.approx(module.embed.weight.nbytes + module.offset.nbytes)
    left_out, branches, unused = result.warnings[:3]
    assert "left no node in the file: spare" in left_out and "branches on data" in branches and "take no part" in unused


def test_shapes_serve_as_inputs():
    result = memest.estimate(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2)), "3x5", runtime="onnxruntime")
    assert (result.inputs[0].dtype, result.outputs[0].shape) == ("int64", (3, 5, 2))


def test_inputs_are_those_that_a_trace_makes():
    class Scorer(nn.Linear):
        def forward(self, x, token_ids):
            return super().forward(x).gather(1, token_ids)

    shapes = {"x": (3, 4), "token_ids": (3, 2)}
    traced, exported = (memest.estimate(Scorer(4, 9), shapes, runtime=each) for each in ("torch", "onnxruntime"))
    assert [each.dtype for each in exported.inputs] == ["float32", "int64"] and exported.inputs == traced.inputs


def test_a_module_that_cannot_be_exported_gets_the_cause():
    with pytest.raises(ModelError, match=r"Linear can't be exported \(.*5.*4.*example inputs"):
        memest.estimate(nn.Linear(4, 2), torch.zeros(3, 5), runtime="onnxruntime")
    with pytest.raises(OptionError, match="needs example inputs"):
        memest.estimate(nn.Linear(4, 2), runtime="onnxruntime")


def test_a_factory_is_exported_too():
    result = memest.estimate("tests.measure.networks:UNet", "2x3x8x8", runtime="onnxruntime")
    assert result.outputs[0].shape == tuple(UNet()(*images(2)).shape)
