"""Results that are copied to the CPU. They hold stand-ins, so they and what is made of them take no host memory."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memest.from_torch.gpu.operator_facts import Facts
from memest.from_torch.gpu.private import tree_map_only
from memest.from_torch.gpu.tensors import CPU, META, extent, is_parameter, tensors_in
from memest.from_torch.gpu.values.invariants import WITH_INVARIANTS
from memest.from_torch.gpu.values.storages import Storages, untouched_zeros
from memest.from_torch.gpu.values.values import MAX_FLOATS, STAND_IN

_PERIOD = 65_521  # a prime, so that the rows of a matrix differ
_REARRANGING = (
    "_to_copy", "clone", "copy_", "cat", "stack", "constant_pad", "flip", "repeat", "roll", "index_select", "upsample",
)  # fmt: skip


@cache
def _pattern(dtype: torch.dtype) -> Tensor:
    """Numbers that differ, since statistics and clustering fail on equal ones.

    They lie between 0.5 and 0.55, so that a usual threshold keeps all or none, and never a part that looks like a size.
    """
    numbers = STAND_IN * np.random.RandomState(0).uniform(1.01, 1.09, _PERIOD)
    return torch.from_numpy(numbers).to(dtype)


@cache
def _pattern_file(dtype: torch.dtype) -> tuple[str, object]:
    """The path, and the folder's object, which removes it when the process ends."""
    folder = tempfile.TemporaryDirectory(prefix="memest-", ignore_cleanup_errors=True)
    with open(path := os.path.join(folder.name, "stand-ins"), "wb") as file:
        file.writelines([_pattern(dtype).view(torch.uint8).numpy().tobytes()] * (MAX_FLOATS // _PERIOD + 1))
    return path, folder


def is_large(tensor: Tensor) -> bool:
    return tensor.numel() > MAX_FLOATS


class HostResults:
    def __init__(self, mark_blank: Callable[[Tensor], Tensor]) -> None:
        self.guessed = Storages()  # all that follow from the weights
        self._arbitrary = Storages()  # those of them that keep no invariant, so any numbers will do
        self._mark_blank = mark_blank

    def stand_ins_like(self, layout: Tensor) -> Tensor:
        """All copies of a middling size map one file, which shares its pages. A large one reads as zeros."""
        shape, strides, dtype = layout.shape, layout.stride(), layout.dtype
        count = extent(shape, strides)
        if count > MAX_FLOATS or not dtype.is_floating_point:
            return self._add_arbitrary(self._mark_blank(untouched_zeros(shape, strides, dtype)))
        if count == 1:
            storage: Any = torch.full((1,), STAND_IN, dtype=dtype, device=CPU).untyped_storage()
        elif count <= _PERIOD:
            storage = _pattern(dtype)[:count].clone().untyped_storage()
        else:
            storage = torch.UntypedStorage.from_file(_pattern_file(dtype)[0], False, count * dtype.itemsize)
        return self._add_arbitrary(torch.empty(0, dtype=dtype, device=CPU).set_(storage, 0, shape, strides))

    def add_guessed(self, tensor: Tensor) -> Tensor:
        """Whole numbers are left out: they index and count, so they must read on the GPU as they did on the CPU."""
        is_tracked = tensor.layout == torch.strided and (tensor.is_floating_point() or tensor.dtype == torch.bool)
        return self.guessed.add(tensor) if is_tracked else tensor

    def skips_writing_to(self, target: Tensor) -> bool:
        """Stand-ins aren't written into a large tensor, such as one that gathers the features of a data set."""
        if target.untyped_storage().nbytes() <= MAX_FLOATS * target.itemsize:
            return False
        self._add_arbitrary(target)
        return True

    def run(self, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs an operator on the CPU, but for large results. NotImplemented if no input follows from the weights."""
        inputs = tensors_in(args)
        if not any(each in self.guessed for each in inputs) or any(map(is_parameter, inputs)):
            return NotImplemented
        is_plain = facts.name.startswith(_REARRANGING) or torch.Tag.pointwise in facts.func.tags
        is_plain = is_plain and facts.name.removesuffix("_") not in WITH_INVARIANTS - {"clamp"}
        is_arbitrary = (is_plain or facts.reads_only_shapes) and any(each in self._arbitrary for each in inputs)
        if facts.writes:
            is_skipped = is_arbitrary and facts.writes[0][0] == 0 and args[facts.name == "copy_"] in self._arbitrary
            return args[0] if is_skipped and self.skips_writing_to(args[0]) else facts.func(*args, **kwargs)
        if is_arbitrary and (facts.reads_only_shapes or sum(map(torch.numel, inputs)) > _PERIOD):
            layout = facts.func(*tree_map_only(Tensor, _on_meta, args), **_with_meta_device(kwargs))
            if isinstance(layout, Tensor) and is_large(layout):
                return self.stand_ins_like(layout)
        result = facts.func(*args, **kwargs)
        for each in () if facts.reads_only_shapes else tensors_in(result):
            if self.add_guessed(each) in self.guessed and is_arbitrary:
                self._arbitrary.add(each)
        return result

    def _add_arbitrary(self, tensor: Tensor) -> Tensor:
        return self._arbitrary.add(self.guessed.add(tensor))


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


def _with_meta_device(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**kwargs, "device": META} if "device" in kwargs else kwargs
