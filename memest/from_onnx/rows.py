"""Builds the report's rows for the runtimes that work on layers: PyTorch and keep-all."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from memest.from_onnx.layers import Network
from memest.from_onnx.layers.bodies import EARLIER_TRIPS
from memest.from_onnx.layers.geometry import windows
from memest.result import LayerMemory, TensorInfo


@dataclass(slots=True)
class Tally:
    """One layer's bytes, as they are counted up."""

    activation: int = 0
    saved: int = 0
    weights: int = 0
    gradient: int = 0
    workspace: int = 0
    dtypes: tuple[str | None, ...] = ()  # of its outputs as they ran, where that can differ from the file


def layer_rows(network: Network, tallies: Mapping[int, Tally]) -> Iterator[LayerMemory]:
    """Rows are made on demand, because a search simulates many batches and reports one."""
    for index, (layer, window) in enumerate(zip(network.layers, windows(network))):
        tally = tallies[index]
        shown = slice(1, 1 + layer.attributes["carried"]) if layer.op == EARLIER_TRIPS else slice(None)
        outputs = tuple(
            TensorInfo(tensor.name, tensor.shape, dtype or tensor.dtype)
            for name, dtype in zip(layer.outputs[shown], tally.dtypes[shown])
            if (tensor := network.tensors.get(name))
        )
        sizes = (tally.activation, tally.saved, tally.weights, tally.gradient, tally.workspace)
        yield LayerMemory(layer.name, layer.op, outputs, *sizes, module=layer.module, window=window)
