"""What --precision means for the model's tensors."""

from __future__ import annotations

from collections import Counter

from memest.from_onnx.graph import Graph

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def model_dtypes(precision: str | None) -> dict[str, str]:
    """The file's dtypes -> the model's, as after `model.to(dtype)`. Mixed precision keeps the model in fp32."""
    return dict.fromkeys(_FLOATS, _DTYPES.get(precision, "float32")) if precision else {}


def autocast_dtype(precision: str | None) -> str | None:
    return _DTYPES[precision.removeprefix("amp-")] if precision and precision.startswith("amp-") else None


def precision_of(graph: Graph) -> str:
    """The name of the dtype that holds most of the file's stored bytes."""
    stored: Counter[str] = Counter()
    for tensor in graph.all_tensors().values():
        if tensor.origin in ("initializer", "input") and tensor.dtype not in ("int64", "int32", "bool"):
            stored[tensor.dtype] += tensor.bytes if tensor.origin == "initializer" else 1
    dtype = max(stored, key=stored.__getitem__, default="float32")
    return next((name for name, same in _DTYPES.items() if same == dtype), dtype)
