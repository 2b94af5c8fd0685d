"""Puts autocast and CUDA's choices of kernel in place, and takes them away again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

from memest.from_torch.gpu.operators.autocast import Autocast
from memest.from_torch.gpu.operators.choices import CHOICES, Target, flatten_parameters, padded_encoder
from memest.from_torch.gpu.operators.choices.flex_attention import flex_attention
from memest.from_torch.gpu.spare_key import Handler, OpOverload, find_operator, intercepting
from memest.hardware.gpu import Gpu
from memest.options import Options
from memest.patching.import_hooks import when_imported
from memest.patching.patches import Patches


@contextmanager
def cuda_dispatch(gpu: Gpu, options: Options, assume: Callable[[str], None]) -> Iterator[None]:
    """On this thread, operators treat the tensors whose `is_cuda` is true as this card and release of PyTorch would."""
    autocast, target = Autocast(options.torch_version), Target(gpu, options.torch_version, assume)
    operators = {name: find_operator(name) for name in {*autocast.policies, *CHOICES}}
    kernels = {operator: _kernel(name, operator, autocast, target) for name, operator in operators.items() if operator}

    def clear_caches(original: Callable[[], None]) -> None:
        original()
        autocast.clear_cache()

    def fuse_flex_attention(module: ModuleType) -> None:
        patches.wrap(module, "flex_attention_hop", partial(flex_attention, target))

    with Patches() as patches, intercepting(kernels):
        patches.enter_context(when_imported("torch.nn.attention.flex_attention", fuse_flex_attention))
        patches.callback(autocast.clear_cache)
        patches.wrap(torch, "clear_autocast_cache", clear_caches)
        patches.wrap(nn.RNNBase, "flatten_parameters", partial(flatten_parameters, target))
        patches.wrap(nn.TransformerEncoder, "forward", partial(padded_encoder, target))
        yield


def _kernel(name: str, operator: OpOverload, autocast: Autocast, target: Target) -> Handler:
    policy, choice = autocast.policies.get(name), CHOICES.get(name)

    def kernel(run: Handler, *args: Any, **kwargs: Any) -> Any:
        if choice and args[0].is_cuda:
            run = partial(choice, target, run)
        if policy and torch.is_autocast_enabled("cuda"):
            return autocast.apply(policy, operator, run, args, kwargs)
        return run(*args, **kwargs)

    return kernel
