"""Writes ONNX files that keep a graph and leave out its weights."""

from __future__ import annotations

from pathlib import Path

import onnx
from onnx.external_data_helper import set_external_data

LARGEST_KEPT = 1024  # bytes; shapes, axes and scales are smaller, and shape inference needs their values


def save_weightless(model: onnx.ModelProto, path: Path, stack_traces: bool = False) -> None:
    """Saves `model` with its large tensors pointing to a data file that is never written."""
    position = 0
    for weight in model.graph.initializer:
        length = len(weight.raw_data)
        if length > LARGEST_KEPT:
            set_external_data(weight, f"{path.name}.data", position, length)
            weight.ClearField("raw_data")
            position += length
    for node in (
        () if stack_traces else model.graph.node
    ):  # stack traces are bulky, and name the exporting machine's paths
        node.ClearField("doc_string")
        kept = {entry.key: entry.value for entry in node.metadata_props if "stack_trace" not in entry.key}
        onnx.helper.set_metadata_props(node, kept)
    path.write_bytes(model.SerializeToString())
