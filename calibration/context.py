"""Measures what a process holds outside PyTorch's allocator, for memest/hardware/context.py.

python -m calibration.context
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable

import pynvml
import torch
from torch.nn import functional as F

STACK_LIMIT = 0  # CU_LIMIT_STACK_SIZE


def outside_the_allocator() -> int:
    torch.cuda.synchronize()
    users = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    return int(next(user.usedGpuMemory for user in users if user.pid == os.getpid())) - torch.cuda.memory_reserved()


def main() -> None:
    pynvml.nvmlInit()
    x, card = torch.randn(64, 64, 8, 8, device="cuda", requires_grad=True), torch.cuda.get_device_properties(0)
    threads = card.multi_processor_count * card.max_threads_per_multi_processor
    print(f"{card.name}, {threads} resident threads, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    x.relu().sum().backward()
    print(f"context after the first kernels: {(held := outside_the_allocator()) >> 20} MiB")
    matrix, driver, stack = x.flatten(1), ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t()
    driver.cuCtxGetLimit(ctypes.byref(stack), STACK_LIMIT)
    stages: dict[str, Callable[[], object]] = {
        "cuDNN, main thread": lambda: F.conv2d(x, x, padding=4),
        "cuDNN, backward thread": lambda: F.conv2d(x, x, padding=4).sum().backward(),
        "cuBLAS, main thread": lambda: matrix @ matrix.T,
        "cuBLAS, backward thread": lambda: (matrix @ matrix.T).sum().backward(),
        f"doubling each thread's stack of {stack.value} bytes": lambda: driver.cuCtxSetLimit(
            STACK_LIMIT, ctypes.c_size_t(2 * stack.value)
        ),
    }
    for name, stage in stages.items():
        stage()
        before, held = held, outside_the_allocator()
        print(f"{name}: {(held - before) >> 20} MiB more")


if __name__ == "__main__":
    main()
