"""Runs the CUDA backend of bitsandbytes with no GPU.

That backend is Python: it allocates with torch, and then calls a native library that allocates nothing. So its own
code runs on the pretend device, and only the native calls are left out.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec, module_from_spec
from typing import Any

import torch

from memest.from_torch.gpu.private import CUDA_RAW_STREAM
from memest.from_torch.gpu.record.recorder import Recorder
from memest.notes import deciding
from memest.patching.library import Library, Names
from memest.patching.patches import Patches, TracePatches
from memest.units import MIB

BITSANDBYTES = Library(
    "bitsandbytes",
    "0.50",
    Names(
        "bitsandbytes",
        """
        _ops.register_kernel autograd._functions cextension.lib functional.CUBLAS_Context.get_context
        functional.GlobalPageManager._instance functional.get_paged functional.lib functional.name2qmap
        """,
    ),
)

Kernel = Callable[..., Any]

# The quantized layers, the optimizers, and the helper through which `functional` hands tensors to native code.
_ENTRY_POINTS = (
    "nn.Linear4bit.__init__ nn.Linear8bitLt.__init__ optim.optimizer.Optimizer8bit.__init__ functional.get_ptr"
)
_HANDLE = {"bitsandbytes": 64 * MIB}  # 8-bit layers make a cuBLAS handle of their own

_NO_OUTLIERS = deciding(
    "8-bit layers are taken to meet no outliers. Those columns are multiplied in 16 bits, and are usually under 1% "
    "of a layer's input.",
    "workspace",
)
_PAGED = deciding(
    "The paged optimizer's state is counted as on the GPU. When memory is short, CUDA moves it to the host, "
    "so the job may run, more slowly, in that much less.",
    "optimizer",
)


class _NoNativeCalls:
    """Stands for the native library. Each of its functions does nothing and reports no error."""

    def __getattr__(self, name: str) -> Kernel:
        return lambda *_: 0


class _Operator:
    """Stands for torch.ops.bitsandbytes.NAME, and runs the CUDA backend's kernel for tensors on the GPU."""

    def __init__(self, name: str, original: Any, kernels: dict[str, Kernel]) -> None:
        self._name, self._original, self._kernels = name, original, kernels

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.default(*args, **kwargs)

    def __getattr__(self, overload: str) -> Any:
        original = getattr(self._original, overload)
        kernel = self._kernels.get(self._name if overload == "default" else f"{self._name}.{overload}")
        return partial(_run, kernel, original) if kernel else original


def _run(kernel: Kernel, original: Kernel, *args: Any, **kwargs: Any) -> Any:
    if not any(isinstance(each, torch.Tensor) and each.is_cuda for each in args):
        return original(*args, **kwargs)
    with torch.no_grad():
        return kernel(*args, **kwargs)


def run_bitsandbytes_without_a_gpu(patches: TracePatches, recorder: Recorder) -> None:
    if not hasattr(*CUDA_RAW_STREAM):  # a CPU build lacks it, and the import reads it
        patches.add(*CUDA_RAW_STREAM, lambda _: 0)
    BITSANDBYTES.when_imported(patches, "bitsandbytes", lambda bnb: _install(bnb, patches, recorder), _ENTRY_POINTS)


def _install(bnb: Any, patches: TracePatches, recorder: Recorder) -> None:
    BITSANDBYTES.check()
    kernels = dict(_cuda_kernels())
    quantize_rows = kernels["int8_vectorwise_quant"]

    def without_outliers(matrix: torch.Tensor, threshold: float = 0.0) -> Any:
        rows, scales, _ = quantize_rows(matrix)
        if not threshold:
            return rows, scales, None
        recorder.assume(_NO_OUTLIERS)
        _ = matrix.abs() >= threshold  # the search for them takes memory all the same
        return rows, scales, torch.empty(0, dtype=torch.int64, device=matrix.device)

    def paged(*shape: int, dtype: torch.dtype = torch.float32, device: Any = "cuda") -> Any:
        recorder.assume(_PAGED)
        state: Any = torch.empty(shape, dtype=dtype, device=device)
        state.is_paged, state.page_deviceid = True, 0
        return state

    kernels["int8_vectorwise_quant"] = without_outliers
    for name in {name.partition(".")[0] for name in kernels}:
        patches.set(torch.ops.bitsandbytes, name, _Operator(name, getattr(torch.ops.bitsandbytes, name), kernels))
    patches.set(bnb.functional, "lib", _NoNativeCalls())
    patches.set(bnb.functional, "get_paged", paged)
    # These keep tensors for the life of the process, which must not be left with pretend ones.
    patches.set(bnb.functional, "name2qmap", {})
    patches.set(bnb.functional.GlobalPageManager, "_instance", None)
    patches.set(bnb.functional.CUBLAS_Context, "get_context", lambda *_: recorder.outside_allocator.update(_HANDLE))
    patches.set(logging.getLogger("bitsandbytes.autograd._functions"), "disabled", True)  # it warns of every cast
    for cached in filter(lambda each: hasattr(each, "cache_clear"), quantize_rows.__globals__.values()):
        cached.cache_clear()  # its choice of kernel depends on the card


@cache
def _cuda_kernels() -> dict[str, Kernel]:
    """Runs a private copy of each backend's module, and collects the kernels that it would register."""
    kernels: dict[str, Kernel] = {}

    def register(operator: str, _device: str) -> Callable[[Kernel], Kernel]:
        def keep(kernel: Kernel) -> Kernel:
            kernels[operator.removeprefix("bitsandbytes::")] = kernel
            return kernel

        return keep

    with Patches() as patches:
        patches.set(sys.modules["bitsandbytes._ops"], "register_kernel", register)
        patches.set(sys.modules["bitsandbytes.cextension"], "lib", _NoNativeCalls())
        patches.set(*CUDA_RAW_STREAM, lambda _: 0)
        for module in ("bitsandbytes.backends.default.ops", "bitsandbytes.backends.cuda.ops"):
            if not (spec := find_spec(module)) or not spec.loader:
                raise BITSANDBYTES.lacks(module)
            spec.loader.exec_module(module_from_spec(spec))
    if "int8_vectorwise_quant" not in kernels:
        raise BITSANDBYTES.lacks("a CUDA kernel for int8_vectorwise_quant")
    return kernels
