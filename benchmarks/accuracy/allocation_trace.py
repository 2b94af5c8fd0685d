"""Records each allocation and free on the GPU, with the modules and operators that caused it."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile, record_function

CUDA_DEVICE_TYPE = 1
call_module = torch.nn.Module.__call__


def call_with_label(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    with record_function(type(module).__name__):
        return call_module(module, *args, **kwargs)


def memory_events(chrome_events: list[dict[str, Any]]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields each memory event of the profiler, with the calls that were running."""
    running: list[dict[str, Any]] = []
    for event in sorted((e for e in chrome_events if "ts" in e), key=lambda e: (e["ts"], -e.get("dur", 0))):
        running = [call for call in running if call["ts"] + call["dur"] >= event["ts"]]
        if event.get("cat") in ("cpu_op", "user_annotation"):
            running.append(event)
        elif event["name"] == "[memory]" and event["args"]["Device Type"] == CUDA_DEVICE_TYPE:
            names = (call["name"].rpartition(":")[2].strip() for call in running)
            yield event["args"], ">".join(dict.fromkeys(names))


@contextmanager
def allocations_written_to(path: Path) -> Iterator[None]:
    torch.cuda.memory._record_memory_history(context=None, clear_history=True)
    labelled = mock.patch.object(torch.nn.Module, "__call__", call_with_label)
    with labelled, profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        yield
    history = torch.cuda.memory._snapshot()["device_traces"][0]  # type: ignore[no-untyped-call]
    torch.cuda.memory._record_memory_history(None)
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        causes = memory_events(json.loads(Path(folder, "trace.json").read_text())["traceEvents"])
    lines = ["event,address,requested,block,total_allocated,cause"]
    for event in history:
        if event["action"] == "segment_alloc":
            lines.append(f"segment,{event['addr']},{event['size']},,,")
        elif event["action"] in ("alloc", "free_completed"):
            seen, cause = next(causes, ({"Bytes": 0, "Total Allocated": 0}, "not profiled"))
            action = event["action"].removesuffix("_completed")
            lines.append(
                f"{action},{event['addr']},{event['size']},{abs(seen['Bytes'])},{seen['Total Allocated']},{cause}"
            )
    path.write_text("\n".join(lines) + "\n")
