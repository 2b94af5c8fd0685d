"""The parts that the answers of all commands are made of."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from memest.notes import Note, Setting
from memest.report.sections.heading import work_text
from memest.report.sections.memory import phase_text, place_text
from memest.report.sections.planning import best_first, leaks
from memest.report.sections.run import peak_step
from memest.report.text import shape_text
from memest.report.view import View
from memest.result import Advice, Estimate, Fit
from memest.units import format_size

Tone = Literal["good", "doubtful", "bad", "plain"]

NOT_SURE = "Not sure: memest didn't see the whole job."
_RUNTIME_NAMES = {"torch": "PyTorch", "onnxruntime": "ONNX Runtime", "keep-all": "the framework"}
_OPTIMIZER_NAMES = {"adamw": "AdamW"}


class Answer(NamedTuple):
    tone: Tone
    verdict: str
    details: list[str]

    @property
    def sentences(self) -> list[str]:
        return [self.verdict, *self.details]


def script_error(result: Estimate) -> str:
    """The line of the traceback that names the exception: the first after the last frame."""
    lines = result.coverage.error.strip().splitlines() if result.coverage else []
    last_frame = max((index for index, line in enumerate(lines) if line.startswith('  File "')), default=0)
    return next((line for line in lines[last_frame:] if line and not line.startswith(" ")), "")


def each_gpu(result: Estimate) -> str:
    devices = result.settings.get("devices", 1)
    return f"on each of {devices:,} GPUs" if devices > 1 else ""


def room(result: Estimate) -> str:
    """Where the job is to fit."""
    if isinstance(result, Fit) and result.preallocation and result.preallocation.works:
        return f"in a pool of {result.preallocation.asked:g} of the {result.step.gpu}"
    if result.verdict and result.verdict.memory_fraction is not None:
        return f"within PyTorch's memory fraction of {result.verdict.memory_fraction:.3g} of the {result.step.gpu}"
    if result.verdict and result.settings.get("memory"):
        return f"in {format_size(result.verdict.memory)} {each_gpu(result)}".strip()
    return f"{each_gpu(result)} ({result.step.gpu})" if each_gpu(result) else f"on the {result.step.gpu}"


def peak_text(view: View, opening: str = "The peak") -> str:
    result = view.result
    runs_out = leaks(result)
    if runs_out and result.verdict and result.verdict.headroom < 0:  # the skipped steps' growth is counted
        opening += " with the leak"
    elif runs_out or script_error(result):
        opening += " so far"
    sizes, process, cache = f"{format_size(result.peak.allocated)} allocated", format_size(result.peak.process), ""
    if result.verdict is None or result.peak.process <= min(result.verdict.memory, result.verdict.needed):
        sizes += f" ({process} in nvidia-smi)"
    elif result.peak.process <= result.verdict.memory:  # else this card would never show it
        keeper = _RUNTIME_NAMES[result.step.runtime]
        cache = f"With memory to spare, {keeper} keeps a cache, so nvidia-smi shows up to {process}."
    step = peak_step(result)
    during = "" if step in ("", phase_text(result.peak.phase)) else f"during {'the ' * step.endswith('step')}{step}, "
    during = f"in the {step} stage, " if during and result.has_stage_peaks else during
    peak = f"{opening} is {sizes}, {during}{place_text(view, result.peak)}."
    return " ".join(filter(None, (peak, view.worded(result.bound), cache)))


def inference_text(view: View) -> Iterator[str]:
    if peak := view.result.inference:
        sizes = f"{format_size(peak.allocated)} allocated ({format_size(peak.process)} in nvidia-smi)"
        text = "For inference ({}), the peak is {}{}."
        yield view.worded(Note(text, Setting("mode", "infer"), "at least " * peak.incomplete, sizes))


def assumed(result: Estimate) -> dict[str, str]:
    """What memest chose for each option that was left to it."""
    step = result.step
    words = {
        "mode": work_text(result),
        "runtime": _RUNTIME_NAMES[step.runtime],
        "batch": f"batch {result.batch}",
        "inputs": f"an input size of {shape_text(result.inputs[0].shape[1:])}" if result.inputs else "",
        "precision": step.precision,
        "optimizer": _OPTIMIZER_NAMES.get(step.optimizer, step.optimizer),
        "parallel": str(result.settings.get("parallel")).upper(),
        "gpu": f"{_article(step.gpu)} {step.gpu}",
    }
    return {name: words[name] for name in result.assumed}


def _article(card: str) -> str:
    """A card's name starts with letters that are read one by one, or with NVIDIA."""
    return "an" if card[:1] in "AEFHILMNORSX" else "a"


def search_text(result: Estimate) -> Iterator[str]:
    """A search in a CUDA graph's pool can make a job fail. That is a doubt, so only a sure answer says it can't."""
    if not (search := result.benchmark_search):
        return
    is_sure = not result.incomplete
    if search.allocated <= result.peak.allocated and search.process <= result.peak.process:
        if is_sure:
            yield "The search of cudnn.benchmark stays below these figures, and can't make the job fail."
        return
    allocated, process = (format_size(result.highest(reading)) for reading in ("allocated", "process"))
    yield (
        "While cudnn.benchmark searches for the fastest convolutions, max_memory_allocated may reach about "
        f"{allocated}, and nvidia-smi may show {process} for a moment."
    ) + " The search takes only what is free, so it can't make the job fail." * is_sure


def best_change(view: View) -> Iterator[str]:
    """Each cause with its cure. Then the best other change: one that makes the job fit beats one that only helps."""
    tips = best_first(view.result)
    for tip in tips:
        if not tip.estimated and (tip.cause or leaks(view.result)):
            yield f"{tip.cause} {tip.change}: {tip.note}.".lstrip()
    if tips and not leaks(view.result) and (tips[0].estimated or not tips[0].cause):
        yield from filter(None, [tips[0].cause])
        flags = f" ({view.worded(tips[0].flags)})" if tips[0].flags else ""
        yield f"What helps most: {tips[0].change}{flags}. {_effect(view.result, tips[0])}"


def _effect(result: Estimate, tip: Advice) -> str:
    if not tip.estimated:
        return "memest can't estimate by how much."
    allocated = f"{format_size(tip.allocated)} allocated"
    if tip.incomplete:
        batch = f", and the largest batch at most {tip.batch}" if tip.batch else ""
        return f"The peak is then at least {allocated}{batch}."
    if tip.reaches_goal and not isinstance(result, Fit):
        return f"That is enough: the peak is then {allocated}."
    if tip.batch:
        return f"The largest batch is then {tip.batch}."
    still_short = result.verdict is not None and not result.verdict.fits
    return f"The peak is then {allocated}{', which is still too much' * still_short}."
