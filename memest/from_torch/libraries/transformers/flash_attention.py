"""Lets transformers take its own path for FlashAttention, which drops the padding and makes no mask."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any

from memest.from_torch.gpu.device.device import active_recorder
from memest.from_torch.libraries.extensions import flash_attn, flash_attn_padding
from memest.from_torch.libraries.extensions.absent import is_provided, may_assume
from memest.from_torch.libraries.extensions.packages import PACKAGES
from memest.from_torch.libraries.transformers.names import TRANSFORMERS
from memest.notes import deciding
from memest.patching.patches import TracePatches

_SECOND = "flash_attention_2"
_AS_THE_SECOND = "{} is counted as FlashAttention 2, which makes no matrix of scores either."


def let_transformers_use_flash_attention(patches: TracePatches) -> None:
    def adapt(module: str, hook: Callable[[TracePatches, Any], None], needed_by: str = "") -> None:
        TRANSFORMERS.when_imported(patches, f"transformers.{module}", partial(hook, patches), needed_by)

    adapt("utils.import_utils", _answer_whether_installed)
    adapt("utils", _answer_whether_installed)  # it has the function already if it was loaded before
    adapt("dynamic_module_utils", _let_remote_code_load, "get_class_from_dynamic_module")
    adapt("models.auto.auto_factory", _provide_before_remote_code)
    adapt("modeling_flash_attention_utils", _give_stand_ins, "lazy_import_flash_attention")
    adapt("modeling_utils", _accept_requests, "PreTrainedModel.from_pretrained")


def _answer_whether_installed(patches: TracePatches, module: Any) -> None:
    def is_available(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        return is_provided("flash_attn", is_a_question=True) or original(*args, **kwargs)

    patches.wrap(module, "is_flash_attn_2_available", is_available)


def _let_remote_code_load(patches: TracePatches, module: Any) -> None:
    """transformers tries each import of a model's own code first, in a way that looks like one with a fallback."""
    patches.wrap(module, "get_imports", lambda original, *args: [x for x in original(*args) if x not in PACKAGES])


def provide_if_asked_for(settings: Mapping[str, Any]) -> None:
    """A model's own code looks for flash_attn as it loads, which is before the model is asked to use it."""
    if any(name.endswith("attn_implementation") and value == _SECOND for name, value in settings.items()):
        is_provided("flash_attn")


def _provide_before_remote_code(patches: TracePatches, module: Any) -> None:
    def providing(original: Callable[..., Any]) -> Any:
        @wraps(original)
        def build(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("trust_remote_code") and active_recorder():  # each AutoModel keeps a copy of this function
                provide_if_asked_for(kwargs)
            return original(cls, *args, **kwargs)

        return classmethod(build)

    for name in ("from_pretrained", "from_config"):
        method = getattr(module._BaseAutoModelClass, name).__func__
        patches.set(module._BaseAutoModelClass, name, providing(method))


def _accept_requests(patches: TracePatches, module: Any) -> None:
    def choose(original: Callable[..., str], model: Any, /, attn_implementation: Any, *args: Any, **kwargs: Any) -> str:
        paged, _, name = str(attn_implementation).rpartition("|")
        is_from_the_hub = "/" in name
        if "flash" in name and (model._supports_flash_attn or is_from_the_hub) and may_assume("flash_attn"):
            if name != _SECOND and (recorder := active_recorder()):
                recorder.assume(deciding(_AS_THE_SECOND.format(name), "workspace"))
            return f"{paged}|{_SECOND}" if paged else _SECOND
        return original(model, attn_implementation, *args, **kwargs)

    patches.wrap(module.PreTrainedModel, "_check_and_adjust_attn_implementation", choose)


def _give_stand_ins(patches: TracePatches, module: Any) -> None:
    with_cache = [flash_attn.flash_attn_with_kvcache] if hasattr(module, "_flash_with_kvcache_fn") else []
    attention = flash_attn.flash_attn_func, flash_attn.flash_attn_varlen_func, *with_cache
    functions = *attention, flash_attn_padding.pad_input, flash_attn_padding.unpad_input
    patches.answer(module, "_lazy_imports", lambda *_, **__: functions)
    for name in ("_flash_fn", "_loaded_implementation"):  # so it loads again, in the trace and after it
        if hasattr(module, name):
            setattr(module, name, None)
            patches.callback(setattr, module, name, None)
