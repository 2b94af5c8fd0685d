"""Starts a real GPU and reads its memory, for the real pass of a script, a module or a file."""

from __future__ import annotations

import re
from typing import NamedTuple

import torch

from memest.errors import MeasureError
from memest.hardware.own_process import process_bytes
from memest.units import parse_size

VERSIONS = f"torch {torch.__version__}"

# cuBLAS and cuDNN allocate outside torch, and have their own words for a full device.
_OUT_OF_MEMORY = re.compile(r"out of memory|ALLOC(ATION)?_FAILED")
_REQUEST = re.compile(r"Tried to allocate ([\d.]+ \w+)")


class Peaks(NamedTuple):
    """The allocator's figures since its statistics were last reset."""

    allocated: int
    reserved: int
    requests: int


def start_cuda(cap: int | None) -> None:
    """`cap` is the most that the allocator may reserve. The driver writes under /proc as it starts."""
    if torch.version.cuda is None:
        raise MeasureError(
            f"The installed {VERSIONS} has no CUDA. Install a build with it: https://pytorch.org/get-started/locally/"
        )
    try:
        total = torch.cuda.mem_get_info()[1]
    except RuntimeError as error:
        raise MeasureError(
            f"{VERSIONS} can't start CUDA {torch.version.cuda}: {first_line(error)}. "
            "Check with nvidia-smi that the card has memory free and that the driver supports this CUDA."
        ) from error
    if cap is not None:
        torch.cuda.set_per_process_memory_fraction(min(max(cap, 0) / total, 1.0))


def read_peaks() -> Peaks:
    stats = torch.cuda.memory_stats_as_nested_dict()
    allocated, reserved = (stats[name]["all"]["peak"] for name in ("allocated_bytes", "reserved_bytes"))
    return Peaks(allocated, reserved, stats["allocation"]["all"]["allocated"])


def read_and_reset_peaks() -> Peaks:
    peaks = read_peaks()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    return peaks


def process_peak(reserved: int) -> int | None:
    """NVML knows only the present, and the allocator may have given back some of its peak, `reserved`."""
    held = process_bytes()
    return held and held - torch.cuda.memory_reserved() + reserved


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def refused_bytes(error: BaseException) -> int | None:
    """The size of the request that failed, as PyTorch's message rounds it."""
    asked = _REQUEST.search(str(error))
    return parse_size(asked[1], "the request") if asked else None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
