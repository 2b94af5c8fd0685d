"""Graphs that are large in one way each: nodes, embedded weights, external weights.

python -m benchmarks.synthetic FOLDER
"""

from __future__ import annotations

import sys
from math import prod
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, helper


def perceptron(path: Path, layers: int, width: int, embedded: bool = False) -> Path:
    """MatMul and Relu, `layers` times. External weights are a sparse file, which takes no disk space."""
    size, data = 4 * width * width, path.with_suffix(".data")
    nodes, weights = [], []
    for index in range(layers):
        weight = TensorProto(name=f"{index}.weight", data_type=TensorProto.FLOAT, dims=(width, width))
        if embedded:
            weight.raw_data = bytes(size)
        else:
            weight.data_location = TensorProto.EXTERNAL
            for key, value in (("location", data.name), ("offset", index * size), ("length", size)):
                weight.external_data.add(key=key, value=str(value))
        weights.append(weight)
        nodes.append(helper.make_node("MatMul", [f"x{index}", weight.name], [f"y{index}"], f"/{index}/MatMul"))
        nodes.append(helper.make_node("Relu", [f"y{index}"], [f"x{index + 1}"], f"/{index}/Relu"))
    ends = ([helper.make_tensor_value_info(f"x{index}", TensorProto.FLOAT, ("batch", width))] for index in (0, layers))
    graph = helper.make_graph(nodes, "perceptron", *ends, initializer=weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    with data.open("wb") as file:
        file.truncate(0 if embedded else layers * size)
    return path


def residual_blocks(path: Path, blocks: int, width: int) -> None:
    """Five nodes a block, named as the TorchScript exporter does. The weights' file is absent."""
    nodes, weights = [], []
    for index in range(blocks):
        x, scope = f"x{index}", f"/blocks/blocks.{index}"
        for name in ("conv1", "conv2"):
            weight = TensorProto(name=f"blocks.{index}.{name}.weight", data_type=TensorProto.FLOAT)
            weight.dims.extend((width, width, 3, 3))
            weight.data_location = TensorProto.EXTERNAL
            weight.external_data.add(key="location", value="absent.data")
            weights.append(weight)
        steps = (("conv1/Conv", [weights[-2].name]), ("relu/Relu", []), ("conv2/Conv", [weights[-1].name]))
        last = x
        for name, others in (*steps, ("Add", [x]), ("relu_1/Relu", [])):
            op, output = name.rpartition("/")[2], f"x{index + 1}" if name == "relu_1/Relu" else f"{scope}/{name}_output"
            padding: dict[str, Any] = {"pads": [1] * 4} if op == "Conv" else {}
            nodes.append(helper.make_node(op, [last, *others], [output], f"{scope}/{name}", **padding))
            last = output
    shape = ("batch", width, 32, 32)
    ends = ([helper.make_tensor_value_info(f"x{index}", TensorProto.FLOAT, shape)] for index in (0, blocks))
    graph = helper.make_graph(nodes, "blocks", *ends, initializer=weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], producer_name="pytorch"), path)


def with_zero_weights(weightless: Path, path: Path) -> None:
    """onnx-tool needs the weights."""
    model = onnx.load(weightless, load_external_data=False)
    for tensor in filter(onnx.external_data_helper.uses_external_data, model.graph.initializer):
        tensor.CopyFrom(
            helper.make_tensor(tensor.name, tensor.data_type, tensor.dims, bytes(4 * prod(tensor.dims)), True)
        )
    onnx.save(model, path)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    perceptron(folder / "small.onnx", 1000, 64)
    perceptron(folder / "large.onnx", 10000, 64)
    perceptron(folder / "huge.onnx", 25000, 64)
    residual_blocks(folder / "deep.onnx", 10000, 32)
    perceptron(folder / "embedded.onnx", 5, 4096, embedded=True)
    perceptron(folder / "external.onnx", 40, 8192)
    with_zero_weights(Path(__file__).parents[1] / "models" / "resnet50.onnx", folder / "resnet50.onnx")
