"""The optimizers that --optimizer names. To add one, add a row to OPTIMIZERS.

A row says how to build the real optimizer, for code that has torch, and what it allocates, for ONNX files.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from math import prod
from typing import Any, NamedTuple, Protocol

from memest.errors import OptionError

_LEARNING_RATE = 1e-5  # small, so that a measured run stays finite
_SMALLEST_8BIT = 4096  # bitsandbytes' min_8bit_size: a smaller parameter gets fp32 state
_BLOCK = 256  # 8-bit state has one fp32 scale for each block of this many elements


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    width: int  # bytes for each element

    @property
    def bytes(self) -> int:
        return prod(self.shape) * self.width


class Temporaries(Protocol):
    def allocate(self, size: int) -> object:
        """The memory is freed with the last reference to the result, as a tensor's is."""

    def reduce(self, parameter: Parameter, axis: int) -> None:
        """Takes the workspace that a norm along this axis needs, and frees it again."""


def _no_state(parameter: Parameter) -> list[int]:
    return []


def _one_copy(parameter: Parameter) -> list[int]:
    return [parameter.bytes]


def _two_copies(parameter: Parameter) -> list[int]:
    return [parameter.bytes] * 2


def _two_copies_and_step(parameter: Parameter) -> list[int]:
    """A fused optimizer keeps its fp32 step count on the GPU."""
    return [4, *_two_copies(parameter)]


def _two_8bit_copies(parameter: Parameter) -> list[int]:
    elements = prod(parameter.shape)
    scales = 4 * -(-elements // _BLOCK)
    return [4 * elements] * 2 if elements < _SMALLEST_8BIT else [elements, elements, scales, scales]


def _factored(parameter: Parameter) -> list[int]:
    """Adafactor keeps the means over the last axis and over the one before it. A vector keeps a full copy."""
    shape, width = parameter
    if len(shape) < 2:
        return [parameter.bytes]
    return [prod(shape[:-1]) * width, prod(shape[:-2]) * shape[-1] * width]


def _in_place(parameters: Sequence[Parameter], memory: Temporaries) -> None:
    """The update needs no memory of its own."""


def _all_square_roots(parameters: Sequence[Parameter], memory: Temporaries) -> None:
    """The foreach form, which is the default on CUDA, takes the square root of every second moment at once."""
    square_roots = [memory.allocate(parameter.bytes) for parameter in parameters]
    square_roots.clear()


def _one_at_a_time(parameters: Sequence[Parameter], memory: Temporaries) -> None:
    """Adafactor's loop. Each of its variables holds a tensor until a later parameter assigns it again."""
    variables: dict[str, object] = {}
    for parameter in parameters:
        if (rank := len(parameter.shape)) > 1:
            for name, axis, size in zip(("row_mean", "col_mean"), (rank - 1, rank - 2), _factored(parameter)):
                mean = memory.allocate(size)
                memory.reduce(parameter, axis)
                variables[name] = mean
        else:
            variables["grad_squared"] = memory.allocate(parameter.bytes)
        variables["var_estimate"] = memory.allocate(parameter.bytes)
        variables["update"] = variables["var_estimate"]


class Optimizer(NamedTuple):
    factory: str | None  # as "module:class"
    keywords: Mapping[str, Any]
    state: Callable[[Parameter], list[int]]  # the sizes of the buffers that it keeps for one parameter
    update: Callable[[Sequence[Parameter], Temporaries], None] = _in_place  # what step() allocates
    multiplies_matrices: bool = False  # then step() needs cuBLAS and its workspace

    def build(self, parameters: Iterable[Any]) -> Any:
        """The real optimizer over these torch parameters, or None for `--optimizer none`."""
        if self.factory is None:
            return None
        module, _, name = self.factory.partition(":")
        try:
            factory = getattr(import_module(module), name)
        except ModuleNotFoundError as error:
            raise OptionError(f"The optimizer {name} needs {error.name}. Install it, or choose another.") from None
        return factory(parameters, lr=_LEARNING_RATE, **self.keywords)


OPTIMIZERS = {
    "adamw": Optimizer("torch.optim:AdamW", {}, _two_copies, _all_square_roots),
    "adam": Optimizer("torch.optim:Adam", {}, _two_copies, _all_square_roots),
    "adamw-fused": Optimizer("torch.optim:AdamW", {"fused": True}, _two_copies_and_step),
    "adamw-8bit": Optimizer("bitsandbytes.optim:AdamW8bit", {}, _two_8bit_copies),
    "adafactor": Optimizer("torch.optim:Adafactor", {}, _factored, _one_at_a_time, multiplies_matrices=True),
    "rmsprop": Optimizer("torch.optim:RMSprop", {}, _one_copy, _all_square_roots),
    "sgd-momentum": Optimizer("torch.optim:SGD", {"momentum": 0.9}, _one_copy),
    "sgd": Optimizer("torch.optim:SGD", {}, _no_state),
    "none": Optimizer(None, {}, _no_state),
}
