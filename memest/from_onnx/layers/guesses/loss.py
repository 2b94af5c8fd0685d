"""Which loss a network is most likely trained with."""

from __future__ import annotations

from memest.from_onnx.graph import is_float
from memest.from_onnx.layers.network import Network
from memest.timeline.step import choose_loss

_VIEWS = ("Reshape", "Flatten", "Squeeze", "Transpose", "Identity")
_PASSED_THROUGH = (*_VIEWS, "Cast", "Contiguous", "Resize", "Softmax", "LogSoftmax")
_PROJECTIONS = ("Linear", "Conv", "ConvTranspose")


def likely_loss(network: Network) -> str:
    graph, tensors = network.graph, network.tensors
    output = next((name for name in graph.outputs if is_float(tensors[name].dtype)), None)
    if output is None:
        return "mean"
    input_shape = tensors[graph.inputs[0]].shape if graph.inputs else ()
    return choose_loss(tensors[output].shape, input_shape, _is_projected(network, output))


def _is_projected(network: Network, name: str) -> bool:
    for layer in reversed(network.layers):
        if name in layer.outputs:
            if layer.op not in _PASSED_THROUGH:
                return layer.op in _PROJECTIONS
            name = layer.inputs[0]
    return False
