"""Answers nvidia-smi for the pretend GPU. This machine may have no such program, or another card."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from collections.abc import Callable
from typing import Any

import torch

from memest.patching.patches import TracePatches
from memest.units import MIB

_COMMAND = re.compile(r"(^|[;|&]\s*)\s*(?:/[\w/]+/)?nvidia-smi\b((?:(?!\d?>)[^;|&<])*)")
_UNKNOWN = "[N/A]"  # as nvidia-smi prints it


def answer_nvidia_smi(patches: TracePatches) -> None:
    def popen(original: Callable[..., None], process: Any, args: Any, *rest: Any, **kwargs: Any) -> None:
        words = [os.fsdecode(args)] if isinstance(args, str | bytes | os.PathLike) else [*map(os.fsdecode, args)]
        if kwargs.get("shell") and _COMMAND.search(words[0]):
            args = _COMMAND.sub(lambda found: f"{found[1]}{shlex.join(_printing(shlex.split(found[2])))} ", words[0])
        elif words and os.path.basename(words[0]) == "nvidia-smi":
            args = _printing(words[1:])
        original(process, args, *rest, **kwargs)

    if os.name == "posix":  # the answer is printed by printf
        patches.wrap(subprocess.Popen, "__init__", popen)


def _printing(arguments: list[str]) -> list[str]:
    return ["printf", "%s\\n", *lines] if (lines := _lines(" ".join(arguments))) else ["true"]


def _lines(arguments: str) -> list[str]:
    chosen = re.search(r"(?:-i|--id)[= ]?([\d,]+)", arguments)
    indices = chosen[1].split(",") if chosen else [*map(str, range(torch.cuda.device_count()))]
    query = re.search(r"--query-([\w-]+)[= ]((?:[\w.]|,\s*)+)", arguments)
    if not query:
        return [f"GPU {index}: {torch.cuda.get_device_name()} (UUID: GPU-{index})" for index in indices]
    fields = re.split(r",\s*", query[2])
    rows = [[_reading(field, index) for field in fields] for index in indices]
    header = ", ".join(f"{field} [{unit}]" if unit else field for field, (_, unit) in zip(fields, rows[0]))
    has_units = "nounits" not in arguments
    lines = [", ".join(f"{value} {unit * has_units}".strip() for value, unit in row) for row in rows]
    return [header] * ("noheader" not in arguments) + lines * (query[1] == "gpu")  # no other process uses it


def _reading(field: str, index: str) -> tuple[object, str]:
    """The value and its unit."""
    if field in ("memory.total", "memory.free", "memory.used"):
        free, total = torch.cuda.mem_get_info()
        return {"total": total, "free": free, "used": total - free}[field.removeprefix("memory.")] // MIB, "MiB"
    if field in ("name", "gpu_name"):
        return torch.cuda.get_device_name(), ""
    if field == "compute_cap":
        return "{}.{}".format(*torch.cuda.get_device_capability()), ""
    if unit := {"utilization": "%", "fan": "%", "power": "W", "clocks": "MHz"}.get(field.partition(".")[0]):
        return 0, unit
    others = {"index": index, "uuid": f"GPU-{index}", "count": torch.cuda.device_count(), "temperature.gpu": 0}
    return others.get(field, _UNKNOWN), ""
