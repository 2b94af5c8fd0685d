"""Wraps a model for --parallel. Call these inside `as_rank_zero`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn

from memest.options import Options

_COMPUTE_DTYPES = {"amp-bf16": torch.bfloat16, "amp-fp16": torch.float16}


def replicate(model: nn.Module, options: Options, find_unused_parameters: bool = False) -> nn.Module:
    _join(options)
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=find_unused_parameters)


def shard(model: nn.Module, blocks: Sequence[nn.Module], options: Options) -> None:
    """Takes a model that is not on the GPU yet, since no GPU may have room for all of it.

    Each block is gathered on its own, and the rest of the model as one more. Mixed precision is FSDP's own, with
    gradients reduced in fp32, and takes the place of autocast.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    _join(options)
    compute = _COMPUTE_DTYPES.get(str(options.precision))
    policy = MixedPrecisionPolicy(compute, torch.float32 if compute else None)
    for part in (*blocks, model):
        fully_shard(part, mp_policy=policy)
    model.to_empty(device="cuda")


def _join(options: Options) -> None:
    if not dist.is_initialized():
        dist.init_process_group("nccl", rank=0, world_size=options.devices)
