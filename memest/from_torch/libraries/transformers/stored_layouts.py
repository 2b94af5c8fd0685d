"""The tensors that a checkpoint holds for a model's weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_MXFP4_GROUP = 32  # values that share a scale, two to a byte


def as_stored(model: Any, weights: Mapping[str, Tensor], quantizer: Any) -> dict[str, Tensor]:
    """Undoes what the loader will do to them. All are on the meta device."""
    from transformers.core_model_loading import revert_weight_conversion

    settings: Any = quantizer.quantization_config if quantizer and quantizer.pre_quantized else None
    method, dequantizes = getattr(settings, "quant_method", None), getattr(settings, "dequantize", False)
    stored: dict[str, Tensor] = {}
    for name, weight in weights.items():
        if method == "mxfp4" and _is_packed(model, name, quantizer, linear=False):
            stored |= _in_mxfp4(name, weight)
        elif method == "fp8" and dequantizes and _is_packed(model, name, quantizer, linear=True):
            stored |= _in_fp8(name, weight, settings.weight_block_size)
        else:
            stored[name] = weight
    return dict(revert_weight_conversion(model, stored))


def _is_packed(model: Any, name: str, quantizer: Any, linear: bool) -> bool:
    """The quantizers choose by the same tests, where they keep the weights packed."""
    from transformers.quantizers.quantizers_utils import should_convert_module

    path = name.rpartition(".")[0]
    is_experts = path.endswith(".experts") and name.endswith("_proj")
    is_linear = linear and name.endswith(".weight") and type(model.get_submodule(path)) is nn.Linear
    return (is_experts or is_linear) and bool(should_convert_module(path, quantizer.modules_to_not_convert))


def _in_fp8(name: str, weight: Tensor, block: tuple[int, int] | None) -> Iterator[tuple[str, Tensor]]:
    """One byte a value, and an fp32 scale for each block. Experts' gate and up halves have one each at least."""
    *experts, rows, columns = weight.shape
    grid = (-(-rows // block[0]), -(-columns // block[1])) if block else (1, 1)
    grid = (max(grid[0], 2) if experts else grid[0], grid[1])
    yield name, weight.new_empty(weight.shape, dtype=torch.float8_e4m3fn)
    yield f"{name}_scale_inv", weight.new_empty((*experts, *grid), dtype=torch.float32)


def _in_mxfp4(name: str, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
    """`weight` is (experts, inputs, outputs) in a model that gets them unpacked, and else has a row for each output."""
    is_packed = weight.dtype == torch.uint8
    outputs, inputs = (weight.shape[1], 2 * weight.shape[2:].numel()) if is_packed else weight.shape[:0:-1]
    groups = len(weight), outputs, inputs // _MXFP4_GROUP
    yield f"{name}_blocks", weight.new_empty((*groups, _MXFP4_GROUP // 2), dtype=torch.uint8)
    yield f"{name}_scales", weight.new_empty(groups, dtype=torch.uint8)
