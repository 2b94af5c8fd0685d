"""The table of operator rules.

A rule takes the call, then the layer's inputs as tensors and its attributes as keywords; it names only those
that it needs. It allocates as the CUDA kernel does, records its backward, and returns its outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import CO_VARARGS
from typing import Any, NamedTuple, TypeVar

from memest.from_onnx.graph import Shape
from memest.from_onnx.layers import Layer, Network
from memest.from_onnx.pytorch.device import Device, Tensor

Outputs = Tensor | Sequence[Tensor | None]
Function = TypeVar("Function", bound=Callable[..., Outputs])


@dataclass(slots=True)
class Call:
    layer: Layer
    network: Network
    device: Device
    dtypes: dict[str, str]  # the file's floating-point types -> the model's

    @property
    def shape(self) -> Shape:
        """Of the first output."""
        return self.network.tensors[self.layer.outputs[0]].shape

    @property
    def dtype(self) -> str:
        return self.dtype_of(self.layer.outputs[0])

    def dtype_of(self, name: str) -> str:
        stored = self.network.tensors[name].dtype
        return self.dtypes.get(stored, stored)

    def values(self, position: int) -> tuple[Any, ...] | None:
        """The values of an input that is known before the run."""
        name = self.layer.inputs[position] if position < len(self.layer.inputs) else ""
        value = self.network.tensors[name].value if name else None
        return None if value is None else tuple(value.ravel().tolist())


class Rule(NamedTuple):
    function: Callable[..., Outputs]
    arity: int | None
    keywords: tuple[str, ...]

    def apply(self, call: Call, inputs: list[Tensor | None]) -> Sequence[Tensor | None]:
        attributes = call.layer.attributes
        keywords = {name: attributes[name] for name in self.keywords if name in attributes}
        outputs = self.function(call, *inputs[: self.arity], **keywords)
        return (outputs,) if isinstance(outputs, Tensor) else outputs


RULES: dict[str, Rule] = {}


def rule(*ops: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        code = function.__code__
        arity = None if code.co_flags & CO_VARARGS else code.co_argcount - 1
        keywords = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
        RULES.update(dict.fromkeys(ops, Rule(function, arity, keywords)))
        return function

    return register
