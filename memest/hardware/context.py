"""What a process holds on the GPU outside PyTorch's allocator: the CUDA context and the libraries' handles.

Measured by calibration/context.py on an H100 80GB HBM3 with driver 580, torch 2.11.0+cu130 and cuDNN 9.19. For other
cards, the figure follows public out-of-memory messages, which calibration/reported_contexts.csv lists.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from memest.hardware.gpu import Gpu
from memest.units import MIB

# Together these give the H100's measured 614 MiB, which includes the kernels of a step.
_FIXED = 86 * MIB
_PER_THREAD = 2048  # for every thread that the card can hold at once; half of it is the thread's stack
_H100_THREADS = 132 * 2048

# A library takes a handle for each host thread that uses it. cuBLAS's is twice its own workspace on the H100, and
# that workspace is 32 MiB from Hopper on and 4 MiB before.
_HANDLES = {"cudnn": 8 * MIB, "cublas": 64 * MIB, "cusolver": 96 * MIB, "cufft": 8 * MIB}
_HANDLES_BEFORE_HOPPER = _HANDLES | {"cublas": 8 * MIB}

# The operators that load another library, as calibration/operator_contexts.py measures them. cuBLAS factors a batch of
# matrices into LU form itself.
_FOURIER = re.compile(r"_fft_\w+")
_BY_LU = re.compile(r"_?linalg_(inv|solve|det|slogdet|lu|lu_factor)(_ex)?")
_BY_SOLVER = re.compile(r"_?linalg_(cholesky_ex|qr|svd|eigh|eig|eigvals|lstsq)")


def library_of(operator: str, is_batched: bool) -> str | None:
    """The library other than cuBLAS and cuDNN that an operator takes a handle of, if any."""
    if _BY_SOLVER.fullmatch(operator) or (_BY_LU.fullmatch(operator) and not is_batched):
        return "cusolver"
    return "cufft" if _FOURIER.fullmatch(operator) else None


def resident_threads(gpu: Gpu) -> int:
    """The H100's count stands in where the card's is unknown."""
    if gpu.multiprocessors is None:
        return _H100_THREADS
    if gpu.capability == (7, 5):
        return gpu.multiprocessors * 1024
    return gpu.multiprocessors * (1536 if (8, 0) < gpu.capability < (9, 0) or gpu.capability >= (11, 0) else 2048)


def context_bytes(gpu: Gpu, handles: Iterable[str], cublas_workspace: int | None = None) -> int:
    """`cublas_workspace` is what CUBLAS_WORKSPACE_CONFIG asks for. Each cuBLAS handle then takes that much."""
    sizes = _HANDLES if gpu.capability >= (9, 0) else _HANDLES_BEFORE_HOPPER
    if cublas_workspace is not None:
        sizes = sizes | {"cublas": cublas_workspace}
    return _FIXED + resident_threads(gpu) * _PER_THREAD + sum(sizes[library] for library in handles)
