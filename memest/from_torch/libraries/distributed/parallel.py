"""Wraps a model for --parallel. Call these inside `as_rank_zero`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import nn

from memest.from_torch.libraries.distributed.variables import of_first_rank
from memest.options import Options

GPUS_PER_MACHINE = 8  # as in nearly every server for training

_COMPUTE_DTYPES = {"amp-bf16": torch.bfloat16, "amp-fp16": torch.float16}


def replicate(model: nn.Module, options: Options, find_unused_parameters: bool = False) -> nn.Module:
    join(options)
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=find_unused_parameters)


def shard(model: nn.Module, blocks: Sequence[nn.Module], options: Options) -> None:
    """Takes a model that is not on the GPU yet, since no GPU may have room for all of it.

    Each block is gathered on its own, and the rest of the model as one more. Mixed precision is FSDP's own, with
    gradients reduced in fp32, and takes the place of autocast.
    """
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
    from torch.distributed.tensor import DTensor

    join(options)
    compute = _COMPUTE_DTYPES.get(str(options.precision))
    policy = MixedPrecisionPolicy(compute, torch.float32 if compute else None)
    offloading = CPUOffloadPolicy() if options.offload else OffloadPolicy()
    # `to_empty` would take an offloaded shard back to the GPU, and drop a quantized weight's scales.
    moves_each_part = bool(options.offload or options.quantize)
    for part in (*blocks, model):
        if moves_each_part:
            _move_to_gpu(each for each in part.parameters() if not isinstance(each, DTensor))
        fully_shard(part, mp_policy=policy, offload_policy=offloading)
    if moves_each_part:
        move_buffers_to_gpu(model)
    else:
        model.to_empty(device="cuda")


def move_buffers_to_gpu(model: nn.Module) -> None:
    _move_to_gpu(model.buffers())


def _move_to_gpu(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        tensor.data = tensor.data.cuda()


def machine_of(options: Options) -> dict[str, str]:
    """The variables that a launcher would set. They also say how many processes share the host's memory."""
    world = dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(options.devices))
    return of_first_rank(min(options.devices, GPUS_PER_MACHINE)) | world


def join(options: Options) -> None:
    if not dist.is_initialized():
        dist.init_process_group("nccl", rank=0, world_size=options.devices)
