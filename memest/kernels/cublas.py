"""The workspaces that PyTorch gives cuBLAS and cuBLASLt, after ATen/cuda/CublasHandlePool.cpp."""

from __future__ import annotations

import os
import re
from functools import lru_cache

from memest.kernels.memory import Memory
from memest.units import MIB

_LARGE_WORKSPACE, _SMALL_WORKSPACE, _LT_WORKSPACE = 32 * MIB, 8_519_680, MIB


def configured_workspaces() -> tuple[int | None, int]:
    """The sizes for cuBLAS and cuBLASLt that the environment asks for. The first is None if it asks for none."""
    return _parsed(os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""), os.environ.get("CUBLASLT_WORKSPACE_SIZE", ""))


@lru_cache
def _parsed(config: str, lt_size: str) -> tuple[int | None, int]:
    pairs, lt = re.findall(r":(\d+):(\d+)", config), re.match(r"\d+", lt_size)
    size = sum(int(kibibytes) * int(count) << 10 for kibibytes, count in pairs) if pairs else None
    return size, int(lt[0]) << 10 if lt else _LT_WORKSPACE


def use_cublas(memory: Memory[object], lt: bool = False) -> None:
    """Each thread keeps a workspace from its first matrix product on. `lt`: cuBLASLt runs it, as with a fused bias."""
    version, major = memory.options.torch_version, memory.gpu.capability[0]
    memory.use_library("cublas")
    size, lt_size = configured_workspaces()
    if size is None:
        size = _LARGE_WORKSPACE if major == 9 or (major > 9 and version > (2, 11)) else _SMALL_WORKSPACE
    if version > (2, 14):
        memory.scratch(size)
        return
    memory.keep(f"cublas {memory.thread}", size)
    if lt and version < (2, 14):
        memory.keep(f"cublasLt {memory.thread}", min(lt_size, size))
