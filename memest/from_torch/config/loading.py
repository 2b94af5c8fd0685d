"""The step of a model whose loading matters: its checkpoint is quantized, or the loader converts its weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import nn

from memest.errors import MeasureError, OptionError
from memest.from_torch.config.architecture import Architecture
from memest.from_torch.config.program import ConfigProgram
from memest.from_torch.gpu.device.device import active_recorder
from memest.from_torch.libraries.bitsandbytes.quantization import Scheme, warn_of_stacked_weights
from memest.from_torch.libraries.compressed_tensors import give_packed_weights_their_shapes
from memest.from_torch.libraries.requirements import require
from memest.from_torch.libraries.transformers.pretrained import load_by_config
from memest.from_torch.libraries.transformers.quantizers import adapt_quantizers
from memest.from_torch.libraries.transformers.stored_quantization import method_of
from memest.from_torch.module.recipes import RecipeProgram
from memest.from_torch.module.step import labelled
from memest.notes import Note, Setting, Text, deciding
from memest.options import Options
from memest.patching.patches import TracePatches

_PACKED = ("gptq", "awq")
_UNPACKED_TO_TRAIN = (
    "{} weights can't be trained, so they are unpacked, as with dequantize=True. For inference, add {}."
)
_LOADED = deciding(
    'The model is loaded by from_pretrained with device_map="cuda", which converts some weights on the GPU.', "weights"
)


def program_class(architecture: Architecture, options: Options) -> type[ConfigProgram]:
    """Gradients for all the weights take more than any conversion, and a sharded model is never loaded whole."""
    if _is_sharded(options):
        return ConfigProgram
    trains_all = options.mode == "train" and not (options.lora or options.quantize or options.freeze)
    matters = _stored(architecture, options) or (architecture.converts_weights and not trains_all)
    return LoadedProgram if matters else ConfigProgram


def about_loading(architecture: Architecture, options: Options) -> list[Text]:
    """Warnings about a quantized checkpoint. It takes options whose mode is settled."""
    if not architecture.quantization:
        return []
    method, name = method_of(architecture.quantization), _name_of(architecture)
    if options.quantize:
        return [Note("{} needs the model's 16-bit checkpoint, not this {} one.", Setting("quantize"), name)]
    if _is_sharded(options) and method in _PACKED:
        settings = Setting("parallel", options.parallel), Setting("parallel", "ddp")
        raise OptionError(Note("{} weights with {} are not modelled. Use {} with them.", name, *settings))
    if _is_sharded(options):
        return [f"The {name} weights are unpacked to be sharded, as with dequantize=True."]
    if method in _PACKED and options.mode == "train" and not options.lora:
        template = "{} weights can't be trained, so only the other layers are. Add {} to fine-tune, or pass {}."
        return [Note(template, name, Setting("lora", 16), Setting("mode", "infer"))]
    return []


def _name_of(architecture: Architecture) -> str:
    method = method_of(architecture.quantization)
    return method if "-" in method else method.upper()


def _is_sharded(options: Options) -> bool:
    return options.parallel not in (None, "ddp")


def _stored(architecture: Architecture, options: Options) -> dict[str, Any]:
    """The config's quantization, with what a user would set to run this job."""
    if options.quantize or not architecture.quantization:
        return {}
    fields, method = dict(architecture.quantization), method_of(architecture.quantization)
    if options.mode == "train":
        return fields | ({"backend": "auto_trainable"} if method in _PACKED else {"dequantize": True})
    return fields


class LoadedProgram(ConfigProgram):
    @contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), TracePatches() as patches:
            if recorder := active_recorder():
                adapt_quantizers(patches, recorder)
            elif method_of(_stored(self._architecture, self.options)) == "compressed-tensors":
                require("compressed_tensors", "A real pass of this model")
                give_packed_weights_their_shapes(patches)
            patches.wrap(import_module("tqdm").tqdm, "__init__", _without_progress_bar)
            yield

    def load(self) -> nn.Module:
        """What the loader frees stays in the trace."""
        return RecipeProgram.load(self)

    def build(self) -> nn.Module:
        require("accelerate", "Loading a model onto the GPU")
        architecture, scheme = self._architecture, self.scheme
        config = architecture.config_for_step(bool(self.options.generate))
        if stored := _stored(architecture, self.options):
            if method_of(stored) in _PACKED and not active_recorder():
                raise MeasureError("A real pass of GPTQ or AWQ needs gptqmodel. Verify a script that loads the model.")
            if self.is_training and stored.get("dequantize") and (recorder := active_recorder()):
                recorder.remarks[Note(_UNPACKED_TO_TRAIN, _name_of(architecture), Setting("mode", "infer"))] = None
            config.quantization_config = stored
        else:
            self.notes.append(_LOADED)
        asked = _bitsandbytes_config(scheme, architecture.skeleton) if scheme else None
        with labelled("weights"):
            model: nn.Module = load_by_config(type(architecture.skeleton), config, self.dtype or torch.float32, asked)
        if scheme:
            warn_of_stacked_weights(model)
        return model

    def place(self, model: nn.Module) -> nn.Module:
        return model


def _without_progress_bar(start: Any, *args: Any, **kwargs: Any) -> None:
    start(*args, **kwargs | {"disable": True})


def _bitsandbytes_config(scheme: Scheme, model: Any) -> Any:
    require("bitsandbytes", Setting("quantize"))
    head = [name for name, part in model.named_modules() if part is model.get_output_embeddings()]
    return import_module("transformers").BitsAndBytesConfig(
        **{f"load_in_{scheme.bits}bit": True},
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=scheme.compute_dtype,
        bnb_4bit_use_double_quant=scheme.double_quantization,
        llm_int8_skip_modules=[*scheme.skipped, *head] if scheme.skipped else None,
    )
