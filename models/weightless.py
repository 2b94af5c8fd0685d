"""Writes ONNX files that keep a graph and leave out its weights."""

from __future__ import annotations

import re
from pathlib import Path

import onnx
from onnx.external_data_helper import set_external_data

LARGEST_KEPT = 1024  # bytes; shapes, axes and scales are smaller, and shape inference needs their values
_MACHINE_FOLDERS = re.compile(r'File "[^"]*[/\\](?=[^"/\\]+[/\\][^"/\\]+")')  # all but the one that holds the file


def save_weightless(model: onnx.ModelProto, path: Path) -> None:
    """Saves `model` with its large tensors pointing to a data file that is never written."""
    position = 0
    for weight in model.graph.initializer:
        length = len(weight.raw_data)
        if length > LARGEST_KEPT:
            set_external_data(weight, f"{path.name}.data", position, length)
            weight.ClearField("raw_data")
            position += length
    for node in model.graph.node:
        node.ClearField("doc_string")
        for entry in node.metadata_props:
            if entry.key.endswith("stack_trace"):
                entry.value = _MACHINE_FOLDERS.sub('File "', entry.value)
    path.write_bytes(model.SerializeToString())
