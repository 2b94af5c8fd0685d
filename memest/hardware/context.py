"""What a process holds on the GPU outside PyTorch's allocator: the CUDA context and the libraries' handles.

Measured by calibration/context.py on an H100 80GB HBM3 with driver 580, torch 2.11.0+cu130 and cuDNN 9.19.
"""

from __future__ import annotations

from collections.abc import Iterable

from memest.hardware.gpu import Gpu
from memest.units import MIB

_REFERENCE_CONTEXT = 614 * MIB  # with the kernels of a step, and the 2 MiB that each library takes once
_REFERENCE_THREADS = 132 * 2048
_STACK_PER_THREAD = 1024  # the driver sets this aside for every thread that the card can hold at once
_HANDLES = {"cudnn": 8 * MIB, "cublas": 64 * MIB}  # for each host thread that uses the library


def resident_threads(gpu: Gpu) -> int:
    """The H100's count, the largest, stands in where the card's is unknown."""
    if gpu.multiprocessors is None:
        return _REFERENCE_THREADS
    if gpu.capability == (7, 5):
        return gpu.multiprocessors * 1024
    return gpu.multiprocessors * (1536 if (8, 0) < gpu.capability < (9, 0) or gpu.capability >= (11, 0) else 2048)


def context_bytes(gpu: Gpu, handles: Iterable[str]) -> int:
    stacks = (resident_threads(gpu) - _REFERENCE_THREADS) * _STACK_PER_THREAD
    return _REFERENCE_CONTEXT + stacks + sum(_HANDLES[library] for library in handles)
