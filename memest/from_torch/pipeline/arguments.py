"""Reads the size of the images or videos from the options, and makes the arguments of the pipeline's call."""

from __future__ import annotations

from collections.abc import Mapping
from inspect import Parameter, signature
from typing import Any, NamedTuple

from memest.errors import ModelError, OptionError
from memest.from_torch.pipeline.blueprint import USE_A_SCRIPT, Blueprint, Role
from memest.notes import Note, Setting
from memest.options import Options

# Multistep schedulers keep up to four earlier predictions, and after that every step takes the same memory.
DENOISING_STEPS = 4
SHORT_PROMPT = "a harbour at dawn"
LONG_PROMPT_WORDS = 512
LONG_PROMPT = " ".join([SHORT_PROMPT] * (LONG_PROMPT_WORDS // 4))
SOURCE = "image"  # the argument, and the name among the inputs, of an image that a pipeline starts from

_CHANNELS = 3
_USUAL_SIDE, _LEAST_SIDE = 1024, 512  # a VAE that states less than the least was trained on crops
_FRAMES = ("num_frames", "frames", "video_length")
_PICTURES = (SOURCE, "mask_image", "control_image")


class Size(NamedTuple):
    """What is None is left to the pipeline."""

    batch: int = 1
    frames: int | None = None
    height: int | None = None
    width: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(filter(None, (self.batch, _CHANNELS, self.frames, self.height, self.width)))


class Call:
    """The signature of a pipeline's `__call__`. diffusers uses the same names in all of them."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._name = f"{blueprint.name} is a {blueprint.kind.__name__}"
        parameters = signature(blueprint.kind.__call__).parameters.items()
        self._defaults = {name: x.default for name, x in parameters if name != "self" and x.kind != x.VAR_KEYWORD}
        self._frames = next((name for name in _FRAMES if name in self._defaults), None)
        required = {name for name, default in self._defaults.items() if default is Parameter.empty}
        if unknown := sorted(required - {"prompt", "class_labels", *_PICTURES}):
            raise ModelError(f"{self._name}, which needs {unknown[0]}, and memest can't make that up. {USE_A_SCRIPT}")
        if "num_waveforms_per_prompt" in self._defaults:
            raise ModelError(f"{self._name}, which makes sound, and not images or video. {USE_A_SCRIPT}")
        sides = (each.fields.get("sample_size") for each in blueprint.with_role(Role.AUTOENCODER))
        self._own_side = next((each for each in sides if type(each) is int and each >= _LEAST_SIDE), _USUAL_SIDE)
        self.needs_image = not required.isdisjoint(_PICTURES)

    @property
    def makes_video(self) -> bool:
        return self._frames is not None

    @property
    def takes_image(self) -> bool:
        return any(name in self._defaults for name in _PICTURES)

    @property
    def snaps_to_own_sizes(self) -> bool:
        """Whether it denoises at the nearest size that the model was trained on, and resizes the result."""
        return self._defaults.get("use_resolution_binning") is True

    @property
    def output_name(self) -> str:
        return "videos" if self.makes_video else "images"

    def named_inputs(self, inputs: Mapping[str | int, tuple[int, ...]]) -> dict[str | int, tuple[int, ...]]:
        """The shapes with a batch and channels, under the names `output_name` and SOURCE."""
        named: dict[str | int, tuple[int, ...]] = {}
        for key, shape in inputs.items():
            name = self.output_name if key == 0 else key
            if name in named or name not in (self.output_name, *[SOURCE] * self.takes_image):
                source = Setting("inputs", f"{SOURCE}:1x3x{_USUAL_SIDE}x{_USUAL_SIDE}")
                also = Note(", and {} for an image to start from", source) if self.takes_image else ""
                raise OptionError(Note("A pipeline takes one shape, such as {}{}.", self._example(), also))
            named[name] = self._in_full(shape, has_frames=self.makes_video and name != SOURCE)
        return named

    def _in_full(self, shape: tuple[int, ...], has_frames: bool) -> tuple[int, ...]:
        if len(shape) == 2 and min(shape) > _CHANNELS:
            return (1, _CHANNELS, *shape)
        if has_frames and len(shape) == 5 and shape[1] != _CHANNELS == shape[2]:  # the order of diffusers' results
            return (shape[0], _CHANNELS, shape[1], *shape[3:])
        if 4 <= len(shape) <= 4 + has_frames and shape[1] == _CHANNELS:
            return shape
        axes = "videos x 3 x frames x height x width" if has_frames else "images x 3 x height x width"
        given = Setting("inputs", "x".join(map(str, shape)))
        raise OptionError(Note("{} doesn't suit this pipeline. Give {}, as in {}.", given, axes, self._example()))

    def _example(self) -> Setting:
        return Setting("inputs", "1x3x49x480x832" if self.makes_video else f"1x3x{_USUAL_SIDE}x{_USUAL_SIDE}")

    def size(self, options: Options) -> Size:
        if not (shape := options.inputs.get(self.output_name)):
            return Size(options.batch or 1)
        return Size(options.batch or shape[0], shape[2] if len(shape) == 5 else None, shape[-2], shape[-1])

    def source_sides(self, options: Options) -> tuple[int, int]:
        """The height and width of the image that the pipeline starts from."""
        if shape := options.inputs.get(SOURCE) or options.inputs.get(self.output_name):
            return shape[-2], shape[-1]
        return self._number("height") or self._own_side, self._number("width") or self._own_side

    def for_generation(self, options: Options, prompt: str, images: int) -> dict[str, Any]:
        """Many video pipelines ignore num_videos_per_prompt, so they get a prompt for each video."""
        size = self.size(options)
        shares_prompt = "num_images_per_prompt" in self._defaults and not self.makes_video
        return self._arguments(options, prompt, images, copies=size.batch if shares_prompt else 1)

    def for_training(self, options: Options, images: int) -> dict[str, Any]:
        """Each sample has its own caption and its own size, and there is no second pass for guidance."""
        scales = [name for name in self._defaults if name.endswith(("guidance_scale", "cfg_scale"))]
        changed = {name: 0.0 for name in scales if isinstance(self._defaults[name], int | float)}
        changed |= {"use_resolution_binning": False} if self.snaps_to_own_sizes else {}
        return self._arguments(options, LONG_PROMPT, images, copies=1) | changed

    def _arguments(self, options: Options, prompt: str, images: int, copies: int) -> dict[str, Any]:
        size = self.size(options)
        prompts = size.batch // copies
        given: dict[str, Any] = {
            "prompt": prompt if prompts == 1 else [prompt] * prompts,
            "num_images_per_prompt": copies,
            "batch_size": size.batch,
            "class_labels": [0] * size.batch if self._defaults.get("class_labels") is Parameter.empty else None,
            "height": size.height,
            "width": size.width,
            self._frames or "": size.frames,
        }
        for name in filter(lambda name: name.endswith("num_inference_steps"), self._defaults):
            given[name] = min(self._number(name) or DENOISING_STEPS, DENOISING_STEPS)
        if images:
            from PIL import Image

            picture = Image.new("RGB", self.source_sides(options)[::-1], "white")
            given |= dict.fromkeys(_PICTURES, picture if min(images, prompts) == 1 else [picture] * prompts)
        return {name: value for name, value in given.items() if name in self._defaults and value is not None}

    def _number(self, name: str) -> int | None:
        return default if type(default := self._defaults.get(name)) is int else None
