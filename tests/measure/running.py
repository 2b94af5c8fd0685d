"""Runs graphs on the CPU, in memest's runner and in ONNX Runtime."""

import io
import warnings

import onnx
import onnxruntime
import torch

from memest.from_onnx.layers import lift
from memest.from_onnx.model import load
from memest.from_torch.real_gpu import Peaks
from memest.measure.probe import Probe
from memest.measure.request import Request
from memest.measure.runner import Runner
from memest.options import Options


def idle_probe():
    return Probe(lambda: Peaks(0, 0, 0))


def network_of(proto, inputs=None, **settings):
    options = Options.of(inputs, **settings)
    return lift(load(proto).graph(options), options), options


def run_in_torch(proto, feed):
    network, options = network_of(proto, {name: x.shape for name, x in feed.items()})
    runner = Runner(network, options, torch.device("cpu"), idle_probe()).eval()
    with torch.no_grad():
        return [y.numpy() for y in runner(*(torch.tensor(feed[name]) for name in network.graph.inputs))]


def request_for(proto, module=None, loss="mean", **settings):
    return Request(*network_of(proto, **settings), loss, module=module)


def export(module, example, flavour):
    """The four ways that people export: `static` bakes in the example's batch."""
    with warnings.catch_warnings(action="ignore"):
        return _export(module, example, flavour)


def _export(module, example, flavour):
    names = [f"x{index}" for index in range(len(example))]
    module.train(flavour == "train")
    if flavour in ("dynamo", "static"):
        free = tuple({0: "batch"} for _ in example) if flavour == "dynamo" else None
        return torch.onnx.export(module, example, input_names=names, dynamic_shapes=free, verbose=False).model_proto
    as_trained = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    torch.onnx.export(
        module,
        example,
        file := io.BytesIO(),
        input_names=names,
        dynamic_axes={name: {0: "batch"} for name in names},
        dynamo=False,
        opset_version=17,
        **(as_trained if flavour == "train" else {}),
    )
    return onnx.load_from_string(file.getvalue())


def run_in_onnxruntime(proto, feed):
    return onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, feed)
