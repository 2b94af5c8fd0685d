"""What cuBLAS and cuDNN hold for each thread: a workspace in the allocator, and a handle in the context."""

from __future__ import annotations

from memest.from_onnx.pytorch.device import Device
from memest.units import MIB

# From ATen/cuda/CublasHandlePool.cpp.
_LARGE_WORKSPACE, _SMALL_WORKSPACE, _LT_WORKSPACE = 32 * MIB, 8_519_680, MIB


def _thread(device: Device) -> str:
    """Backward runs on a thread of its own, which gets its own handles."""
    return "backward" if device.phase == "backward" else "main"


def use_cudnn(device: Device) -> None:
    device.handles.add(("cudnn", _thread(device)))


def use_cublas_handle(device: Device) -> None:
    """cuDNN's RNN has a cuBLAS handle of its own, which takes no workspace from PyTorch."""
    device.handles.add(("cublas", _thread(device)))


def use_cublas(device: Device, lt: bool = False) -> None:
    """`lt`: cuBLASLt runs the call, as for a product with a fused bias."""
    thread, version, major = _thread(device), device.options.torch_version, device.gpu.capability[0]
    use_cublas_handle(device)
    size = _LARGE_WORKSPACE if major == 9 or (major > 9 and version > (2, 11)) else _SMALL_WORKSPACE
    if version > (2, 14):
        device.scratch(size)
        return
    device.keep(f"cublas {thread}", size)
    if lt and version < (2, 14):
        device.keep(f"cublasLt {thread}", _LT_WORKSPACE)
