"""Fills in the defaults of a pipeline's options, and refuses the options that it can't follow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from memest.errors import OptionError
from memest.from_torch.pipeline.arguments import DENOISING_STEPS
from memest.from_torch.pipeline.blueprint import Blueprint
from memest.from_torch.pipeline.weights import QUANTIZED_ROLES, scheme_for, stored_quantization
from memest.notes import BATCH, MODEL_STATE, TENSORS, Note, Setting, Text, deciding, listed
from memest.options import SETTINGS, Options, honoured_by, refuse
from memest.timeline.front_end import Settled

_TRAIN, _MODELS, _LAYERS = Setting("mode", "train"), Setting("offload", "models"), Setting("offload", "layers")


def refuse_what_does_not_apply(options: Options) -> None:
    what = "a diffusion pipeline that is given by its name or folder. Leave it out, or give memest your script"
    refuse(options, SETTINGS.keys() - honoured_by("pipeline"), what)
    if options.offload not in (None, "models", "layers"):
        given = Setting("offload", options.offload)
        raise OptionError(Note("{} doesn't apply to a diffusion pipeline. Use {} or {}.", given, _MODELS, _LAYERS))


def settle_pipeline(blueprint: Blueprint, options: Options) -> Settled:
    """LoRA is for training, so it makes that the default mode."""
    options = replace(options, mode=options.mode or ("train" if options.lora else "infer"))
    assumptions = []
    if not options.precision:
        options = replace(options, precision="amp-bf16" if options.mode == "train" else _own_precision(blueprint))
        setting = Setting("precision")
        loaded = "; from_pretrained loads fp32 unless it is given a dtype" * (options.mode != "train")
        assumptions.append(
            deciding(Note("The precision is {}{}. {} changes that.", options.precision, loaded, setting), *TENSORS)
        )
    _check(blueprint, options)
    return Settled(options, (*assumptions, *_about_the_job(blueprint, options)))


def _own_precision(blueprint: Blueprint) -> str:
    stated = {str(each.fields.get(key)) for each in blueprint.models for key in ("dtype", "torch_dtype")}
    return "bf16" if "bfloat16" in stated else "fp16"


def _check(blueprint: Blueprint, options: Options) -> None:
    trains, quantized = options.mode == "train", [each for each in blueprint.models if scheme_for(each, options)]
    if not trains and (precision := str(options.precision)).startswith("amp"):
        facts = Setting("precision", precision), Setting("precision", precision.removeprefix("amp-")), _TRAIN
        raise OptionError(Note("{} is for training a pipeline. Use {}, or add {}.", *facts))
    if not trains and options.lora:
        raise OptionError(Note("{} trains adapters for the denoiser, so it needs {}.", Setting("lora"), _TRAIN))
    if options.offload == "layers" and (trains or quantized):
        what = "training" if trains else "quantized weights"
        raise OptionError(Note("{} is not modelled with {}. Use {}.", _LAYERS, what, _MODELS))
    if trains and not options.lora and any(each.role in QUANTIZED_ROLES for each in quantized):
        raise OptionError(Note("Quantized weights can't be trained. Add adapters, as with {}.", Setting("lora", 16)))


def _about_the_job(blueprint: Blueprint, options: Options) -> Iterator[Text]:
    if options.mode != "train":
        yield deciding(
            "The pipeline is called with its own defaults, such as for guidance. memest traces up to "
            f"{DENOISING_STEPS} denoising steps, since more take no more memory.",
            *BATCH,
        )
    else:
        where = "are on the GPU only while they run" if options.offload else "stay on the GPU"
        yield deciding(
            "Only the denoiser is trained, as in the example scripts of diffusers. The VAE and the text encoders "
            f"encode each batch, and {where}.",
            *MODEL_STATE,
        )
    if quantized := [each.name for each in blueprint.models if scheme_for(each, options)]:
        yield deciding(
            Note("bitsandbytes quantizes {}, on the GPU as the pipeline loads.", listed(quantized)), "weights"
        )


def doubts_about_weights(blueprint: Blueprint, options: Options) -> Iterator[str]:
    for model in blueprint.models:
        if (stored := stored_quantization(model)) and not (stored.get("load_in_4bit") or stored.get("load_in_8bit")):
            counted = f"in {options.quantize}" if scheme_for(model, options) else "at full size"
            yield (
                f"{model.name} was saved with {stored.get('quant_method', 'an unnamed')} quantization, which memest "
                f"doesn't model, so it counts {counted}. `memest verify` on your own script measures it."
            )
