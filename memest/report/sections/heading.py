"""What was estimated: the model, the step, the inputs and the options."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from memest.options import flag_of
from memest.report.text import shape_text
from memest.report.view import View
from memest.result import Comparison, Estimate, Fit
from memest.units import GIB, MIB

_MOST_INPUTS = 4  # a decoder has two for each of its layers
_SIZES = ("memory", "context", "workspace_limit")


def facts(view: View) -> list[tuple[str, str]]:
    """Each fact with its label."""
    result = view.result
    labelled = {
        "Step": _step_text(result),
        "Inputs": _inputs_text(result),
        "Arguments": shlex.join(result.arguments),
        "Options": _options_text(view),
    }
    return [(label, text) for label, text in labelled.items() if text]


def work_text(result: Estimate) -> str:
    if result.settings.get("generate"):
        return "generation"
    return "training" if result.step.mode == "train" else "inference"


def _step_text(result: Estimate) -> str:
    step = result.step
    words = [work_text(result), step.runtime, step.precision]
    if step.mode == "train":
        words.append("no optimizer" if step.optimizer == "none" else step.optimizer)
    if step.mode == "train" and result.kind != "script":  # a script computes its own loss
        words.append(f"{step.loss or 'no'} loss")
    if not isinstance(result, Comparison):
        devices = result.settings.get("devices", 1)
        words.append(f"on {step.gpu}" if devices == 1 else f"on {devices} x {step.gpu}")
    return ", ".join(filter(None, words))


def _inputs_text(result: Estimate) -> str:
    shown = [f"{tensor.name} {shape_text(tensor.shape)} {tensor.dtype}" for tensor in result.inputs[:_MOST_INPUTS]]
    more = len(result.inputs) - len(shown)
    return ", ".join(shown) + (f", and {more} more" if more else "")


def _options_text(view: View) -> str:
    settings = {name: _as_typed(name, value) for name, value in _settings(view.result).items()}
    if view.keywords:
        return ", ".join(f"{name}={value!r}" for name, value in settings.items())
    return shlex.join(word for name, value in settings.items() for word in _words(flag_of(name), value))


def _settings(result: Estimate) -> dict[str, Any]:
    """Those that would give this report again. The card or the batch that was searched for is not one of them."""
    settings = {name: value for name, value in result.settings.items() if value not in (None, (), {})}
    if isinstance(result, Comparison):
        settings.pop("gpu", None)
    if isinstance(result, Fit) and result.solved == "batch":
        settings.pop("batch", None)
    return settings


def _as_typed(name: str, value: Any) -> Any:
    if name in _SIZES and value and not value % MIB:
        return f"{value // MIB}MiB" if value % GIB else f"{value // GIB}GiB"
    if name == "torch_version":
        return ".".join(map(str, value))
    if isinstance(value, tuple):
        return value[0] if len(value) == 1 else list(value)
    return value


def _words(flag: str, value: Any) -> Iterator[str]:
    if isinstance(value, bool):
        yield flag if value else flag.replace("--", "--no-")
    elif isinstance(value, Mapping):
        separator = "x" if flag == "--shape" else ","
        for key, each in value.items():
            yield from (flag, f"{key}={separator.join(map(str, each)) if isinstance(each, tuple) else each}")
    else:
        for each in value if isinstance(value, list) else [value]:
            yield from (flag, str(each))
