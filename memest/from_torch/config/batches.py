"""Makes one batch on the GPU, with the labels on which the model computes its own loss."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.config.architecture import Architecture, Task
from memest.from_torch.config.image_prompt import ImagePrompt
from memest.from_torch.config.shapes import at_batch, target_length
from memest.options import Options
from memest.options.parsing import Shape

_SAMPLES_PER_LETTER = 1600  # ten letters a second
_TOKEN_KINDS = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")  # 1 where an image is
_TOKENS_TO_IMAGES = ("cross_attention_mask", "image_attention_mask")  # which images, or tiles, each token sees


def holds_integers(name: str) -> bool:
    return name == "labels" or name.endswith(("_ids", "_mask"))


def make_batch(architecture: Architecture, options: Options, dtype: torch.dtype) -> dict[str, Any]:
    shapes = at_batch(options)
    images = architecture.images
    if images and shapes["input_ids"][1] < images.least_length:  # a search for the longest prompt asks for short ones
        length = images.least_length
        shapes = {name: shape if name == "labels" else (shape[0], length) for name, shape in shapes.items()}
    batch = {name: _input(architecture, name, shape, dtype) for name, shape in shapes.items() if name != "labels"}
    if images:
        batch |= _with_images(architecture, images, batch["input_ids"], dtype)
    if options.generate:
        return batch
    if options.mode == "train":
        batch |= _labels(architecture, shapes, batch)
    if architecture.config.is_encoder_decoder and "labels" not in batch and _needs_decoder_input(architecture):
        batch["decoder_input_ids"] = _tokens(architecture, (_size(shapes), target_length(architecture, shapes)))
    return batch


def _with_images(architecture: Architecture, images: ImagePrompt, tokens: Tensor, dtype: torch.dtype) -> dict[str, Any]:
    """Puts the placeholders among the tokens, and returns the other tensors that the model's processor would give."""
    batch = {name: each.make(len(tokens), dtype) for name, each in images.tensors.items()}
    kinds = {name: torch.zeros_like(tokens) for name in _TOKEN_KINDS if architecture.takes(name)}
    for span in images.spans() if images.tokens else ():
        tokens[:, span] = architecture.image_token or 0
        for each in kinds.values():
            each[:, span] = 1
    for name in filter(architecture.takes, _TOKENS_TO_IMAGES):
        tiles = batch["aspect_ratio_mask"].shape[2:] if "aspect_ratio_mask" in batch else ()
        batch[name] = torch.ones(*tokens.shape, images.count, *tiles, dtype=torch.int64, device="cuda")
    return batch | kinds


def _needs_decoder_input(architecture: Architecture) -> bool:
    return architecture.takes("decoder_input_ids") and architecture.task is not Task.ONE_CLASS


def _size(shapes: Mapping[str, Shape]) -> int:
    return next(iter(shapes.values()))[0]


def _input(architecture: Architecture, name: str, shape: Shape, dtype: torch.dtype) -> Tensor:
    if name == "input_ids":
        return _tokens(architecture, shape)
    if name == "attention_mask":  # transformers drops a mask of ones, so giving one must mean a padded batch
        mask = torch.ones(shape, dtype=torch.int64, device="cuda")
        mask[0, :1] = 0
        return mask
    return torch.zeros(shape, dtype=torch.int64 if holds_integers(name) else dtype, device="cuda")


def _tokens(architecture: Architecture, shape: Shape) -> Tensor:
    config = architecture.config
    fields = config.get_text_config(decoder=True).to_dict() | config.to_dict()
    special = [value for key, value in fields.items() if key.endswith(("token_id", "token_index"))]
    ordinary = next(token for token in range(3, len(special) + 4) if token not in special)
    tokens = torch.full(shape, ordinary, dtype=torch.int64, device="cuda")
    if config.is_encoder_decoder and isinstance(end := fields.get("eos_token_id"), int):
        tokens[:, -1] = end  # BART and T5 classify a text by its last token, which they search for
    return tokens


def _labels(architecture: Architecture, shapes: Mapping[str, Shape], batch: Mapping[str, Tensor]) -> dict[str, Any]:
    main, size = shapes[architecture.main_input], _size(shapes)

    def classes(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int64, device="cuda")

    match architecture.task:
        case Task.NEXT_TOKEN | Task.MASKED_TOKENS if "input_ids" in batch:
            return {"labels": batch["input_ids"]}
        case Task.TARGET_SEQUENCE:
            return {"labels": _tokens(architecture, (size, target_length(architecture, shapes)))}
        case Task.TRANSCRIPT:
            return {"labels": _tokens(architecture, shapes.get("labels") or (size, main[1] // _SAMPLES_PER_LETTER + 1))}
        case Task.TOKEN_CLASSES:
            return {"labels": classes(*main[:2])}
        case Task.PIXEL_CLASSES:
            return {"labels": classes(size, *main[-2:])}
        case Task.ANSWER_SPAN:
            return dict.fromkeys(("start_positions", "end_positions"), classes(size))
        case Task.ONE_CLASS:
            return {"labels": _class_labels(architecture.config, size)}
    return {"return_loss": True} if architecture.takes("return_loss") else {}


def _class_labels(config: Any, size: int) -> Tensor:
    if config.num_labels == 1 or config.problem_type in ("regression", "multi_label_classification"):
        return torch.zeros(size, config.num_labels, device="cuda")
    return torch.zeros(size, dtype=torch.int64, device="cuda")
