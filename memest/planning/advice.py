"""Changes that save memory, each estimated afresh and ranked by the batch that it gives."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from shlex import quote
from typing import Any, NamedTuple

from memest.errors import MemestError
from memest.planning.job import Job
from memest.planning.search import largest_batch
from memest.planning.verdict import fits
from memest.result import Advice
from memest.timeline.blocks import early_modules, repeated_blocks

_WORTH_SAYING = 0.99  # a change must save a hundredth of the peak, or raise the batch


class _Change(NamedTuple):
    words: str
    flags: str
    settings: dict[str, Any]
    cost: str


def advice_for(job: Job, target_batch: int | None) -> tuple[Advice, ...]:
    peak, batch = job.usage().allocated, largest_batch(job).pick
    helpful = [
        advice
        for advice in (_estimated(job, change) for change in _changes(job))
        if advice.batch > batch or (advice.batch == batch and advice.allocated < _WORTH_SAYING * peak)
    ]
    if not batch and not any(advice.batch for advice in helpful):
        helpful += _combination(job)
    helpful.sort(key=lambda advice: (-advice.batch, advice.allocated))
    return (*helpful, *_accumulation(job, target_batch or job.batch, batch))


def _estimated(job: Job, change: _Change) -> Advice:
    changed = job.with_options(replace(job.options, **change.settings))
    return Advice(change.words, change.flags, changed.usage().allocated, largest_batch(changed).pick, change.cost)


def _combination(job: Job) -> Iterator[Advice]:
    """When no one change is enough: each that saves something, on top of the last, until batch 1 fits."""
    flags: dict[str, str] = {}
    options, least = job.options, job.at_batch(1)
    for _ in range(2):  # the optimizer and the input can shrink twice
        for change in list(_changes(job.with_options(options))):
            trial = job.with_options(replace(options, **change.settings)).at_batch(1)
            if trial.demand.without_workspaces > _WORTH_SAYING * least.demand.without_workspaces:
                continue
            options, least, flags[change.flags.split()[0]] = replace(options, **change.settings), trial, change.flags
            if fits(least):
                yield _estimated(job, _Change("Several changes together", " ".join(flags.values()), vars(options), ""))
                return


def _changes(job: Job) -> Iterator[_Change]:
    options = job.options

    def change(words: str, cost: str, **setting: Any) -> _Change:
        ((name, value),) = setting.items()
        values = value if isinstance(value, tuple) else (value,)
        flags = " ".join(f"--{name} {quote(each)}" for each in values)
        return _Change(words, flags, setting, cost)

    training, rows = options.mode == "train", job.simulation.layers
    if options.runtime != "onnxruntime" and job.workload.precision == "fp32":
        half = "bf16" if job.gpu.capability >= (8, 0) else "fp16"
        words, precision = ("Mixed precision", f"amp-{half}") if training else ("Half precision", half)
        yield change(words, "less precise arithmetic", precision=precision)
    if training and not options.freeze and (early := early_modules(rows)):
        yield change("Freeze the first half", "those layers don't learn", freeze=tuple(early))
    if training and options.optimizer in ("adamw", "adam", "sgd-momentum"):
        leaner = "sgd" if options.optimizer == "sgd-momentum" else "sgd-momentum"
        yield change("A leaner optimizer", "needs retuning", optimizer=leaner)
    if options.runtime == "torch":
        if training and not options.checkpoint:
            tries = [
                change("Checkpoint the blocks", "a second forward pass", checkpoint=(b,)) for b in repeated_blocks(rows)
            ]
            yield from sorted(tries, key=lambda each: job.with_options(replace(options, **each.settings)).demand.full)[
                :1
            ]
        if options.attention != "fused" and (
            options.attention == "eager" or any(row.type == "Softmax" for row in rows)
        ):
            yield change("Fused attention", "use scaled_dot_product_attention", attention="fused")
        if options.allocator == "default":
            yield change("Expandable segments", "set in PYTORCH_ALLOC_CONF", allocator="expandable-segments")
    if options.runtime == "onnxruntime" and options.arena != "same-as-requested":
        yield change("An arena that grows exactly", "set arena_extend_strategy", arena="same-as-requested")
    yield from _smaller_input(job)


def _smaller_input(job: Job) -> Iterator[_Change]:
    """The first round size that the network accepts, from three quarters of the present one down."""
    try:
        size = job.front_end.size(job.options)
    except MemestError:
        return
    for smaller in dict.fromkeys((size * 3 // 4 // 32 * 32, size * 3 // 4, size // 2)):
        try:
            workload = job.with_options(options := job.front_end.with_size(job.options, max(smaller, 1))).workload
        except MemestError:
            continue
        if smaller:
            shapes = {each.name: "x".join(map(str, each.shape)) for each in workload.inputs}
            named = (shape if len(shapes) == 1 else f"{name}:{shape}" for name, shape in shapes.items() if shape)
            flags = " ".join(f"--input {quote(each)}" for each in named)
            settings = {"inputs": options.inputs, "dims": options.dims}
            yield _Change(f"A smaller input, {smaller}", flags, settings, "less detail")
            return


def _accumulation(job: Job, wanted: int, fitting: int) -> Iterator[Advice]:
    """Even passes that add up to the wanted batch. Gradients then stay through every forward pass."""
    if job.options.mode != "train" or not 0 < fitting < wanted:
        return
    accumulating = job.with_options(replace(job.options, accumulate=True))
    if most := largest_batch(accumulating, wanted).pick:
        passes = -(-wanted // most)
        each = -(-wanted // passes)
        words = f"Accumulate {passes} passes of {each} for a batch of {passes * each}"
        allocated = accumulating.at_batch(each).usage().allocated
        yield Advice(words, f"--accumulate --batch {each}", allocated, each, "BatchNorm sees one pass at a time")
