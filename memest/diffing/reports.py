"""What a diff needs of a JSON report, from this version of memest or an earlier one."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from memest.diffing.files import HOW_TO_MAKE_ONE, read_report
from memest.errors import OptionError
from memest.report import render
from memest.report.sections.memory import phase_text
from memest.result import Estimate, LayerMemory, Leak, TensorInfo
from memest.units import quote
from memest.version import VERSION

Value = TypeVar("Value")
Json = Mapping[str, Any]

_SIZES = ("activation", "saved", "weights")


class Card(NamedTuple):
    """A row of `compare`."""

    verdict: str
    allocated: int
    need: int
    largest_batch: int | None


class TensorGroup(NamedTuple):
    source: str
    size: int  # of its largest tensor
    total: int


@dataclass(frozen=True, kw_only=True)
class Report:
    facts: Mapping[str, Any]  # the model, the step and the settings, each by its name in Python
    card: str
    batch: int  # that of the figures
    inputs: tuple[TensorInfo, ...]
    solved: str  # what `fit` searched for, "batch" or "size"; empty for another command
    pick: int  # what it found; 0 if nothing fits
    fills_memory: bool  # nothing else limited the pick
    allocated: int
    need: int | None  # None without a verdict, and for a job that fails whatever the memory
    memory: int  # that the verdict is for; 0 without one
    verdict: str  # "fits", "does not fit", "not sure" or empty
    doubts: tuple[str, ...]  # why the real job may take more than these figures
    leak: Leak | None
    phase: str  # where the peak falls
    parts: Mapping[str, int]
    steps: Mapping[str, int]  # the peak of each kind of step
    layers: tuple[LayerMemory, ...]
    lacks_layers: bool  # --top left some out
    by_line: Mapping[str, int] | None  # what each line has alive at the peak; None in an early report
    largest_tensors: tuple[TensorGroup, ...]
    code: Mapping[str, str]
    cards: Mapping[str, Card]

    @property
    def peak_step(self) -> str:
        """The kind of step that holds the peak, and that the layers are from. The first trains as the others do."""
        return max(self.steps, key=self.steps.__getitem__, default="").replace("first step", "training")

    def on(self, card: str) -> Report:
        row = self.cards[card]
        need = None if self.need is None else row.need
        return replace(self, card=card, allocated=row.allocated, need=need, verdict=row.verdict)


def report_from(given: object) -> Report:
    """Takes a result, or the path of its JSON."""
    if isinstance(given, Estimate):
        return _report(json.loads(render(given, "json")))
    if not isinstance(given, str | os.PathLike):
        raise OptionError(f"diff takes results of memest or the paths of their JSON reports, not {quote(given)}.")
    found = read_report(path := os.fsdecode(given))
    if not (release := _release(found["version"])) or release > _release(VERSION):
        raise OptionError(
            f"{path!r} is a report of version {quote(found['version'])}, which memest {VERSION} doesn't know. "
            "Upgrade memest, or make the report again with this version."
        )
    try:
        return _report(found)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        fault = f"it has no field {error}" if isinstance(error, KeyError) else "a field has the wrong type"
        raise OptionError(f"{path!r} is a damaged report: {fault}. {HOW_TO_MAKE_ONE}") from None


def _release(version: object) -> tuple[int, ...]:
    """Releases that differ only in their third number write the same fields."""
    match = re.match(r"(\d{1,9})\.(\d{1,9})", version) if isinstance(version, str) else None
    return tuple(map(int, match.groups())) if match else ()


def _report(found: Json) -> Report:
    peak, verdict, solved = found["peak"], found["verdict"], _typed(found.get("solved", ""), str)
    layers = tuple(map(_layer, found["layers"]))
    leak = _leak(found["leak"]) if found["leak"] else None
    has_need = verdict and not (verdict["reason"] and verdict["headroom"] >= 0)
    incomplete = bool(found["incomplete"])
    by_line = found.get("peak_by_line")
    return Report(
        facts=_facts(found),
        card=_typed(found["step"]["gpu"], str),
        batch=_typed(found["batch"] or found.get("smallest_batch", 1), int),
        inputs=tuple(map(_tensor, found["inputs"])),
        solved=solved,
        pick=_typed(found[solved] or 0, int) if solved else 0,
        fills_memory=found.get("limited_by") == "memory",
        allocated=_typed(peak["allocated"], int),
        need=_typed(verdict["memory"] - verdict["headroom"], int) if has_need else None,
        memory=_typed(verdict["memory"], int) if verdict else 0,
        verdict=_verdict(verdict, incomplete) if verdict else "",
        doubts=_doubts(found, leak),
        leak=leak,
        phase=phase_text(_typed(peak["phase"], str)),
        parts={kind: _typed(size, int) for kind, size in peak["breakdown"].items()},
        steps={_typed(step["kind"], str): _typed(step["allocated"], int) for step in found["step_peaks"]},
        layers=layers,
        lacks_layers=any(sum(getattr(row, name) for row in layers) < found["totals"][name] for name in _SIZES),
        by_line=None if by_line is None else {line: _typed(size, int) for line, size in by_line.items()},
        largest_tensors=tuple(map(_tensor_group, found["largest_tensors"])),
        code={line: _typed(code, str) for line, code in found["source_lines"].items()},
        cards={_typed(card["gpu"], str): _card(card, incomplete) for card in found.get("cards", ())},
    )


def _typed(value: object, kind: type[Value]) -> Value:
    if not isinstance(value, kind):
        raise TypeError(value)
    return value


def _facts(found: Json) -> dict[str, Any]:
    """The step has the defaults filled in, so it replaces the settings of the same name."""
    settings = {name: value for name, value in found["settings"].items() if name not in ("gpu", "batch", "inputs")}
    step = {"devices": settings.get("devices", 1)} | {name: x for name, x in found["step"].items() if name != "gpu"}
    arguments = tuple(_typed(word, str) for word in found["arguments"])
    return {"model": found["model"], "arguments": arguments, **settings, **step, "memest": found["version"]}


def _tensor(found: Json) -> TensorInfo:
    return TensorInfo(found["name"], tuple(found["shape"]), found["dtype"])


def _tensor_group(found: Json) -> TensorGroup:
    """An early report lists each tensor apart."""
    size = _typed(found["size"], int)
    return TensorGroup(_typed(found["source"], str), size, _typed(found.get("total", size), int))


def _layer(found: Json) -> LayerMemory:
    name, kind, module = (_typed(found[field], str) for field in ("name", "type", "module"))
    activation, saved, weights = (_typed(found[field], int) for field in _SIZES)
    return LayerMemory(name, kind, tuple(map(_tensor, found["outputs"])), activation, saved, weights, module=module)


def _leak(found: Json) -> Leak:
    return Leak(_typed(found["per_step"], int), found["source"], found["steps_seen"], found["out_of_memory_step"])


def _verdict(found: Json, incomplete: bool) -> str:
    """An early report has no `unsure`, and may say that an incomplete job fits."""
    if found.get("unsure") or (found["fits"] and incomplete):
        return "not sure"
    return "fits" if found["fits"] else "does not fit"


def _card(found: Json, incomplete: bool) -> Card:
    sizes = _typed(found["allocated"], int), _typed(found["needed"], int)
    return Card(_verdict(found, incomplete), *sizes, found["largest_batch"])


def _doubts(found: Json, leak: Leak | None) -> tuple[str, ...]:
    """In an early report, the doubts can't be told from the other warnings."""
    doubts = list(found.get("doubts", found["warnings"] if found["incomplete"] else ()))
    if leak and leak.is_serious:
        doubts.insert(0, f"Memory {leak.growth}")
    elif found["verdict"] and found["verdict"]["reason"]:
        doubts.insert(0, found["verdict"]["reason"])
    if not doubts and (found["incomplete"] or (found["coverage"] and found["coverage"]["error"])):
        doubts.append("memest didn't see the whole job.")
    return tuple(_typed(doubt, str) for doubt in doubts)
