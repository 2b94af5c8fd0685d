"""Reads the shape and dtype that a file declares for a tensor."""

from __future__ import annotations

import re

import onnx

from memest.from_onnx.graph import Declared
from memest.from_onnx.reading.facts import DTYPE_NAMES

_PLACEHOLDER = re.compile(r"(?i)|\?|\*|-\d+|0+|none|null")


def declared(value: onnx.ValueInfoProto) -> Declared:
    """A map, which is one sample on the host, counts as one value. A sequence gets an empty dtype."""
    kind = value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
    if kind.HasField("map_type"):
        return Declared(str(value.name), DTYPE_NAMES.get(kind.map_type.value_type.tensor_type.elem_type, ""), ())
    tensor = kind.tensor_type
    dims = tuple(map(_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
    zeros = (axis for axis, dim in enumerate(tensor.shape.dim) if dim.HasField("dim_value") and not dim.dim_value)
    return Declared(str(value.name), DTYPE_NAMES.get(tensor.elem_type, ""), dims, tuple(zeros))


def _dim(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    """Converters write a free size in many ways: as 0, as -1, or as a placeholder in place of a name."""
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value > 0 else None
    symbol = str(dim.dim_param).strip()
    if _PLACEHOLDER.fullmatch(symbol):
        return None
    return int(symbol) if symbol.isdecimal() else symbol
