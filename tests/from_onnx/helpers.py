"""Small models, and the outside oracles for their shapes."""

import io
import warnings

import numpy as np
import onnx
import onnxruntime

from memest.from_onnx.model import load
from memest.options import Options


def parse(text, opset=18, **stored):
    """A model in ONNX's text syntax. A keyword adds a stored tensor: an array, or a shape for float zeros."""
    imports = f'["" : {opset}, "com.microsoft" : 1, "custom" : 1]'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}> {text}")
    for name, value in stored.items():
        array = np.zeros(value, "float32") if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def export(module, *example, **settings):
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if settings.get("dynamo"):
            return torch.onnx.export(module.eval(), example, verbose=False, **settings).model_proto
        torch.onnx.export(module.eval(), example, file := io.BytesIO(), dynamo=False, **settings)
    return onnx.load_from_string(file.getvalue())


def graph_of(model, *shapes, **options):
    return load(model).graph(Options(**{"inputs": dict(enumerate(shapes)), **options}))


def output_shapes(graph):
    return [graph.tensors[name].shape for name in graph.outputs]


def run(model, **feed):
    """Every tensor of the main graph, as onnxruntime computes it."""
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    names = [name for node in model.graph.node for name in node.output if name]
    exposed.graph.ClearField("output")
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(exposed.SerializeToString(), settings, ["CPUExecutionProvider"])
    return {name: value for name, value in zip(names, session.run(None, feed)) if isinstance(value, np.ndarray)}


def assert_agrees_with_onnxruntime(model, graph, **feed):
    ones = {name: np.ones(graph.tensors[name].shape, graph.tensors[name].dtype) for name in graph.inputs}
    real = run(model, **(ones | feed))
    ours = {name: (graph.tensors[name].shape, graph.tensors[name].dtype) for name in real}
    assert ours == {name: (value.shape, value.dtype.name) for name, value in real.items()}
    for name, value in real.items():
        if graph.tensors[name].value is not None:
            np.testing.assert_allclose(graph.tensors[name].value, value, rtol=1e-5)
