"""The dispatch mode that sees every operator, runs it without data, and records what CUDA would allocate."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from memest.from_torch import data_dependent, fallbacks
from memest.from_torch.host import HostWeights
from memest.from_torch.kernel import ALLOCATE, ASSUME, FREE, KEEP, LIBRARY, META, Kernel, Plan, tensors_in
from memest.from_torch.layers import dtype_name
from memest.from_torch.ledger import Block
from memest.from_torch.operator_facts import Facts, facts_of
from memest.from_torch.operators import RULES, reentering
from memest.from_torch.private import (
    DriverlessMode,
    OpOverload,
    called_by_autograd,
    dispatches_itself,
    in_backward,
    run_composite,
    without_torch_function,
)
from memest.from_torch.propagation import Propagation
from memest.from_torch.recorder import Recorder
from memest.timeline.events import Buffer, Origin

# C++ code asks for "meta" when it means the device of a GPU tensor. So a request for the real one is marked.
REAL_META = torch.device("meta", 1)
_PLAIN_TYPES = frozenset((Tensor, nn.Parameter))


class _Thread(threading.local):
    in_kernel = False  # meta kernels read `.device`, so the pretence is off while one runs


this_thread = _Thread()


class Dispatch(DriverlessMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder, self.host = recorder, HostWeights()
        self.values = Propagation(recorder, self.host)
        self._facts: dict[int, Facts] = {}
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if types and not _PLAIN_TYPES.issuperset(types) and any(map(dispatches_itself, types)):
            return NotImplemented  # a subclass such as DTensor unwraps first, and its inner calls come back here
        facts = self._facts.get(id(func)) or self._learn(func)
        if facts.is_composite:
            with self.installed(), reentering():
                return run_composite(func, args, kwargs or {})
        if self.recorder.substitutes and (substitute := self.recorder.substitutes.get(facts.label)):
            with self.installed(), reentering():
                return substitute(*args, **kwargs or {})
        was_in_kernel, this_thread.in_kernel = this_thread.in_kernel, True
        try:
            with without_torch_function():
                return self._route(facts, args, kwargs or {})
        finally:
            this_thread.in_kernel = was_in_kernel

    def call(self, func: OpOverload, *args: Any, **kwargs: Any) -> Any:
        """Records an operator that a kernel calls."""
        return self._route(self._facts.get(id(func)) or self._learn(func), args, kwargs)

    def new(self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Tensor:
        """A new GPU tensor with unknown values, for the operator that is being recorded."""
        tensor = torch.empty(shape, dtype=dtype, device=META)
        return self.adopt(tensor if strides is None else tensor.as_strided(shape, strides))

    def adopt(self, tensor: Tensor, operator: str = "", kind: str | None = None) -> Tensor:
        """Puts a meta tensor on the GPU."""
        recorder, storage, position = self.recorder, tensor.untyped_storage(), self.recorder.mark()
        origin = Origin(recorder.user_line(), operator, tuple(tensor.shape), dtype_name(tensor.dtype))
        recorder.allocate(buffer := Buffer(storage.nbytes(), kind or recorder.kind(), False, recorder.stream, origin))
        recorder.track(storage, buffer, position)
        return tensor

    def _learn(self, func: OpOverload) -> Facts:
        facts = self._facts[id(func)] = facts_of(func, RULES.get(func))
        return facts

    def _route(self, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self.recorder
        if facts.is_view:
            if isinstance(args[0], nn.Parameter) and (block := recorder.block_of(args[0])):
                block.buffer.kind, block.value = "weights", None
            recorder.layers.before_view()
            return facts.func(*args, **kwargs)
        inputs = tensors_in([args, list(kwargs.values())] if kwargs else args)
        blocks = [recorder.block_of(each) if each.is_meta else None for each in inputs]
        reads_gpu, device = any(each is not None for each in blocks), kwargs.get("device")
        if device is None:
            on_gpu = reads_gpu
        else:
            on_gpu = device.type == "cuda" or (device == META and (reads_gpu or not any(x.is_meta for x in inputs)))
        if kwargs.get("pin_memory") or (on_gpu and kwargs.get("generator")):
            kwargs = {**kwargs, **{name: None for name in ("pin_memory", "generator") if name in kwargs}}
        if on_gpu:
            return self._on_gpu(facts, args, kwargs if device is None else {**kwargs, "device": META}, inputs, blocks)
        if device == REAL_META:
            return facts.func(*args, **{**kwargs, "device": META})
        if reads_gpu and facts.name == "_to_copy":
            return data_dependent.to_host(self, args[0], kwargs)
        return self.host.run(facts, args, kwargs)

    def _on_gpu(
        self, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[Tensor], blocks: list[Block | None]
    ) -> Any:  # fmt: skip
        recorder, backward = self.recorder, in_backward()
        recorder.settle_inheritance()
        if (special := data_dependent.KERNELS.get(facts.name)) and (
            result := special(self, facts, *args, **kwargs)
        ) is not NotImplemented:
            return result
        recorder.layers.before_operator(facts.name, backward)
        all_have_values = True
        for tensor, block in zip(inputs, blocks):
            if block is None:
                all_have_values = all_have_values and tensor.is_cpu and not self.host.is_weight(tensor)
            elif isinstance(tensor, nn.Parameter):
                block.buffer.kind, block.value, all_have_values = "weights", None, False
            elif block.value is None:
                all_have_values = False
        result, plan = self._result_and_plan(facts, args, kwargs, inputs, backward)
        results = tensors_in(result)
        if plan.actions:
            from_host = facts.name == "_to_copy" and blocks[0] is None and not recorder.layers.calls
            self._carry_out(
                plan, facts, results, "inputs" if from_host and not recorder.forced_kind else recorder.kind()
            )
        if not facts.is_cacheable:
            self._note_resizes(inputs)
        if facts.writes or plan.outputs:
            self.values.after(facts, args, kwargs, results, all_have_values)
        if recorder.layers.calls and not backward:
            recorder.layers.after_operator(facts.name, args, inputs, blocks, results)
        elif backward and facts.may_run_in_place and not torch.is_grad_enabled() and called_by_autograd():
            self._offer_in_place(args[0], blocks[0], result)
        return result

    def _result_and_plan(
        self, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[Tensor], backward: bool
    ) -> tuple[Any, Plan]:
        key: list[Any] = [facts.label, backward, *kwargs]
        is_cacheable = facts.is_cacheable and _describe((*args, *kwargs.values()), key, facts.ignores_floats)
        if is_cacheable and (plan := self._plans.get(tuple(key))) and plan.make:
            return plan.make(inputs, {}), plan
        recorder = self.recorder
        kernel = Kernel(recorder.gpu, recorder.options, "backward" if backward else "main", facts.func, args, kwargs)
        result, is_sure = fallbacks.run(self, facts, kernel, args, kwargs)
        plan = kernel.plan(result)
        if is_cacheable and is_sure:
            self._plans[tuple(key)] = plan
        return result, plan

    def _carry_out(self, plan: Plan, facts: Facts, results: list[Tensor], kind: str) -> None:
        recorder, scratches = self.recorder, {}
        line = recorder.user_line()
        for what, slot, size, optional, text in plan.actions:
            if what == ALLOCATE and slot in plan.outputs:
                tensor, position = results[plan.outputs[slot]], len(recorder.events)
                origin = Origin(line, facts.name, tuple(tensor.shape), dtype_name(tensor.dtype))
                recorder.allocate(buffer := Buffer(size, kind, False, recorder.stream, origin))
                recorder.track(tensor.untyped_storage(), buffer, position)
            elif what == ALLOCATE:
                scratches[slot] = Buffer(size, "workspace", optional, recorder.stream, Origin(line, facts.name))
                recorder.allocate(scratches[slot])
                recorder.layers.workspace(size)
            elif what == FREE:
                recorder.free(scratches.pop(slot))
            elif what == KEEP:
                recorder.keep(f"{text} on stream {recorder.stream}" if recorder.stream else text, size)
            elif what == LIBRARY:
                recorder.use_library(text)
            else:
                recorder.assume(text) if what == ASSUME else recorder.warn(text)

    def _note_resizes(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if (block := self.recorder.block_of(tensor)) and block.buffer.size != tensor.untyped_storage().nbytes():
                self.recorder.resized(block, tensor.untyped_storage().nbytes())

    def _offer_in_place(self, old: Tensor, donor: Block | None, new: Tensor) -> None:
        """Autograd adds a gradient into the earlier one if nothing else holds that, but never under a dispatch mode."""
        heir = self.recorder.block_of(new)
        if (
            donor
            and heir
            and donor.buffer.size == heir.buffer.size
            and old.shape == new.shape
            and old.dtype == new.dtype
            and old._base is None  # a view's base holds the storage too
        ):
            self.recorder.may_inherit(heir, donor)


def _describe(items: Sequence[Any], key: list[Any], ignores_floats: bool) -> bool:
    """Adds what decides a call's results to the key. Returns False if something else may, such as a CPU tensor."""
    for item in items:
        if isinstance(item, Tensor):
            if item.layout != torch.strided or (not item.is_meta and item.dim()):
                return False
            key += item.shape, item.stride(), item.dtype, item.is_meta
        elif isinstance(item, list | tuple):
            key.append(len(item))
            if not _describe(item, key, ignores_floats):
                return False
        elif type(item) is float and ignores_floats:
            key.append(float)
        else:
            key += type(item), item
    return True
