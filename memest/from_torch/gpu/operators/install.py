"""Puts autocast and CUDA's choices of kernel in place."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

from memest.from_torch.gpu.operators.autocast import Autocast
from memest.from_torch.gpu.operators.choices.flex_attention import flex_attention
from memest.from_torch.gpu.operators.choices.recurrent import flatten_parameters
from memest.from_torch.gpu.operators.choices.registry import CHOICES, Target
from memest.from_torch.gpu.operators.choices.transformer import padded_encoder
from memest.from_torch.gpu.private import OpOverload
from memest.from_torch.gpu.spare_key import Handler, find_operator, intercepting, on_this_thread
from memest.from_torch.gpu.torch_names import TORCH
from memest.hardware.gpu import Gpu
from memest.options import Options
from memest.patching.patches import TracePatches


def dispatch_as_cuda(patches: TracePatches, gpu: Gpu, options: Options, assume: Callable[[str], None]) -> None:
    """On this thread, operators treat the tensors whose `is_cuda` is true as this card and release of PyTorch would."""
    autocast, target = Autocast(options.torch_version), Target(gpu, options.torch_version, assume)
    operators = {name: find_operator(name) for name in {*autocast.policies, *CHOICES}}
    kernels = {operator: _kernel(name, operator, autocast, target) for name, operator in operators.items() if operator}

    def clear_caches(original: Callable[[], None]) -> None:
        original()
        autocast.clear_cache()

    def fuse_flex_attention(module: ModuleType) -> None:
        patches.wrap(module, "flex_attention_hop", partial(flex_attention, target))

    patches.enter_context(intercepting(kernels))
    patches.hold(on_this_thread)
    TORCH.when_imported(patches, "torch.nn.attention.flex_attention", fuse_flex_attention)
    patches.callback(autocast.clear_cache)
    patches.wrap(torch, "clear_autocast_cache", clear_caches)
    patches.wrap(nn.RNNBase, "flatten_parameters", partial(flatten_parameters, target))
    patches.wrap(nn.TransformerEncoder, "forward", partial(padded_encoder, target))


def _kernel(name: str, operator: OpOverload, autocast: Autocast, target: Target) -> Handler:
    policy, choice = autocast.policies.get(name), CHOICES.get(name)

    def kernel(run: Handler, *args: Any, **kwargs: Any) -> Any:
        if choice and args[0].is_cuda:
            run = partial(choice, target, run)
        if policy and torch.is_autocast_enabled("cuda"):
            return autocast.apply(policy, operator, run, args, kwargs)
        return run(*args, **kwargs)

    return kernel
