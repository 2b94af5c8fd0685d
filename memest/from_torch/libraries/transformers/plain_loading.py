"""`from_pretrained` for a release of transformers whose own loader memest can't follow, such as 4.x."""

from __future__ import annotations

from typing import Any

import torch

from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.libraries.bitsandbytes.quantization import Scheme, quantize
from memest.from_torch.libraries.transformers.names import from_config
from memest.from_torch.libraries.transformers.stored_quantization import as_bitsandbytes, stored_quantization
from memest.notes import deciding

_HOW_IT_IS_LOADED = deciding(
    "from_pretrained built the model from its config and read no weights. With this release of transformers, the "
    "memory that loading itself takes is not modelled.",
    "weights",
)
_ABOUT_FILES = ("use_safetensors", "low_cpu_mem_usage", "ignore_mismatched_sizes", "max_memory", "variant")


def load_from_config(recorder: Recorder, cls: Any, /, pretrained_model_name_or_path: Any, *_: Any, **given: Any) -> Any:
    recorder.assume(_HOW_IT_IS_LOADED)
    keywords = {name: value for name, value in given.items() if name not in _ABOUT_FILES}
    asked = [keywords.pop(name, None) for name in ("dtype", "torch_dtype")]
    device_map, config = keywords.pop("device_map", None), keywords.pop("config", None)
    attention, quantization = keywords.pop("attn_implementation", None), keywords.pop("quantization_config", None)
    shorthand = {name: True for name in ("load_in_4bit", "load_in_8bit") if keywords.pop(name, False)}
    if not hasattr(config, "model_type"):
        source = config or pretrained_model_name_or_path
        config, _ = cls.config_class.from_pretrained(source, return_unused_kwargs=True, **keywords)
    stored = stored_quantization(config, follows_loader=False)
    if not stored and (quantization or shorthand):
        stored = as_bitsandbytes(quantization or shorthand)
    dtype = asked[0] or asked[1] or (torch.float16 if stored else torch.float32)
    config.torch_dtype = dtype = (config.torch_dtype or torch.float32) if dtype == "auto" else dtype
    model = from_config(cls, config, torch_dtype=dtype, attn_implementation=attention).eval()
    if stored:
        if stored.warning:
            recorder.doubt(stored.warning)
        quantize(model, Scheme.from_fields(stored.fields))
    return torch.nn.Module.cuda(model) if stored or device_map not in (None, "cpu") else model
