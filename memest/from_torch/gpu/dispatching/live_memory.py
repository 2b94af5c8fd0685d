"""Memory for kernels whose sizes depend on values. They can't be cached as plans, so they are recorded as they run."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from memest.from_torch.gpu.operator_facts import Facts
from memest.from_torch.gpu.operators.kernel import Scratch
from memest.from_torch.gpu.operators.layouts import tensor_of
from memest.from_torch.gpu.private import in_backward, without_dispatch_modes
from memest.from_torch.gpu.tensors import dtype_name
from memest.from_torch.gpu.values import data_dependent
from memest.from_torch.gpu.values.values import Grade, View, can_carry
from memest.kernels.layout import Layout, dense
from memest.timeline.events import Buffer, Origin

if TYPE_CHECKING:
    from memest.from_torch.gpu.dispatching.dispatch import Dispatch


class LiveMemory:
    def __init__(self, dispatch: Dispatch, facts: Facts) -> None:
        self.dispatch, self.facts, self._recorder = dispatch, facts, dispatch.recorder
        self.gpu, self.options = self._recorder.gpu, self._recorder.options
        self.thread = "backward" if in_backward() else "main"

    def empty(self, layout: Layout) -> Tensor:
        with without_dispatch_modes():
            return self.dispatch.adopt(tensor_of(layout), self.facts.name)

    def like(self, x: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """A result of this dtype whose values are unknown. Those of `torch.empty_like` would read as zeros."""
        return self.empty(dense(tuple(x.shape if shape is None else shape), dtype_name(x.dtype)))

    def scratch(self, size: int, optional: bool = False) -> object:
        scratch = Scratch()
        self.attach(scratch, size, "workspace")
        return scratch

    def attach(self, owner: Any, size: int, kind: str) -> None:
        """Allocates memory that is freed with its owner."""
        recorder = self._recorder
        buffer = Buffer(size, kind, False, recorder.stream, Origin(recorder.lines.user_line(), self.facts.name))
        recorder.allocate(buffer)
        weakref.finalize(owner, recorder.free, buffer).atexit = False

    def keep(self, name: str, size: int) -> None:
        self._recorder.keep(name, size)

    def use_library(self, name: str) -> None:
        self._recorder.use_library(name)

    def true_values(self, tensor: Tensor) -> Tensor | None:
        """None if they depend on the weights. The caller then takes an upper bound, and the report says where."""
        view = self.dispatch.values.view_of(tensor)
        values = view.read() if view.grade == Grade.KNOWN else None
        if view.grade == Grade.KNOWN:  # it falls if the CPU can't compute them
            return values
        self._recorder.guess(data_dependent.UPPER_BOUNDS)
        return None

    def uploaded(self, values: Tensor) -> Tensor:
        return data_dependent.adopt_values(self.dispatch, self.facts, values, Grade.KNOWN)

    def with_values_of(self, result: Tensor, function: Callable[..., Tensor], *args: Any) -> Tensor:
        """If code asks for the result's values, they come from calling the function on the CPU."""
        block, call = self._recorder.block_of(result), self.dispatch.values.call_of(function, args, {})
        if block and call.grade == Grade.KNOWN and can_carry(result):
            block.value = call.value_of_result(0, View.of(result, None, block.buffer.size))
        return result

    def without_values(self, result: Tensor) -> Tensor:
        """For a result that a kernel has written to, whatever it held before."""
        if block := self._recorder.block_of(result):
            block.value = None
        return result
