"""Finds the tensors in what a module takes or returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor

from memest.from_torch.gpu.tensors import dtype_name
from memest.result import TensorInfo


def named_tensors(output: Any, name: str = "", in_objects: bool = False) -> dict[str, Tensor]:
    """In tuples, lists, dicts and dataclasses; with `in_objects` in any other too, such as a key/value cache."""
    if isinstance(output, Tensor):
        return {name or "output": output}
    if isinstance(output, list | tuple):
        parts = [(f"{name or 'output'}_{index}", each) for index, each in enumerate(output)]
    else:
        parts = [(f"{name}.{key}".lstrip("."), each) for key, each in _members(output, in_objects).items()]
    return {key: tensor for path, each in parts for key, tensor in named_tensors(each, path, in_objects).items()}


def described(output: Any, name: str = "") -> tuple[TensorInfo, ...]:
    named = named_tensors(output, name).items()
    return tuple(TensorInfo(key, tuple(y.shape), dtype_name(y.dtype)) for key, y in named if not y.is_nested)


def _members(value: Any, in_objects: bool) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if is_dataclass(value):
        return {each.name: getattr(value, each.name, None) for each in fields(value)}
    return getattr(value, "__dict__", {}) if in_objects and not callable(value) else {}
