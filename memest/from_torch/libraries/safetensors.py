"""Writes safetensors files without their weights, so that saving a large model takes no time, memory or disk."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from memest.from_torch.gpu.tensors import dtype_name
from memest.patching.library import Library, Names
from memest.patching.patches import TracePatches

SAFETENSORS = Library("safetensors", "0.4 to 0.8", Names("safetensors.torch", "save_file"))

_LARGE = 1 << 20  # bytes
_DTYPES = {
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "bool": "BOOL",
    "complex64": "C64",
}


def save_without_weights(stack: ExitStack, is_weight: Callable[[torch.Tensor], bool]) -> None:
    def save_file(tensors: Mapping[str, torch.Tensor], filename: Any, metadata: Any = None) -> None:
        _write(tensors, os.fspath(filename), metadata, is_weight)

    patches = stack.enter_context(TracePatches())
    SAFETENSORS.when_imported(
        patches, "safetensors.torch", lambda module: patches.answer(module, "save_file", save_file)
    )


def _write(
    tensors: Mapping[str, torch.Tensor], path: str, metadata: Any, is_weight: Callable[[torch.Tensor], bool]
) -> None:
    """The file is valid. Where a tensor has no values it has a hole, which takes no disk and reads as zeros."""
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        start, end = end, end + tensor.numel() * tensor.element_size()
        header[name] = {"dtype": _stored_dtype(tensor.dtype), "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in tensors.items():
            start, stop = header[name]["data_offsets"]
            if tensor.is_cpu and start < stop and not (stop - start >= _LARGE and is_weight(tensor)):
                file.seek(8 + len(text) + start)
                file.write(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
        file.truncate(8 + len(text) + end)


def _stored_dtype(dtype: torch.dtype) -> str:
    name = dtype_name(dtype)
    return _DTYPES.get(name) or f"{name[0].upper()}{dtype.itemsize * 8}"
