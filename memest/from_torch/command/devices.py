"""The two places where a script can run: the pretend device, and a real GPU."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

from memest.from_torch import real_gpu
from memest.from_torch.command.card_runs import ABOUT_MEMORY
from memest.from_torch.command.failures import failing_line
from memest.from_torch.command.messages import Order, ScriptReading
from memest.from_torch.command.out_of_memory import OutOfMemory
from memest.from_torch.command.ranks import VISIBLE, Gpus
from memest.from_torch.gpu.compiler.frames import CompiledFrames, Convert, hide_from_dynamo
from memest.from_torch.gpu.device.cuda_api import pretend_device_count
from memest.from_torch.gpu.device.device import is_host_weight
from memest.from_torch.gpu.values.values import Grade, View
from memest.from_torch.libraries.deepspeed.loops import cut_loops_around_engines
from memest.from_torch.libraries.distributed.rank_zero import under_torchrun
from memest.from_torch.libraries.install import libraries_for_scripts
from memest.from_torch.libraries.safetensors import save_without_weights
from memest.from_torch.loops.activity import Memory
from memest.from_torch.session import tracing
from memest.patching.patches import Patches, TracePatches


def _start_autograd_without_gpus() -> None:
    """It starts a thread for each real GPU, once, and then refuses to run in a fork. A script may unhide them later."""
    with patch.dict(os.environ, {VISIBLE: ""}):
        torch.autograd.backward(torch.ones((), requires_grad=True))


class PretendDevice:
    def __init__(self, order: Order) -> None:
        _start_autograd_without_gpus()
        self._stack = stack = ExitStack()  # never closed, since the process ends with the last run
        self.recorder = stack.enter_context(tracing(order.gpu, order.options))
        save_without_weights(stack, is_host_weight)
        stack.enter_context(libraries_for_scripts(self.recorder))

    def start(self, order: Order) -> None:
        recorder = self.recorder
        recorder.lines.outermost, recorder.gpu = None, order.gpu
        of_this_run = {name: getattr(order.options, name) for name in (*ABOUT_MEMORY, "skips_compiling")}
        recorder.options = replace(recorder.options, **of_this_run)
        recorder.allocator_setup.restart()  # libraries were loaded ahead of the script, which may set the variables
        if order.raises_out_of_memory:
            OutOfMemory(recorder)

    def given(self, gpus: Gpus, variables: Mapping[str, str]) -> Mapping[str, str]:
        """Takes the GPUs that a command gives the process. Returns those of its variables that are to be set."""
        options = self.recorder.options
        if gpus.ranks:
            self.recorder.options = replace(options, devices=gpus.ranks, given=options.given | {"devices"})
        pretend_device_count(self._stack.enter_context(TracePatches()), gpus.visible)
        return variables

    def read(self) -> Memory:
        recorder = self.recorder
        return Memory(recorder.allocations, recorder.allocated_bytes, recorder.selections)

    def position(self) -> int:
        return len(self.recorder.events)

    def recompiled_at(self) -> int:
        return self.recorder.recompiled_at

    def number_in(self, tensor: torch.Tensor) -> float | None:
        block = self.recorder.block_of(tensor)
        if block is None or block.value is None or block.value.grade != Grade.KNOWN:
            return None
        return View.of(tensor, block.value, block.buffer.size).read().item()

    def branch_at(self, path: str, line: int, column: int) -> range | None:
        return self.recorder.readings.branch_at(path, line, column)


class RealDevice:
    recorder = None

    def __init__(self) -> None:
        self._patches = Patches()
        self._allocated = self._reserved = 0
        self._read, self._recompiled_at = Memory(0, 0), -1
        self._frames = CompiledFrames()

    def start(self, order: Order) -> None:
        real_gpu.start_cuda(order.cap)
        hide_from_dynamo(self._patches, self._compile)
        self._patches.enter_context(under_torchrun(order.options, None))
        cut_loops_around_engines(self._patches.enter_context(TracePatches()))
        for owner in (torch.cuda, torch.cuda.memory):  # the script may reset the peaks for its own logging
            self._patches.wrap(owner, "reset_peak_memory_stats", self._reset_peaks)

    def given(self, gpus: Gpus, variables: Mapping[str, str]) -> Mapping[str, str]:
        """The run stays on the card that it is measured on."""
        return {name: value for name, value in variables.items() if name != VISIBLE}

    def read(self) -> Memory:
        if stats := torch.cuda.memory_stats_as_nested_dict():  # a loader's worker is a fork, and has none
            self._read = Memory(stats["allocation"]["all"]["allocated"], stats["requested_bytes"]["all"]["allocated"])
        return self._read

    def position(self) -> int:
        return self.read().allocations

    def recompiled_at(self) -> int:
        return self._recompiled_at

    def number_in(self, tensor: torch.Tensor) -> float | None:
        return tensor.item()

    def branch_at(self, path: str, line: int, column: int) -> range | None:
        return None

    def reading(self, error: BaseException | None) -> ScriptReading:
        self._note_peaks()
        figures = self._allocated, self._reserved, real_gpu.process_peak(self._reserved), real_gpu.VERSIONS
        if error is not None and real_gpu.is_out_of_memory(error):
            return ScriptReading(*figures, failing_line(error), real_gpu.refused_bytes(error))
        return ScriptReading(*figures)

    def _compile(self, frame: Any, convert: Convert) -> Any:
        _, is_again = self._frames.note(frame)
        if is_again:
            self._recompiled_at = self.position()
        return convert()

    def _reset_peaks(self, reset: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._note_peaks()
        reset(*args, **kwargs)

    def _note_peaks(self) -> None:
        allocated, reserved, _ = real_gpu.read_peaks()
        self._allocated, self._reserved = max(self._allocated, allocated), max(self._reserved, reserved)
