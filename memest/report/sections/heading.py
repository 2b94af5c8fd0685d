"""What was estimated: the model, the step, the inputs and the options."""

from __future__ import annotations

import shlex
from typing import Any

from memest.notes import Setting, Together
from memest.options import TABLE
from memest.report.text import shape_text
from memest.report.view import View
from memest.result import Comparison, Estimate, Fit
from memest.units import GIB, MIB

_MOST_INPUTS = 4  # a decoder has two for each of its layers


def facts(view: View) -> list[tuple[str, str]]:
    """Each fact with its label."""
    result = view.result
    labelled = {
        "Step": _step_text(result),
        "Inputs": _inputs_text(result),
        "Command" if result.is_command else "Arguments": shlex.join(result.arguments),
        "Options": _options_text(view),
    }
    return [(label, text) for label, text in labelled.items() if text]


def work_text(result: Estimate) -> str:
    if result.settings.get("generate") or result.has_stage_peaks:
        return "generation"
    return "training" if result.step.mode == "train" else "inference"


def _step_text(result: Estimate) -> str:
    step = result.step
    words = [work_text(result), step.runtime, step.precision]
    if step.mode == "train":
        words.append("no optimizer" if step.optimizer == "none" else step.optimizer)
    if step.mode == "train" and not result.runs_own_loop:  # a script computes its own loss
        words.append(f"{step.loss or 'no'} loss")
    if not isinstance(result, Comparison):
        words.append(f"on {step.gpu}" if step.devices == 1 else f"on {step.devices} x {step.gpu}")
    return ", ".join(filter(None, words))


def _inputs_text(result: Estimate) -> str:
    shown = [f"{x.name} {shape_text(x.shape)} {x.dtype}".rstrip() for x in result.inputs[:_MOST_INPUTS]]
    more = len(result.inputs) - len(shown)
    return ", ".join(shown) + (f", and {more} more" if more else "")


def _options_text(view: View) -> str:
    settings = (Setting(name, _as_typed(name, value)) for name, value in _settings(view.result).items())
    return view.worded(Together(settings))


def _settings(result: Estimate) -> dict[str, Any]:
    """Those that would give this report again. The card or the batch that was searched for is not one of them."""
    settings = {name: value for name, value in result.settings.items() if value not in (None, (), {})}
    if isinstance(result, Comparison):
        settings.pop("gpu", None)
    if isinstance(result, Fit) and result.solved == "batch":
        settings.pop("batch", None)
    return settings


def _as_typed(name: str, value: Any) -> Any:
    if TABLE[name].metavar == "SIZE" and value and not value % MIB:
        return f"{value // MIB}MiB" if value % GIB else f"{value // GIB}GiB"
    if name == "torch_version":
        return ".".join(map(str, value))
    return value
