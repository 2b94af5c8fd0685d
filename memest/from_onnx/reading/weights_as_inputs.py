"""Finds the weights that an export without parameters (`export_params=False`) leaves as inputs."""

from __future__ import annotations

import re
from collections.abc import Iterator

import onnx

from memest.from_onnx.graph import is_float
from memest.from_onnx.reading.facts import DTYPE_NAMES

# The last part of a parameter's or buffer's name in torch.nn, or TorchScript's name for a folded one.
# It names a nameless input the same way, but after its position, which has one digit.
_WEIGHT_NAME = re.compile(r"(.*\.)((in_proj_)?(weight|bias)(_\w+)?|running_(mean|var))|onnx::\w+_\d{2,}")


def weights_among_inputs(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """Yields each as a tensor without values. The first input is never a weight."""
    for value in graph.input[1:]:
        tensor = value.type.tensor_type
        dims = [dim.dim_value for dim in tensor.shape.dim]
        if (
            _WEIGHT_NAME.fullmatch(value.name)
            and is_float(DTYPE_NAMES.get(tensor.elem_type, ""))
            and min(dims, default=0) > 0
        ):
            yield onnx.TensorProto(name=value.name, dims=dims, data_type=tensor.elem_type)
