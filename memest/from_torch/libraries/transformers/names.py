"""The private names of transformers that memest needs, and the two that a config's model is built with."""

from __future__ import annotations

from typing import Any

from memest.patching.library import Library, Names

# Without any of these, `from_pretrained` builds the model from its config, and says so.
LOADER = ("LoadStateDictConfig", "_get_device_map", "_get_dtype", "_get_resolved_checkpoint_files", "get_hf_quantizer")

TRANSFORMERS = Library(
    "transformers",
    "4.57 to 5.27",
    Names("transformers.modeling_utils", " ".join(LOADER), since=(5, 0)),
    Names(
        "transformers.modeling_utils",
        "PreTrainedModel._load_pretrained_model PreTrainedModel.set_use_kernels",
        since=(5, 0),
    ),
    Names(
        "transformers.modeling_utils",
        """
        PreTrainedModel._check_and_adjust_attn_implementation PreTrainedModel._from_config
        PreTrainedModel._supports_flash_attn
        """,
    ),
    Names("transformers.modeling_flash_attention_utils", "_flash_fn _lazy_imports"),
    Names("transformers.modeling_flash_attention_utils", "_loaded_implementation", since=(5, 0)),
    Names("transformers.modeling_flash_attention_utils", "_flash_with_kvcache_fn", only_in="later releases"),
    Names("transformers.models.auto.auto_factory", "_BaseAutoModelClass"),
    Names("transformers.dynamic_module_utils", "get_imports"),
    Names("transformers.utils.import_utils", "is_flash_attn_2_available"),
    Names("transformers.modeling_utils", "PreTrainedModel.prepare_distribute_model", since=(5, 17)),
    Names(
        "transformers.generation.utils", "GenerationMixin._sample GenerationMixin._update_model_kwargs_for_generation"
    ),
    Names("transformers.processing_utils", "ProcessorMixin.valid_processor_kwargs._defaults", since=(5, 0)),
    Names("transformers.core_model_loading", "ThreadPoolExecutor revert_weight_conversion", since=(5, 0)),
    Names(
        "transformers.quantizers.base",
        "HfQuantizer._process_model_before_weight_loading HfQuantizer._process_model_after_weight_loading",
    ),
    Names("transformers.integrations.finegrained_fp8", "load_finegrained_fp8_kernel", since=(5, 17)),
    Names("transformers.integrations.mxfp4", "swizzle_mxfp4_convertops Mxfp4GptOssExperts.forward", since=(5, 0)),
    Names("transformers.models.auto.modeling_auto", "AutoModel._model_mapping"),
)


def from_config(model_class: Any, config: Any, **settings: Any) -> Any:
    with TRANSFORMERS.adapting():
        build = model_class._from_config
    return build(config, **settings)


def class_for(auto_class: Any, config: Any) -> Any:
    """The class, or classes, that an AutoModel class builds for this config. None if there is none."""
    TRANSFORMERS.check("transformers.models.auto.modeling_auto")
    return auto_class._model_mapping.get(type(config), None)
