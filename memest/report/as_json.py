"""The whole result as JSON, with bytes as integers."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from memest.report.answer import answer
from memest.report.view import View
from memest.version import VERSION

# These only serve the other formats, and the first three would more than double the text.
_LEFT_OUT = ("moments", "window", "run", "is_traced", "runs_own_loop", "is_command", "snapshot")


def write(view: View) -> str:
    result = view.result
    found = _plain(replace(result, layers=tuple(view.rows), peak=replace(result.peak, layer_index=view.peak_row)))
    first = {"version": VERSION, "model": result.model, "answer": answer(view).sentences}
    layers = found.pop("layers")
    return dump(first | {name: found[name] for name in ("verdict", "peak")} | found | {"layers": layers})


def dump(value: object) -> str:
    """Each field, and each item of a list, gets one line. That greps well, and is five times faster than `indent`."""
    lines = []
    for name, field in _plain(value).items():
        if isinstance(field, list) and field:
            items = ",\n".join(f"    {json.dumps(item)}" for item in field)
            lines.append(f'  "{name}": [\n{items}\n  ]')
        else:
            lines.append(f'  "{name}": {json.dumps(field)}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _plain(value: Any) -> Any:
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None  # JSON has no infinity
    if is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in fields(value) if f.name not in _LEFT_OUT}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple | list) else int(value)
