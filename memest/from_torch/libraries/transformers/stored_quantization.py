"""Reads the `quantization_config` of a model that was saved with quantized weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

_FOUR_BIT_METHODS = ("awq", "mxfp4", "fp_quant")


class StoredQuantization(NamedTuple):
    fields: dict[str, Any]  # of the BitsAndBytesConfig that gives the same weights, or the nearest
    warning: str = ""  # says so when they are not the same

    @property
    def flag(self) -> str:
        """The value of --quantize."""
        return "nf4" if self.fields.get("load_in_4bit") else "int8"


def stored_quantization(config: Any, follows_loader: bool = True) -> StoredQuantization | None:
    """The layers of bitsandbytes for the config's weights, unless memest follows the loader of their own method.

    It then removes the quantization from the config, since transformers would otherwise expect packed weights.
    """
    if follows_loader and is_followed(stated_quantization(config)):
        return None
    return as_bitsandbytes(fields) if (fields := take_quantization(config)) else None


def stated_quantization(config: Any) -> dict[str, Any]:
    found = (vars(each).get("quantization_config") for each in (config, config.get_text_config(decoder=True)))
    return next((fields_of(each) for each in found if each), {})


def take_quantization(config: Any) -> dict[str, Any]:
    fields = stated_quantization(config)
    for each in (config, config.get_text_config(decoder=True)):
        vars(each).pop("quantization_config", None)
    return fields


def fields_of(quantization: Any) -> dict[str, Any]:
    return dict(quantization if isinstance(quantization, Mapping) else quantization.to_dict())


def method_of(fields: Mapping[str, Any]) -> str:
    return str(getattr(method := fields.get("quant_method", "an unnamed method"), "value", method)).lower()


def is_followed(fields: Mapping[str, Any]) -> bool:
    return method_of(fields) in ("fp8", "mxfp4", "compressed-tensors", "gptq", "awq")


def as_bitsandbytes(quantization: Any) -> StoredQuantization:
    fields = fields_of(quantization)
    if fields.get("load_in_4bit") or fields.get("load_in_8bit"):
        return StoredQuantization(
            {key: value for key, value in fields.items() if key.startswith(("load", "bnb", "llm"))}
        )
    method = method_of(fields)
    bits = 4 if (_stated_bits(fields) or (4 if method in _FOUR_BIT_METHODS else 8)) <= 4 else 8
    skipped = [name for name in fields.get("modules_to_not_convert") or () if isinstance(name, str)]
    nearest = {f"load_in_{bits}bit": True, "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": "bfloat16"}
    return StoredQuantization(
        nearest | ({"llm_int8_skip_modules": [*skipped, "lm_head"]} if skipped else {}),
        f"The model is quantized with {method}, whose kernels memest doesn't model. The {bits}-bit layers of "
        "bitsandbytes stand in for them, so the size of the weights is close and their scratch memory is a guess. "
        "`memest verify` on your own script measures it.",
    )


def _stated_bits(fields: Mapping[str, Any]) -> int | None:
    """compressed-tensors states them for each group of layers."""
    groups = [(group or {}).get("weights") or {} for group in (fields.get("config_groups") or {}).values()]
    stated = (each.get(key) for each in (fields, *groups) for key in ("bits", "nbits", "w_bit", "num_bits"))
    return next((bits for bits in stated if isinstance(bits, int)), None)
