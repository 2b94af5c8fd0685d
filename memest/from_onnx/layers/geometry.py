"""The windows of convolution and pooling layers, and the receptive fields that they add up to."""

from __future__ import annotations

from memest.from_onnx.graph import Shape
from memest.from_onnx.layers.network import Layer, Network
from memest.result import Window
from memest.timeline import receptive_field
from memest.timeline.receptive_field import Field


def padding_of(layer: Layer, network: Network) -> Shape:
    """All the starts, then all the ends, with `auto_pad` worked out."""
    attributes, sizes = layer.attributes, network.tensors[layer.inputs[0]].shape[2:]
    mode, rank = attributes.get("auto_pad", "NOTSET"), len(sizes)
    if not mode.startswith("SAME"):
        return tuple(attributes.get("pads") or (0,) * 2 * rank)
    kernel = attributes.get("kernel_shape") or network.tensors[layer.inputs[1]].shape[2:]
    results = network.tensors[layer.outputs[0]].shape[2:]
    if layer.op == "ConvTranspose":
        sizes, results = results, sizes
    steps, dilations = (attributes.get(name) or (1,) * rank for name in ("strides", "dilations"))
    totals = [
        max(0, (result - 1) * step + (width - 1) * dilation + 1 - size)
        for size, result, width, step, dilation in zip(sizes, results, kernel, steps, dilations)
    ]
    starts = [(total + (mode == "SAME_LOWER")) // 2 for total in totals]
    return (*starts, *(total - start for total, start in zip(totals, starts)))


def windows(network: Network) -> list[Window | None]:
    """Each layer's window and receptive field, counted from 1 as MatConvNet does."""
    ranks = {name: len(network.tensors[name].shape) for name in network.graph.inputs}
    fields: dict[str, Field] = {name: receptive_field.of_input(rank) for name, rank in ranks.items() if rank > 2}
    result: list[Window | None] = []
    for layer in network.layers:
        arriving = [fields[name] for name in layer.inputs if name in fields]
        arriving = [field for field in arriving if len(field) == len(arriving[0])]
        output = network.tensors.get(layer.outputs[0])
        if not arriving or not output or len(output.shape) != len(arriving[0]) + 2:
            result.append(None)
            continue
        window, field = _through(layer, network, receptive_field.joined(arriving))
        fields.update(dict.fromkeys(layer.outputs, field))
        result.append(receptive_field.with_field(window, field))
    return result


def _through(layer: Layer, network: Network, field: Field) -> tuple[Window, Field]:
    rank = len(field)
    ones = (1,) * rank
    window = receptive_field.pointwise(rank)
    before, after = (
        network.tensors[name].shape[2:] for name in (layer.inputs[0] or layer.outputs[0], layer.outputs[0])
    )
    if layer.op in ("Resize", "Upsample"):
        return window, receptive_field.resized(field, before, after)
    if (
        layer.op.startswith("Global")
        or layer.attributes.get("adaptive")
        or (layer.op == "ReduceMean" and after == ones)
    ):
        window = receptive_field.adaptive(before, after)
    elif layer.op in ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"):
        weight = network.tensors[layer.inputs[1]].shape if layer.op.startswith("Conv") else None
        kernel = weight[2:] if weight else layer.attributes["kernel_shape"]
        strides, dilations = (tuple(layer.attributes.get(name) or ones) for name in ("strides", "dilations"))
        support = tuple((width - 1) * dilation + 1 for width, dilation in zip(kernel, dilations))
        filters = (weight[layer.op == "Conv"], network.tensors[layer.outputs[0]].shape[1]) if weight else (None, None)
        window = Window(support, strides, dilations, padding_of(layer, network), *filters)
    else:
        return window, field
    return window, receptive_field.through(field, window, transposed=layer.op == "ConvTranspose")
