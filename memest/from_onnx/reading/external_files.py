"""Lists the files that make up a model, so that no report is written over one of them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import Message

from memest.from_onnx.reading.model_file import read_model

# The messages that hold no tensor. They are most of a model, so the search skips them.
_WITHOUT_TENSORS = (onnx.ValueInfoProto, onnx.StringStringEntryProto)


def files_of(path: str | os.PathLike[str]) -> list[Path]:
    """The model's file, then each external data file that it names, whether that exists or not.

    Raises ModelError if the file is not an ONNX model.
    """
    model = Path(os.path.expanduser(path))
    locations = dict.fromkeys(map(os.fsdecode, _locations(read_model(model))))
    return [model, *(model.parent / location for location in locations if location and "\0" not in location)]


def _locations(message: Message) -> Iterator[str]:
    """Follows every field, since tensors also lie in attributes, bodies, functions and sparse tensors."""
    if isinstance(message, onnx.TensorProto):
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in (value,) if isinstance(value, Message) else value:
                if not isinstance(child, _WITHOUT_TENSORS):
                    yield from _locations(child)
