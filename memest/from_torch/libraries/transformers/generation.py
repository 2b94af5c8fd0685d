"""Traces transformers' `generate` in a few steps, however many tokens it makes.

The first tokens are traced. Then the text and the cache jump ahead, to the end or to the edge of a sliding window,
where tracing goes on. skipped_tokens.py fills in the events between.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.libraries.transformers.key_value_cache import (
    cache_bytes,
    cache_in,
    can_extend,
    extend_cache,
    lengths_of,
    windows_of,
)
from memest.from_torch.libraries.transformers.names import TRANSFORMERS
from memest.from_torch.libraries.transformers.skipped_tokens import Gap, events_across
from memest.notes import deciding
from memest.patching.patches import TracePatches

_TRACED_AFTER, _TRACED_BEFORE = 3, 2  # steps after the start or a window's edge, and before such an edge or the end
_MIN_TOKENS_SKIPPED = 3
_OUTPUTS_PER_TOKEN = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
_FULL_LENGTH = deciding(
    "Every generated text is taken to run to its greatest length, with no early end.", "activations"
)

_GENERATING = ContextVar("generating", default=False)


def generate_in_few_steps(patches: TracePatches, recorder: Recorder) -> None:
    def patch(library: Any) -> None:
        TRANSFORMERS.check(library.__name__)
        patches.wrap(library.GenerationMixin, "generate", partial(_generate, recorder))
        patches.wrap(library.GenerationMixin, "_sample", partial(_sample, recorder))

    TRANSFORMERS.when_imported(patches, "transformers.generation.utils", patch, needed_by="GenerationMixin.generate")


def _generate(recorder: Recorder, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    def measured(update: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = update(*args, **kwargs)
        recorder.kv_cache = max(recorder.kv_cache, cache_bytes(cache_in(arguments)))
        return arguments

    if _GENERATING.get() or model.device.type == "cpu":
        return original(model, *args, **kwargs)
    recorder.assume(_FULL_LENGTH)
    with TracePatches() as patches:
        patches.callback(_GENERATING.reset, _GENERATING.set(True))
        patches.wrap(model, "_update_model_kwargs_for_generation", measured)
        output = original(model, *args, **kwargs)
    names = ("decoder_input_ids",) if model.config.is_encoder_decoder else ("input_ids", "inputs")
    prompt = next((kwargs[name] for name in names if name in kwargs), args[0] if args and len(names) > 1 else None)
    _write_ordinary_text(getattr(output, "sequences", output), prompt, model.config)
    return output


def _write_ordinary_text(sequences: Any, prompt: Any, config: Any) -> None:
    """Code reads the tokens. Whisper searches them for timestamps, and would never end on unknown values."""
    if isinstance(sequences, Tensor):
        sequences.fill_(getattr(config.get_text_config(decoder=True), "vocab_size", 0) // 3)
        if isinstance(prompt, Tensor) and prompt.dim() == 2 and len(prompt) == len(sequences):
            sequences[:, : prompt.shape[1]] = prompt.cpu()


def _sample(recorder: Recorder, original: Any, model: Any, input_ids: Tensor, **options: Any) -> Any:
    criteria, settings = options["stopping_criteria"], options["generation_config"]
    keeps_every_step = settings.return_dict_in_generate and any(getattr(settings, each) for each in _OUTPUTS_PER_TOKEN)
    if not _GENERATING.get() or criteria.max_length is None:
        return original(model, input_ids, **options)
    decoding = _Decoding(recorder, criteria, input_ids.shape[1], model.config.is_encoder_decoder, not keeps_every_step)
    with TracePatches() as patches:
        patches.wrap(model, "_update_model_kwargs_for_generation", decoding.note_arguments)
        return original(model, input_ids, **options | {"stopping_criteria": decoding})


class _Decoding:
    """Takes the place of the stopping criteria, which the loop calls at the end of each step."""

    def __init__(self, recorder: Recorder, criteria: Any, start: int, is_encoder_decoder: bool, may_skip: bool) -> None:
        self._recorder, self._criteria, self._start, self._may_skip = recorder, criteria, start, may_skip
        self._prefix = "decoder_" if is_encoder_decoder else ""
        self.max_length: int = criteria.max_length
        self._arguments: dict[str, Any] = {}
        self._marks: list[int] = []  # the end of each step, and of a jump
        self._lengths: list[int | None] = []  # of the cache's layers, after the last step
        self._skipped = self._steps_since_jump = 0

    def __iter__(self) -> Iterator[Any]:
        yield from self._criteria

    def note_arguments(self, update: Any, *args: Any, **kwargs: Any) -> Any:
        self._arguments = update(*args, **kwargs)
        return self._arguments

    def __call__(self, input_ids: Tensor, scores: Any) -> Tensor:
        self._criteria(input_ids, scores)
        self._marks.append(self._recorder.mark())
        self._steps_since_jump += 1
        if self._skipped and self._steps_since_jump == _TRACED_BEFORE:
            self._fill_in()
        elif not self._skipped and (tokens := self._tokens_to_skip(input_ids.shape[1])) >= _MIN_TOKENS_SKIPPED:
            self._jump(input_ids, tokens)
        self._lengths = lengths_of(cache_in(self._arguments))
        return torch.full(input_ids.shape[:1], input_ids.shape[1] >= self.max_length, device=input_ids.device)

    def _tokens_to_skip(self, length: int) -> int:
        cache = cache_in(self._arguments)
        edges = {self._start, self.max_length, *(each for each in windows_of(cache) if each > self._start)}
        if not self._may_skip or not can_extend(cache) or any(0 <= length - edge < _TRACED_AFTER for edge in edges):
            return 0
        return min((edge for edge in edges if edge > length), default=0) - _TRACED_BEFORE - length

    def _jump(self, input_ids: Tensor, tokens: int) -> None:
        arguments, prefix = self._arguments, self._prefix
        input_ids.data = _repeat_last(input_ids, tokens)  # in place, since the loop holds it in a local variable
        for name in (f"{prefix}attention_mask", f"{prefix}position_ids", "token_type_ids", "mm_token_type_ids"):
            if isinstance(arguments.get(name), Tensor):
                arguments[name] = _repeat_last(arguments[name], tokens)
        for name in ("cross_attention_mask", "image_attention_mask"):  # (batch, tokens, images, ...)
            if isinstance(mask := arguments.get(name), Tensor) and mask.shape[1] > 1:
                arguments[name] = _repeat_last(mask.movedim(1, -1), tokens).movedim(-1, 1)
            del mask
        if isinstance(arguments.get("cache_position"), Tensor):  # older releases pass it
            arguments["cache_position"] = arguments["cache_position"] + tokens
        extend_cache(cache_in(arguments), tokens, self._lengths)
        self._marks.append(self._recorder.mark())
        self._skipped, self._steps_since_jump = tokens, 0

    def _fill_in(self) -> None:
        events, rows, marks = self._recorder.events, self._recorder.layers.rows, self._marks[-5:]
        before, jump, landing, after = (events[start:end] for start, end in zip(marks, marks[1:]))
        gap = Gap(before, jump, landing, after, self._skipped)
        events[marks[1] : marks[3]] = list(events_across(gap, lambda row: rows[row].key if row >= 0 else None))
        for row in rows:
            row.position = min(row.position, marks[1])
        self._marks, self._skipped = [self._recorder.mark()], 0


def _repeat_last(tensor: Tensor, count: int) -> Tensor:
    return torch.cat([tensor, tensor[..., -1:].expand(*tensor.shape[:-1], count)], dim=-1)
