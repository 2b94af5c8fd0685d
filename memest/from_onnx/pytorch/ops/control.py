"""Loop, Scan, and an If whose condition depends on the data."""

from __future__ import annotations

from collections.abc import Iterator

from memest.from_onnx.graph import Graph
from memest.from_onnx.pytorch.device import Tensor
from memest.from_onnx.pytorch.ops.fallback import one_kernel
from memest.from_onnx.pytorch.ops.registry import Call, rule


@rule("Loop", "Scan", "If")
def control_flow(call: Call, *inputs: Tensor | None, trip_count: int | None = None) -> list[Tensor | None]:
    device, layer = call.device, call.layer
    device.notes.add(
        f"Inside {layer.op}, all the tensors of the body are counted as alive together"
        + (", and as saved on every trip." if device.training else ".")
    )
    bodies = [body for body in layer.attributes.values() if isinstance(body, Graph)]
    weights = sum(_bytes_of(body, "initializer") for body in bodies)
    device.keep(f"weights of layer {device.layer}", weights, "weights")
    device.tallies[device.layer].weights += weights if device.phase == "forward" else 0
    inside = max((_bytes_of(body, "computed") for body in bodies), default=0)
    if device.training:
        return one_kernel(call, *inputs, device.raw(inside * (trip_count or 1)))
    outputs = one_kernel(call, *inputs)
    device.scratch(inside)
    return outputs


def _bytes_of(body: Graph, origin: str) -> int:
    own = sum(tensor.bytes for tensor in body.tensors.values() if tensor.origin == origin)
    return own + sum(_bytes_of(inner, origin) for inner in _inner_bodies(body))


def _inner_bodies(body: Graph) -> Iterator[Graph]:
    return (value for node in body.nodes for value in node.attributes.values() if isinstance(value, Graph))
