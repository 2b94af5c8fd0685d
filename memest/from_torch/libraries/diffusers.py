"""Makes `from_pretrained` of diffusers work from configs alone."""

from __future__ import annotations

from typing import Any

import torch

from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.libraries.linear_layers import is_from_transformers
from memest.from_torch.libraries.transformers.pretrained import NOT_READ
from memest.patching.library import Library, Names
from memest.patching.patches import TracePatches

DIFFUSERS = Library(
    "diffusers",
    "0.35 to 0.44",
    Names("diffusers.models.modeling_utils", "ModelMixin._supports_gradient_checkpointing"),
    Names("diffusers.models.modeling_utils", "ModelMixin._keep_in_fp32_modules"),
    Names(
        "transformers.modeling_utils",
        "PreTrainedModel._keep_in_fp32_modules PreTrainedModel._keep_in_fp32_modules_strict",
    ),
    Names("diffusers.pipelines.pipeline_utils", "snapshot_download"),
    Names(
        "diffusers.models.attention_dispatch",
        "_CAN_USE_FLASH_ATTN _CAN_USE_XFORMERS_ATTN _check_attention_backend_requirements",
    ),
    Names("diffusers.utils.import_utils", "is_flash_attn_available is_xformers_available"),
)

_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.ckpt", "*.pt", "*.pth", "*.msgpack", "*.onnx*", "*.gguf")


def has_diffusers_checkpointing(module: torch.nn.Module) -> bool:
    """Whether `enable_gradient_checkpointing()` works on this module."""
    if any(base.__module__ == "diffusers.models.modeling_utils" for base in type(module).__mro__):
        DIFFUSERS.check("diffusers.models.modeling_utils")
    return bool(getattr(module, "_supports_gradient_checkpointing", False))


def never_quantized(model: Any) -> tuple[str, ...]:
    """The names of the modules that the loaders of diffusers and transformers don't give to bitsandbytes."""
    DIFFUSERS.check("diffusers.models.modeling_utils", "transformers.modeling_utils")
    return tuple(getattr(model, "_keep_in_fp32_modules", None) or ())


def kept_in_fp32(model: Any, dtype: torch.dtype) -> tuple[str, ...]:
    """The names of the modules that from_pretrained loads in fp32. For most, transformers does so only under fp16."""
    usual = never_quantized(model)
    if not is_from_transformers(model):
        return usual
    return (*(usual if dtype == torch.float16 else ()), *(model._keep_in_fp32_modules_strict or ()))


def load_pipelines_without_weights(patches: TracePatches, recorder: Recorder) -> None:
    def from_config_alone(cls: Any, /, pretrained_model_name_or_path: Any, **options: Any) -> Any:
        recorder.assume(NOT_READ)
        dtype, device_map = options.pop("torch_dtype", None) or options.pop("dtype", None), options.get("device_map")
        if options.pop("quantization_config", None):
            recorder.doubt(f"The quantization of {cls.__name__} is not modelled: it counts at full size.")
        config, overrides = cls.load_config(pretrained_model_name_or_path, return_unused_kwargs=True, **options)
        model = cls.from_config(config, **overrides).eval()
        return torch.nn.Module.to(model, "cuda" if device_map else None, dtype)

    def without_weights(original: Any, *args: Any, ignore_patterns: Any = None, **kwargs: Any) -> Any:
        return original(*args, ignore_patterns=[*(ignore_patterns or ()), *_WEIGHT_FILES], **kwargs)

    def patch_models(module: Any) -> None:
        patches.set(module.ModelMixin, "from_pretrained", classmethod(from_config_alone))

    def patch_pipelines(module: Any) -> None:
        patches.wrap(module, "snapshot_download", without_weights)

    DIFFUSERS.when_imported(patches, "diffusers.models.modeling_utils", patch_models)
    DIFFUSERS.when_imported(
        patches, "diffusers.pipelines.pipeline_utils", patch_pipelines, "DiffusionPipeline.download"
    )
