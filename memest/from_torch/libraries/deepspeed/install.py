"""Adapts DeepSpeed when something imports it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.libraries.deepspeed.engine import follow_engines
from memest.from_torch.libraries.deepspeed.loops import cut_loops_around_engines
from memest.from_torch.libraries.deepspeed.names import DEEPSPEED
from memest.from_torch.libraries.deepspeed.operators import load_operator
from memest.from_torch.libraries.distributed.offloading import keeps_state_on_the_host
from memest.from_torch.libraries.transformers.zero3 import load_shards_without_weights
from memest.patching.import_hooks import when_imported
from memest.patching.patches import TracePatches


def run_deepspeed(patches: TracePatches, recorder: Recorder) -> None:
    DEEPSPEED.when_imported(patches, "deepspeed", partial(_adapt, patches, recorder), "initialize init_distributed")
    patches.enter_context(when_imported("cpuinfo", lambda module: patches.wrap(module, "get_cpu_info", _cpu_info)))
    cut_loops_around_engines(patches)


def _adapt(patches: TracePatches, recorder: Recorder, deepspeed: ModuleType) -> None:
    DEEPSPEED.check()
    keeps_state_on_the_host("deepspeed.")
    follow_engines(patches, recorder, deepspeed)
    load_shards_without_weights(patches)
    patches.wrap(deepspeed.DeepSpeedEngine, "_get_mp_rank_zero_checkpoint_names", _saved_by_this_rank)
    patches.answer(sys.modules["deepspeed.ops.op_builder.builder"].OpBuilder, "load", load_operator)
    patches.answer(sys.modules["deepspeed.comm.comm"], "mpi_discovery", _as_the_only_rank)
    accelerator = import_module("deepspeed.accelerator.cuda_accelerator").CUDA_Accelerator
    patches.answer(accelerator, "available_memory", _available_memory)
    if "__compatible_ops__" not in vars(deepspeed.ops):  # to read it, as a patch would, makes it try its compilers
        deepspeed.ops.__compatible_ops__ = {}
        patches.callback(delattr, deepspeed.ops, "__compatible_ops__")
    patches.set(deepspeed.ops, "__compatible_ops__", {})


def _saved_by_this_rank(original: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
    """A checkpoint has a file for each rank. In one that this run has saved, its own file stands for the others."""
    names = original(*args, **kwargs)
    saved = [*filter(os.path.exists, names)]
    return saved * len(names) if len(saved) == 1 else names


def _available_memory(accelerator: Any, device_index: int | None = None) -> int:
    """DeepSpeed's own answer where there is no driver. With one, it would ask NVML about this machine's card."""
    return int(accelerator.total_memory(device_index) - accelerator.memory_allocated(device_index))


def _cpu_info(original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """It starts another Python. DeepSpeed's CPU optimizers call it only to warn about some makers' processors."""
    return {} if sys._getframe(2).f_globals.get("__name__", "").startswith("deepspeed.") else original()


def _as_the_only_rank(distributed_port: int = 29500, verbose: bool = True) -> None:
    """What MPI tells a process that no launcher has started."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(distributed_port))
