"""Wraps a model in a DeepSpeed engine with its default settings, for --parallel zero1, zero2 and zero3."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from importlib import import_module
from typing import Any, cast

import torch
from torch import nn

from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.libraries.deepspeed.install import run_deepspeed
from memest.from_torch.libraries.distributed.parallel import join, move_buffers_to_gpu
from memest.from_torch.libraries.namespaces import restored_namespaces
from memest.from_torch.libraries.requirements import require
from memest.notes import Setting
from memest.options import Options
from memest.patching.patches import TracePatches

# It takes the model, a function that makes its optimizer, the weights' dtype and the batch.
MakeEngine = Callable[[nn.Module, Callable[[nn.Module], Any], torch.dtype, int], nn.Module]

# At fp16's default loss scale the first steps overflow, and a real pass would not see the optimizer.
_PRECISIONS: dict[torch.dtype, dict[str, Any]] = {
    torch.bfloat16: {"bf16": {"enabled": True}},
    torch.float16: {"fp16": {"enabled": True, "initial_scale_power": 0}},
}


@contextmanager
def with_deepspeed(options: Options, recorder: Recorder | None) -> Iterator[MakeEngine]:
    """Gives a function that makes an engine, which lasts for the block. Enter it inside `as_rank_zero`."""
    with TracePatches() as patches:
        if recorder:
            run_deepspeed(patches, recorder)
        patches.set(logging.getLogger("DeepSpeed"), "disabled", True)
        with redirect_stdout(sys.stderr):  # its logger keeps the stream that it finds
            deepspeed = require("deepspeed", Setting("parallel", options.parallel))
        _use_cuda(patches, deepspeed)
        # It keeps its process groups in globals, and ZeRO-3 replaces F.linear.
        patches.enter_context(restored_namespaces(lambda name: name.startswith("deepspeed.")))
        yield partial(_make_engine, deepspeed, patches, options)


def _use_cuda(patches: TracePatches, deepspeed: Any) -> None:
    """It may have been imported before the trace, and have found no GPU."""
    cuda = import_module("deepspeed.accelerator.cuda_accelerator").CUDA_Accelerator()
    patches.set(deepspeed.accelerator.real_accelerator, "ds_accelerator", cuda)


def _make_engine(
    deepspeed: Any,
    patches: TracePatches,
    options: Options,
    model: nn.Module,
    make_optimizer: Callable[[nn.Module], Any],
    dtype: torch.dtype,
    batch: int,
) -> nn.Module:
    """Under ZeRO-3 the model is not on the GPU yet, and each weight is sharded as it gets there."""
    join(options)
    config = _config(options, dtype, batch)
    if options.parallel == "zero3":
        for weight in filter(torch.is_floating_point, model.parameters()):
            weight.data = weight.data.to(dtype)  # `initialize` casts adapters too, but only before they are sharded
        deepspeed.zero.Init(module=model, config_dict_or_path=config)
        move_buffers_to_gpu(model)
    optimizer = make_optimizer(model) if options.mode == "train" else None
    engine: Any = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    patches.callback(engine.destroy)
    return cast(nn.Module, engine)


def _config(options: Options, dtype: torch.dtype, batch: int) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": int(str(options.parallel)[-1])}
    if options.offload and options.mode == "train":
        zero["offload_optimizer"] = {"device": "cpu"}
    if options.offload == "all":
        zero["offload_param"] = {"device": "cpu"}
    return {
        "train_micro_batch_size_per_gpu": batch,
        "gradient_accumulation_steps": passes_per_step(options),
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        **_PRECISIONS.get(dtype, {}),
    }


def passes_per_step(options: Options) -> int:
    return 2 if options.accumulate else 1
