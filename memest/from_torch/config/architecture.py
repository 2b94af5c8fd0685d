"""Chooses the model class that a config describes, and the task that it is trained on."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from inspect import signature
from typing import Any

import torch

from memest.errors import ModelError
from memest.from_torch.config.image_prompt import ImagePrompt
from memest.from_torch.config.reading import ConfigFile, needs_remote_code, remote_class
from memest.from_torch.libraries.outside_kernels import extensions_for_building
from memest.from_torch.libraries.transformers.absent_checkpoint import converts_weights
from memest.from_torch.libraries.transformers.names import class_for, from_config
from memest.from_torch.libraries.transformers.stored_quantization import take_quantization
from memest.notes import TENSORS, Text, deciding


class Task(Enum):
    """What the labels are."""

    NEXT_TOKEN = auto()
    TARGET_SEQUENCE = auto()
    MASKED_TOKENS = auto()
    TOKEN_CLASSES = auto()
    ONE_CLASS = auto()
    ANSWER_SPAN = auto()
    TRANSCRIPT = auto()
    PIXEL_CLASSES = auto()
    NO_LABELS = auto()


# transformers names each class after its head.
_TASK_BY_SUFFIX = {
    "ForMaskedLM": Task.MASKED_TOKENS,
    "ForTokenClassification": Task.TOKEN_CLASSES,
    "ForSequenceClassification": Task.ONE_CLASS,
    "ForImageClassification": Task.ONE_CLASS,
    "ForAudioClassification": Task.ONE_CLASS,
    "ForVideoClassification": Task.ONE_CLASS,
    "ForQuestionAnswering": Task.ANSWER_SPAN,
    "ForCTC": Task.TRANSCRIPT,
    "ForSemanticSegmentation": Task.PIXEL_CLASSES,
}
# Tried in this order when the config names no class.
_HEADS = ("ForMaskedLM", "ForCausalLM", "ForImageTextToText", "ForImageClassification", "ForCTC", "")
_ENCODER_DECODER_HEADS = ("ForSeq2SeqLM", "ForSpeechSeq2Seq", "ForImageTextToText", "")
_POSITION_TABLE = re.compile(r"(^|\.)(wpe|\w*position\w*|pos_emb\w*)$")


@dataclass(frozen=True)
class Architecture:
    skeleton: Any  # the model on the meta device, in the config's dtype
    config: Any
    task: Task
    position_table: int | None  # the longest sequence that its learned positions allow, if it has such
    assumptions: tuple[Text, ...] = ()
    quantization: Mapping[str, Any] = field(default_factory=dict)  # of its checkpoint, if memest follows that loader
    converts_weights: bool = False  # while it loads, as it does to stack a mixture's experts
    images: ImagePrompt | None = None
    doubts: tuple[Text, ...] = ()

    @property
    def name(self) -> str:
        return type(self.skeleton).__name__

    @property
    def dtype(self) -> torch.dtype:
        return _stated_dtype(self.config)

    @property
    def main_input(self) -> str:
        return str(self.skeleton.main_input_name)

    @property
    def image_token(self) -> int | None:
        found = (getattr(self.config, name, None) for name in ("image_token_id", "image_token_index"))
        return next((token for token in found if isinstance(token, int)), None)

    def takes(self, argument: str) -> bool:
        return argument in signature(self.skeleton.forward).parameters

    def build(self, dtype: torch.dtype, use_cache: bool) -> Any:
        """The model on the default device, without initial values."""
        return _build(type(self.skeleton), self.config, dtype, use_cache)

    def config_for_step(self, use_cache: bool) -> Any:
        return _config_for_step(type(self.skeleton), self.config, use_cache)


def architecture_of(config: Any, file: ConfigFile, trust_remote_code: bool) -> Architecture:
    model_class = _remote_model_class(file) if trust_remote_code else None
    model_class = model_class or _model_class(config, file)
    named = (config.architectures or [None])[0]
    notes, quantization = [], take_quantization(config)
    if named != model_class.__name__:
        why = f"transformers has no {named} for this config" if named else 'The config names no "architectures"'
        notes.append(deciding(f"{why}, so the model is taken to be a {model_class.__name__}.", *TENSORS))
    try:
        with torch.device("meta"), extensions_for_building(file.fields):
            skeleton = _build(model_class, config, _stated_dtype(config), use_cache=False)
    except Exception as error:  # each model checks its sizes, and imports what it needs, in its own way
        cause = " ".join(str(error).split())
        raise ModelError(f"transformers can't build a {model_class.__name__} from {file.name}: {cause}") from error
    facts = _task(skeleton), _position_table(skeleton), tuple(notes), quantization, converts_weights(skeleton)
    return Architecture(skeleton, config, *facts)


def _stated_dtype(config: Any) -> torch.dtype:
    stated = config.dtype or config.get_text_config(decoder=True).dtype
    return stated if stated in (torch.float16, torch.bfloat16) else torch.float32


def _build(model_class: Any, config: Any, dtype: torch.dtype, use_cache: bool) -> Any:
    from transformers.initialization import no_init_weights

    with no_init_weights():
        model = from_config(model_class, _config_for_step(model_class, config, use_cache), dtype=dtype)
    model.tie_weights()
    return model


def _config_for_step(model_class: Any, config: Any, use_cache: bool) -> Any:
    config = copy.deepcopy(config)
    for each in (config, config.get_text_config(decoder=True)):
        if hasattr(each, "use_cache"):
            each.use_cache = use_cache
        for name in filter(lambda name: name.endswith("layerdrop"), vars(each)):
            setattr(each, name, 0.0)  # the peak comes in a step that happens to drop no layer
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0  # which token it is makes no difference to memory
    if getattr(config, "pad_token_id", None) is None and (config.is_encoder_decoder or _classifies(model_class)):
        config.pad_token_id = 0
    return config


def _classifies(model_class: Any) -> bool:
    return bool(model_class.__name__.endswith("ForSequenceClassification"))


def _remote_model_class(file: ConfigFile) -> Any:
    references = {key: name for key, name in (file.fields.get("auto_map") or {}).items() if "AutoModel" in key}
    named = file.fields.get("architectures") or ()
    # Failing the class that the config names, one with a head is the likeliest, and "AutoModel" sorts first.
    ranked = sorted(references, key=lambda key: (references[key].rpartition(".")[2] in named, key != "AutoModel"))
    return remote_class(file, references[ranked[-1]]) if ranked else None


def _model_class(config: Any, file: ConfigFile) -> Any:
    import transformers

    named = str((config.architectures or [""])[0])
    found = getattr(transformers, named, None) if named else None
    if isinstance(found, type) and isinstance(config, getattr(found, "config_class", None) or ()):
        return found
    heads: tuple[str, ...] = _ENCODER_DECODER_HEADS if config.is_encoder_decoder else _HEADS
    if getattr(config, "is_decoder", False) and not config.is_encoder_decoder:
        heads = ("ForCausalLM", *heads)
    for head in (*(suffix for suffix in (*_TASK_BY_SUFFIX, "ForCausalLM") if named.endswith(suffix)), *heads):
        if found := class_for(getattr(transformers, f"AutoModel{head}"), config):
            return found[0] if isinstance(found, tuple | list) else found
    if file.fields.get("auto_map"):
        raise needs_remote_code(file)
    raise ModelError(f'{file.name} describes no whole model. Add its class, as "architectures": ["LlamaForCausalLM"].')


def _task(model: Any) -> Task:
    for suffix, task in _TASK_BY_SUFFIX.items():
        if type(model).__name__.endswith(suffix):
            return task
    if model.can_generate() or type(model).__name__.endswith("ForCausalLM"):
        return Task.TARGET_SEQUENCE if model.config.is_encoder_decoder else Task.NEXT_TOKEN
    return Task.NO_LABELS


def _position_table(model: Any) -> int | None:
    stated = stated_positions(model.config)
    for name, module in model.named_modules():
        if stated and isinstance(module, torch.nn.Embedding) and _POSITION_TABLE.search(name):
            rows = module.num_embeddings
            if stated <= rows <= stated + 2:  # the others are for an image's patches, or for sound
                return min(stated, rows if module.padding_idx is None else rows - module.padding_idx - 1)
    return None


def stated_positions(config: Any) -> int | None:
    """The longest sequence of tokens that the config says that the model was made for."""
    text = config.get_text_config(decoder=True)
    found = getattr(text, "max_target_positions", None) or getattr(text, "max_position_embeddings", None)
    return found if isinstance(found, int) and found > 0 else None
