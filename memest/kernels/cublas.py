"""The workspaces that PyTorch gives cuBLAS and cuBLASLt, after ATen/cuda/CublasHandlePool.cpp."""

from __future__ import annotations

from memest.kernels.memory import Memory
from memest.units import MIB

_LARGE_WORKSPACE, _SMALL_WORKSPACE, _LT_WORKSPACE = 32 * MIB, 8_519_680, MIB


def use_cublas(memory: Memory[object], lt: bool = False) -> None:
    """Each thread keeps a workspace from its first matrix product on. `lt`: cuBLASLt runs it, as with a fused bias."""
    version, major = memory.options.torch_version, memory.gpu.capability[0]
    memory.use_library("cublas")
    size = _LARGE_WORKSPACE if major == 9 or (major > 9 and version > (2, 11)) else _SMALL_WORKSPACE
    if version > (2, 14):
        memory.scratch(size)
        return
    memory.keep(f"cublas {memory.thread}", size)
    if lt and version < (2, 14):
        memory.keep(f"cublasLt {memory.thread}", _LT_WORKSPACE)
