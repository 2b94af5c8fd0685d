"""Gives a pipeline's model its weights on the host, in their dtypes, and quantizes them."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from memest.from_torch.gpu.device.device import active_dispatch, active_recorder
from memest.from_torch.libraries.bitsandbytes.quantization import Scheme, quantize
from memest.from_torch.libraries.diffusers import kept_in_fp32, never_quantized
from memest.from_torch.module.copying import without_weights
from memest.from_torch.module.step import labelled
from memest.from_torch.pipeline.blueprint import Model, Role
from memest.options import Options

QUANTIZED_ROLES = (Role.DENOISER, Role.TEXT_ENCODER)


def instantiate(model: Model, dtype: torch.dtype, as_loaded: bool, on_host: bool) -> Any:
    """A module of one's own to change. Its parameters are on the meta device, unless it is traced `on_host`.

    `as_loaded` keeps in fp32 what from_pretrained keeps so. Otherwise all is cast, as by `module.to(dtype)`.
    """
    dispatch, skeleton = active_dispatch(), model.skeleton(dtype)
    dtypes = _dtypes_as_loaded(skeleton, dtype) if as_loaded else {}
    module = without_weights(skeleton) if dispatch else copy.deepcopy(skeleton)
    replaced: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
    for path, old in list(_tensors(module)):
        if old not in replaced:
            new = old.detach().to(dtypes.get(path, dtype)) if old.is_floating_point() else old.detach()
            new = dispatch.host.blank_like(new) if dispatch and on_host and new.is_meta else new
            replaced[old] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
        parent, _, name = path.rpartition(".")
        setattr(module.get_submodule(parent), name, replaced[old])
    return module


def added_by_loader(model: Model, dtype: torch.dtype) -> int:
    """How many more bytes the model has after from_pretrained than if all of it were cast."""
    skeleton = model.skeleton(dtype)
    dtypes = _dtypes_as_loaded(skeleton, dtype)
    return sum(x.numel() * (dtypes[path].itemsize - dtype.itemsize) for path, x in _tensors(skeleton) if path in dtypes)


def _dtypes_as_loaded(skeleton: nn.Module, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Those that may differ from `dtype`. A buffer that is not saved stays as the constructor made it."""
    kept, saved = set(kept_in_fp32(skeleton, dtype)), skeleton.state_dict(keep_vars=True)
    return {
        path: torch.float32 if path in saved else tensor.dtype
        for path, tensor in _tensors(skeleton)
        if tensor.is_floating_point() and (path not in saved or not kept.isdisjoint(path.split(".")))
    }


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


def stored_quantization(model: Model) -> dict[str, Any]:
    stored = model.fields.get("quantization_config")
    return stored if isinstance(stored, dict) else {}


def scheme_for(model: Model, options: Options) -> Scheme | None:
    """None for a model that stays as it is, or that was saved by another library than bitsandbytes."""
    stored = stored_quantization(model)
    if stored.get("load_in_4bit") or stored.get("load_in_8bit"):
        return Scheme.from_fields(stored)
    return (
        Scheme.of(options.quantize, options.precision) if options.quantize and model.role in QUANTIZED_ROLES else None
    )


def load_quantized(model: Model, module: Any, scheme: Scheme) -> None:
    """As from_pretrained does, it leaves the model on the GPU, even in a pipeline that will offload it."""
    scheme = scheme._replace(skipped=(*scheme.skipped, *never_quantized(module)))
    # `quantize` spares the last Linear of a plain module as its head, and diffusers spares none.
    whole = module if model.is_from_transformers else nn.Sequential(module, nn.Linear(1, 1, device="meta"))
    with labelled("weights"):
        quantize(whole, scheme)
        nn.Module.cuda(module)
    for block in recorder.blocks.values() if (recorder := active_recorder()) else ():
        block.value = None  # or offloading would work out the packed weights, and fill this machine's memory
    setattr(module, f"is_loaded_in_{scheme.bits}bit", True)  # peft picks its layers by this
