"""What a model returns in a preview."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from itertools import repeat
from typing import Any, NoReturn

from memest.from_torch.gpu.values.values import STAND_IN

_BINARY = ("add", "and", "floordiv", "matmul", "mod", "mul", "or", "pow", "sub", "truediv", "xor")
_OTHERS = ("abs", "call", "eq", "ge", "getitem", "gt", "invert", "le", "lt", "ne", "neg", "round", "setitem")


class Placeholder:
    """Whatever is computed from it is a placeholder too. Code that needs its value fails, and is passed over."""

    def __getattr__(self, name: str) -> Placeholder:
        if name.startswith("__"):  # NumPy and pickle look for their protocols in this way
            raise AttributeError(name)
        return self

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Placeholder:
        return PLACEHOLDER

    def __iter__(self) -> Iterator[Placeholder]:
        """As in `scores, state = model(x)`, where only the assignment knows how many parts there are."""
        frame = sys._getframe(1)
        operation, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        return repeat(self, count) if dis.opname[operation] == "UNPACK_SEQUENCE" else self.__bool__()

    def __bool__(self) -> NoReturn:
        raise TypeError("The model did not run.")

    def __float__(self) -> float:
        return STAND_IN

    def __format__(self, _: str) -> str:
        return ""


for _name in (*_BINARY, *(f"r{each}" for each in _BINARY), *_OTHERS):
    setattr(Placeholder, f"__{_name}__", lambda self, *_, **__: self)

PLACEHOLDER = Placeholder()
