"""The table of torch operators.

An operator takes the call, then the layer's inputs as tensors and its attributes as keywords; it names only those
that it needs. Sizes come from the call's output shape, since the file's constants may hold another batch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import getfullargspec
from math import prod
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from memest.errors import MeasureError
from memest.from_onnx.graph import Shape
from memest.from_onnx.layers import Layer, Network
from memest.notes import Note, Setting

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(slots=True)
class Call:
    layer: Layer
    network: Network
    device: torch.device
    dtypes: dict[str, str]  # the file's floating-point types -> the model's
    training: bool = False
    module: nn.Module | None = None  # for a layer whose weights torch has to lay out itself

    @property
    def shape(self) -> Shape:
        """Of the first output."""
        return self.network.tensors[self.layer.outputs[0]].shape

    @property
    def dtype(self) -> torch.dtype:
        return torch_dtype(self.network.tensors[self.layer.outputs[0]].dtype, self.dtypes)

    @property
    def inplace(self) -> bool:
        return bool(self.layer.inplace)

    def values(self, position: int, attribute: str = "") -> tuple[Any, ...]:
        """An input that is known before the run, which older opsets give as `attribute`. Empty if there is none."""
        if attribute in self.layer.attributes:
            given = self.layer.attributes[attribute]
            return given if isinstance(given, tuple) else (given,)
        name = self.layer.inputs[position] if position < len(self.layer.inputs) else ""
        value = self.network.tensors[name].value if name else None
        return () if value is None else tuple(value.ravel().tolist())

    def scalar(self, position: int, attribute: str = "", default: Any = None) -> Any:
        values = self.values(position, attribute)
        return values[0] if len(values) == 1 else default


@dataclass(frozen=True, slots=True)
class Operator:
    function: Callable[..., Any]
    arity: int | None
    keywords: tuple[str, ...]

    def run(self, call: Call, fetch: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """The layer's outputs by name. Only the inputs that the function takes as tensors are fetched."""
        layer, tensors = call.layer, call.network.tensors
        keywords = {name: layer.attributes[name] for name in self.keywords if name in layer.attributes}
        made = self.function(call, *[fetch(name) if name else None for name in layer.inputs[: self.arity]], **keywords)
        outputs = zip(layer.outputs, [made] if isinstance(made, Tensor) else made)
        return {name: fitted(y, tensors[name].shape) for name, y in outputs if name and y is not None}


OPERATORS: dict[str, Operator] = {}


def operator(*ops: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        spec = getfullargspec(function)
        entry = Operator(function, None if spec.varargs else len(spec.args) - 1, tuple(spec.kwonlyargs))
        OPERATORS.update(dict.fromkeys(ops, entry))
        return function

    return register


def torch_dtype(name: str, dtypes: dict[str, str]) -> torch.dtype:
    dtype = getattr(torch, dtypes.get(name, name), None)
    if not isinstance(dtype, torch.dtype):
        runtime = Setting("runtime", "onnxruntime")
        raise MeasureError(Note("torch has no {} tensors. Verify this model with {}.", name, runtime))
    return dtype


def fitted(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x` at this shape, where it was stored at the file's own batch or lost axes of size 1."""
    if x.shape == tuple(shape):
        return x
    return x.reshape(shape) if x.numel() == prod(shape) == 1 else repeated(x, shape).expand(*shape)


def repeated(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x`, made to broadcast to this shape by repeating the samples of a stored batch."""
    for axis in range(-min(x.dim(), len(shape)), 0):
        if x.shape[axis] not in (1, shape[axis]):
            x = x.index_select(axis, torch.arange(shape[axis], device=x.device) % x.shape[axis])
    return x
