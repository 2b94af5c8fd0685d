"""What inference knows of a tensor and of an operator. Both are hashable, so every rule can be memoized."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from memest.errors import ShapeError
from memest.from_onnx.graph import Shape
from memest.from_onnx.reading.limits import MAX_VALUE_ELEMENTS

Array = NDArray[Any]
MEMO_SIZE = 1 << 15

DTYPE_NAMES: dict[int, str] = {
    code: "string" if code == onnx.TensorProto.STRING else onnx.helper.tensor_dtype_to_np_dtype(code).name
    for code in onnx.helper.get_all_tensor_dtypes()
}
DTYPE_CODES = {name: code for code, name in DTYPE_NAMES.items()}


class Fact(NamedTuple):
    shape: Shape
    dtype: str
    data: bytes | None = None
    largest: int | None = None  # of an index tensor too long to keep
    items: tuple[Fact, ...] | None = None  # of a sequence
    bound_axis: int | None = None  # this axis depends on the data, and its size is an upper bound
    # Only while a baked batch is followed: the same tensor at a larger batch, and how many
    # positions along its batch axis one step of the batch skips.
    probe: Fact | None = None
    batch_step: int = 1

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def value(self) -> Array | None:
        return None if self.data is None else _array(self.data, self.dtype, self.shape)

    @property
    def scalar(self) -> Any:
        """The value of a known one-element tensor, else None."""
        return None if self.value is None or self.size != 1 else self.value.item()


Facts = tuple[Fact, ...]
NOTHING = Fact((), "", b"")  # an optional input or output that is left out


@lru_cache(MEMO_SIZE)
def _array(data: bytes, dtype: str, shape: Shape) -> Array | None:
    return np.frombuffer(data, dtype).reshape(shape) if dtype else None


def is_small(shape: Shape, dtype: str) -> bool:
    # Each axis counts too: numpy refuses an empty array whose other axes are huge.
    return dtype != "string" and prod(size or 1 for size in shape) <= MAX_VALUE_ELEMENTS


def known(value: Any, dtype: str) -> Fact:
    array = np.asarray(value).astype(dtype)
    return Fact(array.shape, dtype, array.tobytes() if is_small(array.shape, dtype) else None)


def sequence(items: Sequence[Fact], dtype: str) -> Fact:
    return Fact((sum(prod(item.shape) for item in items),), dtype, items=tuple(items))


@dataclass(frozen=True, eq=False, slots=True)
class Operator:
    """An operator with its attributes. Equal operators are one object, so caches can go by identity."""

    op: str
    domain: str
    version: int
    attributes: Mapping[str, Any]
    protos: tuple[onnx.AttributeProto, ...]
    outputs: tuple[bool, ...]  # which of the outputs are asked for


class Contradiction(Exception):
    """The inputs don't suit an operator. The walk adds the node's name."""


# What a rule raises when a damaged node lacks an input, an axis or an attribute.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class NodeError(ShapeError):
    """A contradiction at a named node. The model adds what to pass instead."""


def text(shape: Sequence[object]) -> str:
    """Writes sizes as 4x3x8, and a shape with names or free sizes as [batch, 3, ?]."""
    if any(size is None or isinstance(size, str) for size in shape):
        return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
    return "x".join(map(str, shape)) or "a scalar"
