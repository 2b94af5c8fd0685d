"""The settings of the process that traced code may change, put back afterwards."""

from __future__ import annotations

import gc
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from memest.from_torch.gpu.private import default_device


def _settings() -> list[tuple[Callable[[], Any], Callable[[Any], object]]]:
    """How to read each setting, and how to write it."""
    cuda: Any = torch.backends.cuda
    cudnn: Any = torch.backends.cudnn
    attributes = [(cudnn, "enabled"), (cudnn, "benchmark"), (cudnn, "deterministic")]
    attributes += [(owner, "fp32_precision") for owner in (cuda.matmul, cudnn.conv, cudnn.rnn)]
    attention = ("flash", "mem_efficient", "math", "cudnn")
    return [
        (random.getstate, random.setstate),
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.get_default_dtype, torch.set_default_dtype),
        (default_device, torch.set_default_device),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        (partial(torch.is_autocast_enabled, "cuda"), partial(torch.set_autocast_enabled, "cuda")),
        *((partial(getattr, *each), partial(setattr, *each)) for each in attributes),
        (partial(_older_flag, torch.get_float32_matmul_precision), torch.set_float32_matmul_precision),
        (partial(_older_flag, lambda: cudnn.allow_tf32), partial(setattr, cudnn, "allow_tf32")),
        *((getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp")) for name in attention),
    ]


def _older_flag(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except RuntimeError:  # it was set through `fp32_precision`, which is put back on its own
        return None


@contextmanager
def restored() -> Iterator[None]:
    """Random numbers start from a fixed seed inside, so the same code gives the same estimate each time."""
    with ExitStack() as undo:
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(np.random.set_state, np.random.get_state())
        for read, write in _settings():
            undo.callback(_write_back, read, write, read())
        if not gc.get_freeze_count():  # a trace makes many objects, and each full collection would visit the libraries'
            gc.freeze()
            undo.callback(gc.unfreeze)
        seed_generators()
        yield


def seed_generators() -> None:
    for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed(0)


def _write_back(read: Callable[[], Any], write: Callable[[Any], object], value: object) -> None:
    if read() != value and (value is not None or write is torch.set_default_device):
        write(value)
