"""Calls a model's `generate`: that of transformers, or the model's own."""

from __future__ import annotations

from inspect import signature
from typing import Any

import torch
from torch import Tensor

from memest.errors import OptionError
from memest.from_torch.module.example import Arguments
from memest.from_torch.module.outputs import described
from memest.notes import BATCH, Note, Setting, deciding
from memest.result import TensorInfo

_MAX_TRACED_TOKENS = 32  # of a loop that memest can't skip ahead in


def call_generate(model: Any, inputs: Arguments, tokens: int) -> tuple[tuple[TensorInfo, ...], list[str]]:
    """Returns the outputs, and what was assumed."""
    if not callable(getattr(model, "generate", None)):
        name = type(model).__name__
        raise OptionError(Note("{} calls the model's generate method, and {} has none.", Setting("generate"), name))
    if getattr(model, "generation_config", None) is not None:
        output, notes = (
            _of_transformers(model, inputs, tokens),
            [deciding("Generation is greedy, with one beam.", *BATCH)],
        )
    else:
        output, notes = _its_own(model, inputs, tokens)
    return described(output, "sequences"), notes


def _of_transformers(model: Any, inputs: Arguments, tokens: int) -> Any:
    args, kwargs = inputs
    keywords = dict(zip(signature(model.forward).parameters, args)) | kwargs
    keywords.pop("labels", None)
    if "input_ids" in keywords and "attention_mask" not in keywords:
        keywords["attention_mask"] = torch.ones_like(keywords["input_ids"])
    greedy = {"do_sample": False, "num_beams": 1, "use_cache": True}
    return model.generate(**keywords, **greedy, min_new_tokens=tokens, max_new_tokens=tokens)


def _its_own(model: Any, inputs: Arguments, tokens: int) -> tuple[Any, list[str]]:
    """Takes it to be `generate(prompt, max_new_tokens)`, as in nanoGPT."""
    args, kwargs = inputs
    notes = ["The model has its own generate, so its key/value cache is counted among the activations, not apart."]
    if (skipped := tokens - _MAX_TRACED_TOKENS) > 0:
        args = tuple(_lengthened(each, skipped) for each in args)
        kwargs = {name: _lengthened(each, skipped) for name, each in kwargs.items()}
        notes.append(
            deciding(
                f"Only the last {_MAX_TRACED_TOKENS} new tokens were traced, with the other {skipped:,} as part of the "
                "prompt. For a model with a cache, that is an upper bound.",
                "activations",
            )
        )
    count = min(tokens, _MAX_TRACED_TOKENS)
    if "max_new_tokens" in signature(model.generate).parameters:
        return model.generate(*args, **kwargs, max_new_tokens=count), notes
    return model.generate(*args, count, **kwargs), notes


def _lengthened(prompt: Any, tokens: int) -> Any:
    if not isinstance(prompt, Tensor) or prompt.dim() != 2:
        return prompt
    return torch.cat([prompt, prompt[:, -1:].expand(-1, tokens)], dim=1)
