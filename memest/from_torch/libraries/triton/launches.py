"""Skips the launches of Triton kernels. A kernel can't allocate, so only what it writes is lost."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from math import prod
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor

from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.gpu.record.source_lines import PLUMBING_PACKAGES
from memest.from_torch.gpu.tensors import is_parameter
from memest.from_torch.gpu.values.skipped_kernels import forget_contents, note_written
from memest.from_torch.libraries.liger import bound_tiles_of_experts
from memest.from_torch.libraries.triton.driver import pretend_driver
from memest.from_torch.libraries.triton.names import TRITON
from memest.from_torch.libraries.triton.operators import run_inside_triton_operators
from memest.from_torch.libraries.triton.source import Effects, KernelSources
from memest.from_torch.libraries.triton.tuning import benchmark_briefly, tune_without_timing
from memest.patching.patches import TracePatches

PLUMBING_PACKAGES.add("triton")

_DESCRIPTOR_BYTES = 128  # of a CUtensorMap, which is also its alignment
_HAS_DESCRIPTORS = (9, 0)  # earlier cards have none, and the compiler turns them into plain pointers
_DEFAULT_STAGES = 3


def skip_triton_kernels(patches: TracePatches, recorder: Recorder) -> None:
    def patch(runtime: ModuleType) -> None:
        TRITON.check("triton.runtime", "triton.runtime._allocation", "triton.backends.nvidia.driver")
        patches.answer(runtime.JITFunction, "run", _Launcher(recorder).run)
        pretend_driver(patches, runtime)
        tune_without_timing(patches, runtime)
        TRITON.when_imported(patches, "triton.testing", partial(benchmark_briefly, patches, runtime))

    TRITON.when_imported(patches, "triton.runtime", patch, needed_by="KernelInterface.__getitem__")
    run_inside_triton_operators(patches, recorder)
    bound_tiles_of_experts(patches)


class _Launcher:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._sources = recorder, KernelSources()

    def run(self, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> _Compiled:
        if not warmup:
            for hook in kernel.pre_run_hooks:
                hook(*args, **kwargs)
            defaults = {each.name: each.default for each in kernel.params if each.has_default}
            arguments = defaults | dict(zip(kernel.arg_names, args)) | kwargs
            effects = self._sources.effects_of(kernel)
            self._take_scratch(effects, grid, arguments)
            self._touch(f"the Triton kernel {kernel.fn.__name__}", effects, arguments)
        return _Compiled(partial(self.run, kernel, warmup=False))

    def _touch(self, name: str, effects: Effects, arguments: dict[str, Any]) -> None:
        recorder = self._recorder
        recorder.note_kernel(name)
        for parameter, argument in arguments.items():
            for tensor in _tensors(argument):
                if block := recorder.block_of(tensor):
                    block.buffer.is_used = True
                    if is_parameter(tensor):
                        block.buffer.kind = "weights"
                if parameter in effects.written:
                    note_written(recorder, tensor, name)
        if effects.follows_addresses:
            for block in [each for each in recorder.blocks.values() if each.address and each.value]:
                forget_contents(block, name)

    def _take_scratch(self, effects: Effects, grid: Any, arguments: dict[str, Any]) -> None:
        """Each program keeps the descriptors that it makes in memory from the function given to `set_allocator`.

        A pipelined loop keeps one for each stage. Both sides of a branch count, so this is an upper bound.
        """
        stages = max(arguments.get("num_stages") or _DEFAULT_STAGES, 1)
        descriptors = effects.descriptors + stages * effects.descriptors_in_loops
        if not descriptors or self._recorder.gpu.capability < _HAS_DESCRIPTORS:
            return
        allocation = import_module("triton.runtime._allocation")
        if not isinstance(allocator := allocation._allocator.get(), allocation.NullAllocator):
            programs = prod(grid(arguments) if callable(grid) else grid) * (arguments.get("num_ctas") or 1)
            with self._recorder.labelled("workspace"):
                allocator(int(programs) * descriptors * _DESCRIPTOR_BYTES, _DESCRIPTOR_BYTES, self._recorder.stream)


def _tensors(argument: Any) -> Iterator[Tensor]:
    """A descriptor from the host, and the result of `triton.reinterpret`, hold their tensor as `base`."""
    if isinstance(argument, Tensor):
        yield argument
    elif isinstance(argument, tuple | list):
        for each in argument:
            yield from _tensors(each)
    elif isinstance(base := getattr(argument, "base", None), Tensor):
        yield base


class _Compiled:
    """What a launch or `warmup` returns. Code sizes a persistent kernel's grid by it, so it takes next to nothing."""

    n_regs, n_spills = 1, 0

    def __init__(self, launch: Callable[..., Any]) -> None:
        self._launch, self.metadata = launch, SimpleNamespace(shared=1)

    def _init_handles(self) -> None:
        """The real one loads the kernel, to learn how many registers it takes."""

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return partial(self._launch, grid=grid)
