"""The shapes of a model's inputs and labels: those that the user gave, and the rest from the config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from memest.errors import ShapeError
from memest.from_torch.config.architecture import Architecture, Task, stated_positions
from memest.notes import BATCH, Note, Setting, deciding
from memest.options import Options
from memest.options.parsing import Shape, nearest

_DEFAULT_TOKENS, _DEFAULT_TARGET_TOKENS = 1024, 128
_DEFAULT_SIDE = 224
_TEN_SECONDS = 160_000  # samples, at the 16 kHz of most speech models
_PER_TOKEN_INPUTS = ("attention_mask", "token_type_ids")
_INPUT = Setting("inputs")
_AXES = {
    "input_ids": "batch x length, such as 2x2048",
    "pixel_values": "batch x channels x height x width, such as 8x3x224x224",
    "input_values": "batch x samples, such as 4x160000",
    "input_features": "batch x mel bins x frames, such as 4x80x3000",
}


def text_of(shape: Shape) -> str:
    return "x".join(map(str, shape))


def named_inputs(architecture: Architecture, options: Options) -> tuple[dict[str, Shape], list[Note]]:
    """Every input by name, and what was assumed about those that were not given."""
    order, given = _expected(architecture), options.inputs
    if extra := [key for key in given if isinstance(key, int) and key >= len(order)]:
        raise _refusal(f"{extra[-1] + 1} shapes are given, and this model takes {' and '.join(order)}.")
    shapes = {order[key] if isinstance(key, int) else key: shape for key, shape in given.items()}
    for name, shape in shapes.items():
        _check(architecture, name, shape, order)
    if len({shape[0] for shape in shapes.values()}) > 1:
        raise _refusal("the shapes differ in their first size. Give each the same batch.")
    batch, notes = next((shape[0] for shape in shapes.values()), options.batch or 1), []
    for name in _PER_TOKEN_INPUTS if order[0] == "input_ids" else ():
        if name in shapes and shapes.setdefault("input_ids", shapes[name]) != shapes[name]:
            raise _refusal(f"{name} must have the shape of input_ids, {text_of(shapes['input_ids'])}.")
    for name in order:
        if name != "labels" and name not in shapes:
            shapes[name] = (batch, *_default(architecture, name, options.generate or 0))
            notes.append(
                deciding(
                    Note("The input {} is taken to be {}. Set it with {}.", name, text_of(shapes[name]), _INPUT), *BATCH
                )
            )
    return {name: shapes[name] for name in dict.fromkeys((*order, *shapes)) if name in shapes}, notes


def default_length(architecture: Architecture, options: Options) -> int:
    return _default(architecture, "input_ids", options.generate or 0)[0]


def at_batch(options: Options) -> dict[str, Shape]:
    return {str(name): (options.batch or shape[0], *shape[1:]) for name, shape in options.inputs.items()}


def target_length(architecture: Architecture, shapes: Mapping[str, Shape]) -> int:
    """How many tokens the decoder is trained on, or the transcript has."""
    if "labels" in shapes:
        return shapes["labels"][1]
    if architecture.main_input == "input_ids":
        return shapes["input_ids"][1]
    return min(_DEFAULT_TARGET_TOKENS, stated_positions(architecture.config) or _DEFAULT_TARGET_TOKENS)


def longest_sequence(architecture: Architecture, options: Options) -> int:
    """The most positions that the job uses. The last new token is never fed back."""
    shapes, new = at_batch(options), options.generate or 0
    prompt = shapes["input_ids"][1] if "input_ids" in shapes else 0
    if architecture.task is Task.TARGET_SEQUENCE:
        return max(prompt, new or target_length(architecture, shapes))
    return prompt + max(new - 1, 0)


def _refusal(cause: str) -> ShapeError:
    return ShapeError(Note("{}: {}", _INPUT, cause))


def _expected(architecture: Architecture) -> list[str]:
    """The inputs, in the order in which shapes without names are given."""
    names = [architecture.main_input]
    has_two_towers = {"text_config", "vision_config"} <= set(architecture.config.sub_configs)
    if architecture.task is Task.NO_LABELS and has_two_towers and architecture.image_token is None:
        names = ["input_ids", "pixel_values"]
    return [*names, "labels"] if architecture.task in (Task.TARGET_SEQUENCE, Task.TRANSCRIPT) else names


def _check(architecture: Architecture, name: str, shape: Shape, expected: list[str]) -> None:
    known = [*expected, *(each for each in _PER_TOKEN_INPUTS if architecture.takes(each))]
    if name not in known:
        hint = (
            nearest(name, [*known, *["images"] * bool(architecture.images)])
            or " For other inputs, give memest a script that calls the model."
        )
        raise _refusal(f"for this model, memest can make {', '.join(known)}, but not {name}.{hint}")
    is_text = name not in _AXES or name == "input_ids"
    if len(shape) != (rank := 2 if is_text else _usual_rank(architecture, name)) and rank:
        raise _refusal(f"{name} is {_AXES.get(name, _AXES['input_ids'])}, and {text_of(shape)} is not.")


def _usual_rank(architecture: Architecture, name: str) -> int:
    try:
        return 1 + len(_default(architecture, name))
    except ShapeError:
        return 0


def _default(architecture: Architecture, name: str, new_tokens: int = 0) -> Shape:
    """One sample."""
    config = architecture.config
    if name == "input_ids":
        positions = architecture.position_table or stated_positions(config)
        room = positions - (0 if config.is_encoder_decoder else new_tokens) if positions else _DEFAULT_TOKENS
        return (max(1, min(_DEFAULT_TOKENS, room)),)
    if name in ("pixel_values", "pixel_values_videos"):
        return _image(getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config)
    if name == "input_values":
        return (config.max_length, config.num_mel_bins) if hasattr(config, "num_mel_bins") else (_TEN_SECONDS,)
    if name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return config.num_mel_bins, 2 * config.max_source_positions  # the encoder's stride is 2
    raise _refusal(f"the config doesn't say what shape {name} has. Give it, with the batch first.")


def _image(config: Any) -> Shape:
    if from_timm := (getattr(config, "pretrained_cfg", None) or {}).get("input_size"):
        return tuple(from_timm)
    side = getattr(config, "image_size", None) or _DEFAULT_SIDE
    frames = getattr(config, "num_frames", None) or getattr(config, "frames_per_clip", None)
    image = (getattr(config, "num_channels", 3), *((side, side) if isinstance(side, int) else side))
    return (frames, *image) if frames else image
