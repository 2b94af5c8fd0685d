"""The windows of convolution and pooling layers, and the receptive fields that they add up to."""

from __future__ import annotations

from dataclasses import replace

from memest.from_onnx.graph import Shape
from memest.from_onnx.layers.network import Layer, Network
from memest.result import Window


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


# For each spatial axis: how many input pixels an output sees, where the first one's centre is, and their spacing.
Field = tuple[tuple[float, float, float], ...]


def windows(network: Network) -> list[Window | None]:
    """Each layer's window and receptive field, counted from 1 as MatConvNet does."""
    ranks = {name: len(network.tensors[name].shape) for name in network.graph.inputs}
    fields: dict[str, Field] = {name: ((1, 1, 1),) * (rank - 2) for name, rank in ranks.items() if rank > 2}
    result: list[Window | None] = []
    for layer in network.layers:
        arriving = [fields[name] for name in layer.inputs if name in fields]
        arriving = [field for field in arriving if len(field) == len(arriving[0])]
        output = network.tensors.get(layer.outputs[0])
        if not arriving or not output or len(output.shape) != len(arriving[0]) + 2:
            result.append(None)
            continue
        field = arriving[0] if len(arriving) == 1 else tuple(map(_joined, zip(*arriving)))
        window, field = _through(layer, network, field)
        fields.update(dict.fromkeys(layer.outputs, field))
        sizes, offsets, strides = zip(*field)
        result.append(replace(window, field_size=sizes, field_offset=offsets, field_stride=strides))
    return result


def _joined(branches: tuple[tuple[float, float, float], ...]) -> tuple[float, float, float]:
    """Where branches meet, an output sees all that any of them does."""
    start = min(centre - (size - 1) / 2 for size, centre, _ in branches)
    end = max(centre + (size - 1) / 2 for size, centre, _ in branches)
    return end - start + 1, (start + end) / 2, min(stride for _, _, stride in branches)


def _through(layer: Layer, network: Network, field: Field) -> tuple[Window, Field]:
    rank = len(field)
    ones = (1,) * rank
    window = Window(ones, ones, ones, (0,) * 2 * rank)
    before, after = (
        network.tensors[name].shape[2:] for name in (layer.inputs[0] or layer.outputs[0], layer.outputs[0])
    )
    if layer.op in ("Resize", "Upsample"):
        return window, tuple((size, at, step * a / b) for (size, at, step), a, b in zip(field, before, after))
    if (
        layer.op.startswith("Global")
        or layer.attributes.get("adaptive")
        or (layer.op == "ReduceMean" and after == ones)
    ):
        strides = tuple(max(1, a // b) for a, b in zip(before, after))
        window = replace(window, support=tuple(-(-a // b) for a, b in zip(before, after)), stride=strides)
    elif layer.op in ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"):
        weight = network.tensors[layer.inputs[1]].shape if layer.op.startswith("Conv") else None
        kernel = weight[2:] if weight else layer.attributes["kernel_shape"]
        strides, dilations = (tuple(layer.attributes.get(name) or ones) for name in ("strides", "dilations"))
        support = tuple((width - 1) * dilation + 1 for width, dilation in zip(kernel, dilations))
        window = Window(support, strides, dilations, padding_of(layer, network))
        if weight:
            filters = network.tensors[layer.outputs[0]].shape[1]
            window = replace(window, filter_depth=weight[layer.op == "Conv"], filters=filters)
    else:
        return window, field
    axes = zip(field, window.support, window.stride, window.padding)
    if layer.op == "ConvTranspose":  # an output is reached by ceil(support / stride) inputs
        return window, tuple(
            (size + (-(-width // stride) - 1) * step, at - ((width - 1) / 2 - pad) * step / stride, step / stride)
            for (size, at, step), width, stride, pad in axes
        )
    return window, tuple(
        (size + (width - 1) * step, at + ((width - 1) / 2 - pad) * step, step * stride)
        for (size, at, step), width, stride, pad in axes
    )
