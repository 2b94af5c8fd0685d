"""The answers of torch.cuda and torch.accelerator, for the chosen card. None of them starts CUDA."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from memest.from_torch.gpu.device.factories import Generator
from memest.from_torch.gpu.private import CUDA_COMMANDS, CUDA_DEVICE_SWITCHES, CUDA_IS_INITIALIZED, tree_map_only
from memest.from_torch.gpu.record.recorder import Recorder
from memest.hardware.context import context_bytes
from memest.notes import Note, Setting, Together
from memest.patching.patches import TracePatches
from memest.timeline.allocator import Allocation
from memest.timeline.events import EMPTY_CACHE, Buffer
from memest.timeline.torch_allocator import torch_allocator
from memest.units import format_size

_DO_NOTHING = (
    "init", "set_device", "set_device_index", "set_device_idx", "synchronize", "manual_seed", "manual_seed_all", "seed",
    "seed_all", "set_rng_state", "set_rng_state_all", "set_sync_debug_mode", "reset_accumulated_memory_stats",
    "empty_host_cache", "ipc_collect", *CUDA_COMMANDS,
)  # fmt: skip
_ZERO = (
    "current_device", "current_device_index", "current_device_idx", "initial_seed", "utilization", "memory_usage",
    "temperature", "power_draw", "clock_rate", "get_sync_debug_mode", *CUDA_DEVICE_SWITCHES,
)  # fmt: skip
_RESETS = ("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached")
_CAPPED = "{} caps PyTorch's memory at {}. The verdict doesn't apply that cap: pass {} to judge the job against it."
_RNG_STATE_BYTES = 16  # a seed and an offset
_CUDNN_VERSION = 91900


class _Statistics:
    """Replays the events so far through the allocator, when the code asks about its memory."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._allocator = recorder, torch_allocator(recorder.options, None)
        self._live: dict[Buffer, Allocation | None] = {}
        self._position = self._peak_allocated = self._peak_reserved = 0

    def read(self, device: Any = None) -> dict[str, int]:
        allocator, events = self._allocator, self._recorder.events
        for allocates, buffer, _, _ in events[self._position :]:
            if allocates:
                self._live[buffer] = allocator.allocate(buffer.size, buffer.stream)
                self._peak_allocated = max(self._peak_allocated, allocator.allocated)
                self._peak_reserved = max(self._peak_reserved, allocator.reserved)
            elif buffer.kind == EMPTY_CACHE:
                allocator.empty_cache()
            elif block := self._live.pop(buffer, None):
                allocator.free(block)  # type: ignore[arg-type]
        self._position = len(events)
        readings = {"reserved_bytes.all.current": allocator.reserved, "reserved_bytes.all.peak": self._peak_reserved}
        for name in ("allocated_bytes", "active_bytes", "requested_bytes"):
            readings |= {f"{name}.all.current": allocator.allocated, f"{name}.all.peak": self._peak_allocated}
        return defaultdict(int, readings)

    def reset_peaks(self, device: Any = None) -> None:
        self.read()
        self._peak_allocated, self._peak_reserved = self._allocator.allocated, self._allocator.reserved

    def free_and_total(self, device: Any = None) -> tuple[int, int]:
        gpu, options = self._recorder.gpu, self._recorder.options
        self._recorder.asked_about_card = True
        context = context_bytes(gpu, (library for library, _ in self._recorder.handles))
        taken = self.read()["reserved_bytes.all.current"] + (context if options.context is None else options.context)
        return max(0, (options.memory or gpu.free) - taken), gpu.total

    def summary(self, device: Any = None, abbreviated: bool = False) -> str:
        return "\n".join(f"{name}: {format_size(size)}" for name, size in self.read().items())


def pretend_cuda(patches: TracePatches, recorder: Recorder) -> None:
    statistics, devices = _Statistics(recorder), recorder.options.devices
    fraction = [1.0]

    def set_fraction(share: float, device: Any = None) -> None:
        fraction[0] = share
        cap = format_size(int(share * recorder.gpu.total))
        cure = Together([Setting("memory", cap.replace(" ", "")), Setting("context", 0)])
        recorder.warn(Note(_CAPPED, recorder.lines.place(), cap, cure))

    def rng_state(device: Any = None) -> torch.Tensor:
        return torch.zeros(_RNG_STATE_BYTES, dtype=torch.uint8, device="cpu")

    answers: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(_DO_NOTHING, _always(None)),
        **dict.fromkeys(_ZERO, _always(0)),
        **dict.fromkeys(_RESETS, statistics.reset_peaks),
        **dict.fromkeys(("is_available", "is_initialized", "can_device_access_peer"), _always(True)),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), statistics.free_and_total),
        "is_current_stream_capturing": _always(False),
        "device_count": _always(devices),
        "current_accelerator": _always(torch.device("cuda")),
        "get_device_name": lambda device=None: _properties(recorder).name,
        "get_device_properties": lambda device=None: _properties(recorder),
        "get_arch_list": lambda: ["sm_{}{}".format(*recorder.gpu.capability)],
        "is_bf16_supported": lambda including_emulation=True: including_emulation or recorder.gpu.capability >= (8, 0),
        "is_tf32_supported": lambda: recorder.gpu.capability >= (8, 0),
        "get_rng_state": rng_state,
        "get_rng_state_all": lambda: [rng_state() for _ in range(devices)],
        "empty_cache": recorder.empty_cache,
        "memory_stats": statistics.read,
        "memory_summary": statistics.summary,
        "memory_snapshot": lambda *_, **__: [],
        "list_gpu_processes": _always("no processes are running"),
        "get_allocator_backend": _always("native"),
        "device_memory_used": lambda device=None: recorder.gpu.total - statistics.free_and_total()[0],
        "set_per_process_memory_fraction": set_fraction,
        "get_per_process_memory_fraction": lambda device=None: fraction[0],
    }
    modules = (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.accelerator, torch.accelerator.memory)
    for module in modules:  # several of them import the same function
        for name, answer in answers.items():
            if hasattr(module, name):  # what a release lacks, nothing can call
                patches.answer(module, name, answer)
    patches.answer(torch.cuda, "get_device_capability", lambda device=None: recorder.gpu.capability)
    patches.set(*CUDA_IS_INITIALIZED, True)  # checkpointing reads this, to save the generator's state
    patches.set(torch.cuda, "default_generators", tuple(Generator("cuda") for _ in range(devices)))
    patches.answer(torch.backends.cuda, "is_built", _always(True))
    patches.wrap(torch.autograd.profiler.profile, "__init__", _profile_cpu_only)
    patches.wrap(torch.nn.DataParallel, "forward", _on_one_gpu)
    for name in ("__enter__", "__exit__"):
        patches.answer(torch.accelerator.device_index, name, _always(None))
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        patches.answer(torch.cuda.nvtx, name, _always(0))
    patches.answer(torch.backends.cudnn, "version", _always(_CUDNN_VERSION))


def _on_one_gpu(original: object, wrapper: torch.nn.DataParallel[Any], *args: Any, **kwargs: Any) -> Any:
    """DataParallel scatters its inputs in C++, even over one GPU."""
    args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cuda, (args, kwargs))
    return wrapper.module(*args, **kwargs)


def _profile_cpu_only(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    kwargs.pop("use_cuda", None)
    original(*args, **{**kwargs, "use_device": None, "use_cpu": True})


def _always(answer: object) -> Callable[..., Any]:
    return lambda *_, **__: answer


# The catalogue doesn't know these, so every card answers as an H100. Libraries read them to choose a fast kernel.
_OTHER_PROPERTIES = {
    "L2_cache_size": 50 * 2**20,
    "clock_rate": 1_980_000,
    "memory_clock_rate": 2_619_000,
    "memory_bus_width": 5120,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_multiprocessor": 228 * 1024,
    "regs_per_multiprocessor": 65536,
    "max_threads_per_block": 1024,
    **dict.fromkeys(("pci_bus_id", "pci_device_id", "pci_domain_id"), 0),
}


def _properties(recorder: Recorder) -> SimpleNamespace:
    gpu, recorder.asked_about_card = recorder.gpu, True
    return SimpleNamespace(
        name=gpu.name,
        total_memory=gpu.total,
        major=gpu.capability[0],
        minor=gpu.capability[1],
        multi_processor_count=gpu.multiprocessors or 132,
        max_threads_per_multi_processor=2048,
        warp_size=32,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName=gpu.name,
        uuid=gpu.uuid or "0",
        **_OTHER_PROPERTIES,
    )
