"""The two places where a script can run: the pretend device, and a real GPU."""

from __future__ import annotations

import os
import re
from contextlib import ExitStack
from typing import Any

import torch

from memest.errors import MeasureError
from memest.from_torch.command.messages import Order, ScriptReading
from memest.from_torch.command.programs import failing_line
from memest.from_torch.gpu.device.device import is_host_weight
from memest.from_torch.libraries.distributed.rank_zero import under_torchrun
from memest.from_torch.libraries.install import libraries_for_scripts
from memest.from_torch.libraries.safetensors import save_without_weights
from memest.from_torch.loops.activity import Memory
from memest.from_torch.session import tracing
from memest.hardware.nvml import read_gpus
from memest.patching.patches import Patches
from memest.units import parse_size

_REQUEST = re.compile(r"Tried to allocate ([\d.]+ \w+)")


class PretendDevice:
    def __init__(self, order: Order) -> None:
        self._stack = stack = ExitStack()  # never closed, since the process ends with the last run
        self.recorder = stack.enter_context(tracing(order.gpu, order.options))
        save_without_weights(stack, is_host_weight)
        stack.enter_context(libraries_for_scripts(self.recorder))

    def start(self, order: Order) -> None:
        self.recorder.lines.outermost = None

    def read(self) -> Memory:
        recorder = self.recorder
        return Memory(recorder.live_bytes, len(recorder.blocks), recorder.allocations, recorder.allocated_bytes)

    def position(self) -> int:
        return len(self.recorder.events)


class RealDevice:
    def __init__(self) -> None:
        self._patches = Patches()
        self._peaks = {"allocated_bytes": 0, "reserved_bytes": 0}

    def start(self, order: Order) -> None:
        """Comes before the files are protected, because the driver writes under /proc as it starts."""
        try:
            total = torch.cuda.mem_get_info()[1]
        except (RuntimeError, AssertionError) as error:
            raise MeasureError(f"torch {torch.__version__} can't start CUDA: {str(error).splitlines()[0]}") from None
        if order.cap is not None:
            torch.cuda.set_per_process_memory_fraction(min(max(order.cap, 0) / total, 1.0))
        self._patches.enter_context(under_torchrun(order.options, None))
        for owner in (torch.cuda, torch.cuda.memory):  # the script may reset the peaks for its own logging
            self._patches.wrap(owner, "reset_peak_memory_stats", self._after_noting_peaks)

    def read(self) -> Memory:
        stats = torch.cuda.memory_stats_as_nested_dict()
        sizes, counts = stats["requested_bytes"]["all"], stats["allocation"]["all"]
        return Memory(sizes["current"], counts["current"], counts["allocated"], sizes["allocated"])

    def position(self) -> int:
        return self.read().allocations

    def reading(self, error: BaseException | None) -> ScriptReading:
        self._after_noting_peaks(lambda: None)
        allocated, reserved = self._peaks.values()
        users = [user for gpu in read_gpus().gpus for user in gpu.users]
        held = next((user.used for user in users if user.pid == os.getpid()), None)
        # NVML knows only the present, and the allocator may have given some of its peak back.
        process = held and held - torch.cuda.memory_reserved() + reserved
        if not isinstance(error, torch.OutOfMemoryError):
            return ScriptReading(allocated, reserved, process, f"torch {torch.__version__}")
        asked = _REQUEST.search(str(error))
        requested = parse_size(asked[1], "the request") if asked else None
        return ScriptReading(allocated, reserved, process, f"torch {torch.__version__}", failing_line(error), requested)

    def _after_noting_peaks(self, function: Any, *args: Any, **kwargs: Any) -> None:
        stats = torch.cuda.memory_stats_as_nested_dict()
        self._peaks = {name: max(peak, stats[name]["all"]["peak"]) for name, peak in self._peaks.items()}
        function(*args, **kwargs)
