"""Which loss a network is most likely trained with."""

from __future__ import annotations

from memest.from_onnx.graph import is_float
from memest.from_onnx.layers.network import Network

_VIEWS = ("Reshape", "Flatten", "Squeeze", "Transpose", "Identity")
_MOST_IMAGE_CHANNELS = 3


def likely_loss(network: Network) -> str:
    """Class scores get cross-entropy, an image or a single number gets MSE, and features get their mean."""
    name = next((name for name in network.graph.outputs if is_float(network.tensors[name].dtype)), None)
    if name is None:
        return "mean"
    shape = network.tensors[name].shape
    for layer in reversed(network.layers):
        if name in layer.outputs:
            if layer.op not in (*_VIEWS, "Resize", "Softmax", "LogSoftmax"):
                break
            name = layer.inputs[0]
    else:
        return "mean"
    classes = shape[-1] if len(shape) == 3 else shape[1] if len(shape) > 1 else 1
    if classes == 1 or (len(shape) > 3 and classes == _MOST_IMAGE_CHANNELS):
        return "mse"
    return "cross-entropy" if len(shape) == 2 or layer.op in ("Linear", "Conv", "ConvTranspose") else "mean"
