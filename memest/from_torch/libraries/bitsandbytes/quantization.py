"""Replaces a model's Linear layers with those of bitsandbytes, as transformers does when it loads a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from memest.errors import OptionError
from memest.from_torch.gpu.device.device import active_recorder
from memest.from_torch.libraries.linear_layers import all_but_the_head, is_conv1d
from memest.from_torch.libraries.requirements import require
from memest.notes import Note, Setting
from memest.units import format_size

_OUTLIER_THRESHOLD = 6.0  # the default of BitsAndBytesConfig


class Scheme(NamedTuple):
    """By default QLoRA's: NF4 with double quantization."""

    bits: int
    compute_dtype: torch.dtype = torch.bfloat16
    double_quantization: bool = True
    skipped: tuple[str, ...] = ()  # parts of the paths of modules that stay as they are

    @classmethod
    def of(cls, quantize: str, precision: str | None) -> Scheme:
        return cls(4 if quantize == "nf4" else 8, torch.float16 if "fp16" in str(precision) else torch.bfloat16)

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Scheme:
        """From those of a BitsAndBytesConfig, with its defaults."""
        return cls(
            4 if fields.get("load_in_4bit") else 8,
            getattr(torch, str(fields.get("bnb_4bit_compute_dtype")).removeprefix("torch."), torch.float32),
            bool(fields.get("bnb_4bit_use_double_quant")),
            tuple(fields.get("llm_int8_skip_modules") or ()),
        )


def quantize(model: Any, scheme: Scheme, storage: torch.dtype = torch.uint8) -> None:
    """One weight at a time goes to the GPU, if it is not there yet, and is quantized.

    `storage` is `bnb_4bit_quant_storage`. Weights are packed into floats only to be sharded, so such weights leave
    the GPU again until they are. Their scales stay there whole.
    """
    bnb = require("bitsandbytes", Setting("quantize"))
    # Attention reads the weight of its output projection itself, and would find it packed.
    plain = {each.out_proj for each in model.modules() if isinstance(each, torch.nn.MultiheadAttention)}
    layers = {
        name: layer
        for name, layer in all_but_the_head(model).items()
        if layer not in plain and not any(f".{part}." in f".{name}." for part in scheme.skipped)
    }
    if not layers:
        template = "{} stores every Linear but the head in fewer bits, and this model has no other."
        raise OptionError(Note(template, Setting("quantize")))
    for name, layer in layers.items():
        weight = layer.weight.detach().cuda()
        weight, layer.weight = weight.T.contiguous() if is_conv1d(type(layer)) else weight, None
        new = _four_bit(bnb, weight, scheme, storage) if scheme.bits == 4 else _eight_bit(bnb, weight)
        del weight
        if storage.is_floating_point:
            new.weight.data = new.weight.data.to("meta" if active_recorder() else "cpu")
        new.bias = layer.bias
        model.set_submodule(name, new.train(layer.training))
    setattr(model, f"is_loaded_in_{scheme.bits}bit", True)  # peft picks its layers by this
    warn_of_stacked_weights(model)


def warn_of_stacked_weights(model: Any) -> None:
    stacked = sum(each.nbytes for name, each in model.named_parameters() if each.dim() == 3 and "expert" in name)
    if stacked and (recorder := active_recorder()):
        recorder.warn(
            f"{format_size(stacked)} of experts' weights are not quantized: bitsandbytes replaces only Linear layers, "
            "and transformers keeps the experts as stacked weights."
        )


def _four_bit(bnb: Any, weight: torch.Tensor, scheme: Scheme, storage: torch.dtype) -> Any:
    form = {"compress_statistics": scheme.double_quantization, "quant_type": "nf4", "quant_storage": storage}
    layer = bnb.nn.Linear4bit(*weight.shape[::-1], False, scheme.compute_dtype, **form, device="meta")
    packed = bnb.nn.Params4bit(weight, **form, module=layer)
    layer.weight = packed.to("cuda")
    return layer


def _eight_bit(bnb: Any, weight: torch.Tensor) -> Any:
    layer = bnb.nn.Linear8bitLt(*weight.shape[::-1], False, False, _OUTLIER_THRESHOLD, device="meta")
    rows, scales, _ = bnb.functional.int8_vectorwise_quant(weight.to(torch.float16))
    layer.weight = bnb.nn.Int8Params(rows, requires_grad=False, CB=rows, SCB=scales)
    return layer
