"""The images in the prompts of a model that reads text and images.

The model's own image processor makes the tensors, and a trial run of the model shows how many tokens they become.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from itertools import count as count_from
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memest.errors import OptionError, ShapeError
from memest.from_torch.config.architecture import Architecture
from memest.from_torch.config.batches import make_batch
from memest.from_torch.config.image_prompt import ImagePrompt, ImageTensor
from memest.from_torch.config.reading import ConfigFile, read_image_settings
from memest.from_torch.config.rescaling import with_few_layers
from memest.from_torch.config.shapes import default_length, text_of
from memest.from_torch.gpu.private import tree_leaves
from memest.from_torch.libraries.transformers.image_processors import image_processor
from memest.from_torch.session import tracing
from memest.hardware.select import choose_gpu
from memest.notes import BATCH, Note, Setting, Text, deciding
from memest.options import Options
from memest.options.parsing import Shape
from memest.patching.patches import TracePatches

_USUAL_SIDE = 1024  # a photograph or a page; a processor with tiles gives it about as many as it can
_MAX_PIXELS = 1 << 26  # of one prompt, as the processor really runs on them
_NAMES = ("images", "image", "pixel_values")
_IMAGE_ARGUMENTS = ("pixel_values", "pixel_values_images", "image_patches", "flattened_patches", "images")
_SOUND_ARGUMENTS = ("input_features", "input_values", "audio_input_features", "audio_input_ids")
_TEXT_ONLY, _INPUT = Setting("text_only", True), Setting("inputs")
_CURE = "To count that, give memest a script that calls the model. If the job has none, "
_NO_IMAGES = "The model reads images, and memest can't make them: {}. " + _CURE + "add {}."
_NO_LIBRARIES = "its image processor needs the torchvision that goes with your torch. Run: pip install torchvision"
_NO_SOUND = "The model also reads sound, which memest can't make. " + _CURE + "{}."


def with_images(architecture: Architecture, file: ConfigFile, options: Options) -> tuple[Architecture, Options]:
    """Moves the images from the options to the architecture, and makes room for their tokens in the prompt."""
    reads_images = _reads(architecture, "vision_config", _IMAGE_ARGUMENTS)
    given = {key: shape for key, shape in options.inputs.items() if reads_images and _is_image(key, shape)}
    if options.text_only and given:
        raise OptionError(Note("{} leaves out the images that {} gives. Keep one of them.", _TEXT_ONLY, _INPUT))
    if options.text_only:
        return architecture, options
    if not given and _reads(architecture, "audio_config", _SOUND_ARGUMENTS):
        architecture = replace(architecture, doubts=(_about_sound(options, reads_images),))
    if not reads_images:
        return architecture, options
    options = replace(options, inputs=_without(given, options.inputs))
    batch, count, size = _images_asked_for(list(given.values()), next(iter(options.inputs.values()), None))
    batch = batch or options.batch or 1
    try:
        saved = read_image_settings(file)
        prompt = _tried_on_the_model(architecture, _processed(architecture, saved, count, size))
    except Exception as error:  # each processor and each model refuses in its own way
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200].rstrip(".")
        cause = _NO_LIBRARIES if isinstance(error, ImportError) and not find_spec("torchvision") else cause
        if given and not options.inputs:
            options = replace(options, inputs={0: (batch, default_length(architecture, options))})
        return replace(architecture, doubts=(Note(_NO_IMAGES, cause, _TEXT_ONLY),)), options
    inputs, length = _with_room(architecture, options, batch, prompt)
    notes = [*architecture.assumptions, _described(prompt, batch, size, bool(given)), length]
    if saved is None:
        notes.append(
            deciding(
                "No preprocessor_config.json is beside the config, so the image processor's defaults are used.", *BATCH
            )
        )
    return replace(architecture, images=prompt, assumptions=tuple(notes)), replace(options, inputs=inputs)


def _reads(architecture: Architecture, tower: str, arguments: tuple[str, ...]) -> bool:
    """In its prompt. CLIP and its relatives have no prompt, and get each input as a plain tensor."""
    model = architecture.skeleton
    if architecture.main_input != "input_ids" or not (model.can_generate() or architecture.image_token is not None):
        return False
    config = getattr(model.config, tower, False)
    if config is None:  # this size of the model has no such tower
        return False
    is_built = any(getattr(part, "config", None) is config for part in model.modules())
    return is_built or any(map(architecture.takes, arguments))


def _is_image(key: str | int, shape: Shape) -> bool:
    return key in _NAMES or (isinstance(key, int) and len(shape) > 2)


def _without(images: Mapping[str | int, Shape], inputs: Mapping[str | int, Shape]) -> dict[str | int, Shape]:
    """The shapes without names move up into the images' places."""
    places = count_from(0)
    return {key if isinstance(key, str) else next(places): shape for key, shape in inputs.items() if key not in images}


def _about_sound(options: Options, reads_images: bool) -> Note:
    cure = Note("add {}", _TEXT_ONLY)
    if reads_images:
        batch = next((shape[0] for shape in options.inputs.values()), options.batch or 1)
        images = Setting("inputs", f"images:{batch}x3x{_USUAL_SIDE}x{_USUAL_SIDE}")
        cure = Note("give its images with {}, or {}", images, cure)
    return Note(_NO_SOUND, cure)


def _images_asked_for(given: list[Shape], text: Shape | None) -> tuple[int | None, int, Shape]:
    """The batch, the images in each prompt, and their height and width."""
    batch = text[0] if text else None
    if not given:
        return batch, 1, (_USUAL_SIDE, _USUAL_SIDE)
    shape, cause = given[0], ""
    if len(given) > 1:
        cause = "the images are given twice. Give one shape for all of them."
    elif len(shape) not in (4, 5) or shape[-3] not in (1, 3) or 0 in shape:
        cause = (
            "images are batch x 3 x height x width, such as 2x3x768x1024, or batch x images x 3 x height x width for "
            f"several in each prompt, and {text_of(shape)} is not. Give their size before the processor changes it."
        )
    elif (total := shape[0] * (shape[1] if len(shape) == 5 else 1)) % (batch := batch or shape[0]):
        cause = f"{total} images can't be shared equally among {batch} prompts. Start both shapes with the batch."
    elif total // batch * shape[-2] * shape[-1] > _MAX_PIXELS:
        cause = f"memest makes at most {_MAX_PIXELS:,} pixels for each prompt, and {text_of(shape)} has more."
    if cause:
        raise ShapeError(Note("{}: {}", _INPUT, cause))
    assert batch
    return batch, total // batch, shape[-2:]


def _processed(architecture: Architecture, saved: Mapping[str, Any] | None, count: int, size: Shape) -> ImagePrompt:
    from PIL import Image

    process = image_processor(architecture.config, saved)
    image = Image.fromarray(np.full((*size, 3), 200, np.uint8))
    one, two = (process([[image]] * prompts) for prompts in (1, 2))
    tensors = {
        name: ImageTensor.of(tensor, _growing_axis(one[name], two[name]))
        for name, tensor in (one if count == 1 else process([[image] * count])).items()
        if isinstance(tensor, Tensor) and architecture.takes(name) and name != "attention_mask"
    }
    if not any(each.values is None and each.is_float for each in tensors.values()):
        raise TypeError(f"the model takes none of the processor's images, {', '.join(one)}")
    return ImagePrompt(tensors, count, tokens=0 if architecture.image_token is None else count)


def _growing_axis(smaller: Tensor, larger: Tensor) -> int:
    return next((axis for axis, size in enumerate(smaller.shape) if size != larger.shape[axis]), 0)


class _Counted(Exception):
    """Ends a trial run with the number of tokens that the images have become."""


def _tried_on_the_model(architecture: Architecture, prompt: ImagePrompt) -> ImagePrompt:
    """The first run counts the tokens that the model puts in the placeholders' stead, and the second checks that."""

    def count(original: Any, *args: Any, **kwargs: Any) -> None:
        features = original(*args, **kwargs)
        features = getattr(features, "pooler_output", features)
        raise _Counted(sum(each.shape[:-1].numel() for each in tree_leaves(features) if isinstance(each, Tensor)))

    def run(prompt: ImagePrompt) -> Any:
        options = Options(mode="infer", inputs={"input_ids": (1, prompt.least_length)})
        return model(**make_batch(replace(architecture, images=prompt), options, architecture.dtype))

    shallow = replace(architecture, config=with_few_layers(architecture.config) or architecture.config)
    with tracing(choose_gpu("h100").gpu, Options()), torch.no_grad():
        with torch.device("cuda"):
            model = shallow.build(architecture.dtype, use_cache=False).eval()
        try:
            with TracePatches() as patches:
                for part in model.modules() if prompt.tokens else ():
                    if hasattr(part, "get_image_features"):
                        patches.wrap(part, "get_image_features", count)
                output = run(prompt)
            if not prompt.tokens and output[0].shape[1] <= prompt.least_length:  # unless the model adds them itself
                raise ValueError("the config names no token that stands for an image")
        except _Counted as counted:
            prompt = replace(prompt, tokens=counted.args[0])
            run(prompt)
    return prompt


def _described(prompt: ImagePrompt, batch: int, size: Shape, is_given: bool) -> Text:
    count = prompt.count
    images = f"{'one image' if count == 1 else f'{count} images'} of {text_of(size)}"
    tokens = f", which {'takes' if count == 1 else 'take'} {prompt.tokens:,} tokens" if prompt.tokens > count else ""
    if is_given:
        return f"Each prompt has {images}{tokens}."
    setting = Setting("inputs", f"images:{batch}x3x{text_of(size)}")
    return deciding(
        Note("Each prompt is taken to have {}{}. Set that with {}, or add {}.", images, tokens, setting, _TEXT_ONLY),
        *BATCH,
    )


def _with_room(
    architecture: Architecture, options: Options, batch: int, prompt: ImagePrompt
) -> tuple[dict[str | int, Shape], Text]:
    """A length that has room for the images' tokens includes them. Any other can only be that of the text."""
    inputs = dict(options.inputs)
    per_token = [key for key in (0, "input_ids", "attention_mask", "token_type_ids") if len(inputs.get(key, ())) == 2]
    length = inputs[per_token[0]][1] if per_token else default_length(architecture, options)
    if per_token and length >= prompt.least_length:
        return inputs, f"The length of {length:,} includes the images' tokens."
    total = max(length + prompt.tokens, prompt.least_length)
    if not per_token and (positions := architecture.position_table):
        total = max(min(total, positions - (options.generate or 0)), prompt.least_length)
    for key in per_token or ([] if 0 in inputs or "input_ids" in inputs else ["input_ids"]):
        inputs[key] = (inputs.get(key, (batch,))[0], total)
    if per_token:
        return inputs, f"A length of {length:,} has no room for the images' tokens, so they are added: it is {total:,}."
    return inputs, Note(
        "The input input_ids is taken to be {}x{}, with the images. Set it with {}.", batch, total, _INPUT
    )
