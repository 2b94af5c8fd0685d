"""This machine's GPUs as NVML reads them, narrowed and numbered as CUDA_VISIBLE_DEVICES says."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, NamedTuple

from memest.hardware.catalogue import match_card
from memest.hardware.gpu import Gpu, GpuUser


class Reading(NamedTuple):
    gpus: tuple[Gpu, ...] = ()
    notes: tuple[str, ...] = ()  # why a card is missing, or why its number is in doubt


class _Device(NamedTuple):
    uuid: str
    parts: list[Gpu]  # the card itself, or its MIG instances; none when it can't be read


_NO_DRIVER = Reading(notes=("No NVIDIA driver was found.",))


def read_gpus() -> Reading:
    if _driver_is_absent():
        return _NO_DRIVER
    # Nothing that NVML raises may end an estimate, and not all of it is an NVMLError: a library that doesn't match
    # the driver has an error of its own, and some WSL2 drivers give names that can't be decoded.
    try:
        import pynvml as nvml

        nvml.nvmlInit()
    except ImportError:
        return Reading(notes=("nvidia-ml-py is not installed.",))
    except Exception as error:
        return _NO_DRIVER if "Library Not Found" in str(error) else Reading(notes=(f"NVML did not start: {error}.",))
    notes: list[str] = []
    devices = [_read_device(nvml, index, notes) for index in range(_ask(nvml, "nvmlDeviceGetCount") or 0)]
    _ask(nvml, "nvmlShutdown")

    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = _visible(devices, wanted)
    if wanted is not None and len(visible) < len(devices):
        notes.append(f"CUDA_VISIBLE_DEVICES={wanted!r} leaves {len(visible)} of {len(devices)} cards visible.")
    if _order_is_in_doubt(devices, wanted):
        notes.append(
            "Cards are numbered as in nvidia-smi, but CUDA puts the fastest of unlike cards first. "
            "Set CUDA_DEVICE_ORDER=PCI_BUS_ID to make the two agree."
        )
    return Reading(tuple(replace(gpu, index=index) for index, gpu in enumerate(visible) if gpu), tuple(notes))


def _driver_is_absent() -> bool:
    """Importing the stock pynvml takes 30 ms, only to look for this library. A drop-in for it may need none."""
    if sys.platform != "linux" or "pynvml" in sys.modules:
        return False
    if not str(getattr(find_spec("pynvml"), "origin", "")).startswith(sys.prefix):
        return False
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return True
    return False


def _ask(nvml: Any, query: str, *arguments: object) -> Any:
    """The answer, or None where this card, driver or user is not given one."""
    try:
        return getattr(nvml, query)(*arguments)
    except Exception:
        return None


def _read_device(nvml: Any, index: int, notes: list[str]) -> _Device:
    try:
        card = nvml.nvmlDeviceGetHandleByIndex(index)
        major, minor = nvml.nvmlDeviceGetCudaComputeCapability(card)
        parts = [_read_gpu(nvml, handle, (major, minor), handle is not card) for handle in _instances(nvml, card)]
        return _Device(_ask(nvml, "nvmlDeviceGetUUID", card) or "", parts)
    except Exception as error:
        notes.append(f"Card {index} can't be read: {error}.")
        return _Device("", [])


def _instances(nvml: Any, card: object) -> list[object]:
    mode = _ask(nvml, "nvmlDeviceGetMigMode", card)
    if not mode or not mode[0]:
        return [card]
    slots = range(nvml.nvmlDeviceGetMaxMigDeviceCount(card))
    handles = [_ask(nvml, "nvmlDeviceGetMigDeviceHandleByIndex", card, slot) for slot in slots]
    return [handle for handle in handles if handle is not None]


def _read_gpu(nvml: Any, handle: object, capability: tuple[int, int], is_slice: bool) -> Gpu:
    # Only version 2 tells the driver's reserve, which CUDA leaves out of its total; drivers before 510 lack it.
    memory = _ask(nvml, "nvmlDeviceGetMemoryInfo", handle, nvml.nvmlMemory_v2)
    memory = memory or nvml.nvmlDeviceGetMemoryInfo(handle)
    name = _ask(nvml, "nvmlDeviceGetName", handle) or "NVIDIA GPU (its name can't be read)"
    return Gpu(
        name=name,
        total=memory.total - getattr(memory, "reserved", 0),
        free=memory.free,
        capability=capability,
        multiprocessors=_multiprocessors(nvml, handle, name, capability, is_slice),
        uuid=_ask(nvml, "nvmlDeviceGetUUID", handle),
        users=_read_users(nvml, handle),
    )


def _multiprocessors(nvml: Any, handle: object, name: str, capability: tuple[int, int], is_slice: bool) -> int | None:
    if is_slice:
        return getattr(_ask(nvml, "nvmlDeviceGetAttributes", handle), "multiprocessorCount", None) or None
    if card := match_card(name):
        return card.multiprocessors
    cores_in_each = (
        192 if capability < (5, 0) else 64 if capability == (6, 0) or (7, 0) <= capability <= (8, 0) else 128
    )
    return (_ask(nvml, "nvmlDeviceGetNumGpuCores", handle) or 0) // cores_in_each or None


def _read_users(nvml: Any, handle: object) -> tuple[GpuUser, ...]:
    queries = ("nvmlDeviceGetComputeRunningProcesses", "nvmlDeviceGetGraphicsRunningProcesses")
    # A process that both computes and draws is in both lists, with its whole memory each time.
    used = {process.pid: process.usedGpuMemory for query in queries for process in _ask(nvml, query, handle) or ()}
    users = [GpuUser(pid, _program(nvml, pid), size) for pid, size in used.items()]
    return tuple(sorted(users, key=lambda user: -(user.used or 0)))


def _program(nvml: Any, pid: int) -> str:
    command = _ask(nvml, "nvmlSystemGetProcessName", pid) or "unknown"  # as for a process outside this container
    return str(re.split(r"[/\\]", command.split(" -")[0])[-1])


def _visible(devices: Sequence[_Device], wanted: str | None) -> list[Gpu | None]:
    """In CUDA's order, with None for a card that can't be read. A card under MIG stands for its first instance."""
    firsts = [device.parts[0] if device.parts else None for device in devices]
    if wanted is None:
        return firsts
    by_uuid = {device.uuid: first for device, first in zip(devices, firsts)}
    by_uuid |= {str(part.uuid): part for device in devices for part in device.parts}
    chosen: list[Gpu | None] = []
    for entry in map(str.strip, wanted.split(",")):
        if entry.startswith(("GPU-", "MIG-")):
            found = [gpu for uuid, gpu in by_uuid.items() if uuid.startswith(entry)]
        else:
            found = [gpu for index, gpu in enumerate(firsts) if entry.isdecimal() and int(entry) == index]
        if len(found) != 1:
            break  # a bad entry ends the list
        if found[0] and found[0] in chosen:
            return []  # a repeated one voids it
        chosen += found
    return chosen


def _order_is_in_doubt(devices: Sequence[_Device], wanted: str | None) -> bool:
    unlike = len({part.name for device in devices for part in device.parts[:1]}) > 1
    by_number = wanted is None or wanted.strip()[:1].isdecimal()
    return unlike and by_number and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
