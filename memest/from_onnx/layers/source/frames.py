"""The Python frames that were running for each layer."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from memest.from_onnx.graph import Node
from memest.from_onnx.layers.network import Layer
from memest.from_onnx.layers.source.statements import UNREADABLE, Statement, parse

_FRAME = re.compile(r'File "([^"\n]*)", line (\d{1,9}), in (\S+)(?:\n(?! *File ")(.*))?')
_NO_LINE = 0


class Frame(NamedTuple):
    module: str
    file: str = ""
    line: int = _NO_LINE
    statement: Statement | None = None  # None where the file has no source


Stack = tuple[Frame, ...]  # the model's own forward comes first


def trace_of(node: Node) -> str:
    """Inside `autocast` and `no_grad`, the exporter records code that it generated itself."""
    trace = node.metadata.get("pkg.torch.onnx.stack_trace", "")
    return trace if _FRAME.search(trace) and "<eval_with_key>" not in trace else ""


def stacks_of(layers: list[Layer]) -> list[Stack]:
    stacks = [recorded_stack(layer.stack_trace, layer.scope) for layer in layers]
    traced = [index for index, layer in enumerate(layers) if layer.stack_trace]
    for before, after in zip([-1, *traced], [*traced, len(layers)]) if traced else ():
        neighbours = stacks[before] if before >= 0 else (), stacks[after] if after < len(layers) else ()
        for index in range(before + 1, after):
            reads_the_last = before >= 0 and not set(layers[index].inputs).isdisjoint(layers[index - 1].outputs)
            stacks[index] = _between(layers[index], *neighbours, reads_the_last)
    return stacks


@lru_cache(maxsize=16384)
def recorded_stack(trace: str, scope: tuple[str, ...]) -> Stack:
    """Most modules have one frame. `super().forward(x)` and helper functions add more."""
    recorded, modules = _FRAME.findall(trace), ("", *scope)
    frames: list[Frame] = []
    spare, depth = len(recorded) - len(modules), -1
    for file, line, function, source in recorded:
        calls = (frames[-1].statement or UNREADABLE).calls if frames else {}
        if frames and spare > 0 and (function != "forward" or "forward" in calls or "apply" in calls):
            spare -= 1
        else:
            depth = min(depth + 1, len(scope))
        frames.append(Frame(modules[depth], f"{file}:{function}", int(line), parse(source) if source.strip() else None))
    return (*frames, *map(Frame, modules[depth + 1 :]))


def _between(layer: Layer, before: Stack, after: Stack, reads_the_last: bool) -> Stack:
    """For a layer that the exporter's optimiser made or removed. It has a line of its own, unless one shows it."""
    modules = ("", *layer.scope)
    earlier, later = (tuple(frame for frame in stack if frame.module in modules) for stack in (before, after))
    if earlier == later or (len(later) >= len(earlier) and _starts(later[-1], layer, after[len(later) :])):
        frames = later
    elif len(earlier) >= len(later) and reads_the_last and _ends(earlier[-1], layer):
        frames = earlier
    else:
        *outer, last = max(later, earlier, key=len)
        frames = (*outer, last._replace(line=_NO_LINE, statement=UNREADABLE) if last.statement else last)
    return (*frames, *map(Frame, modules[modules.index(frames[-1].module) + 1 :]))


def _ends(frame: Frame, layer: Layer) -> bool:
    """Whether the line of the layer before runs this one too."""
    statement = frame.statement or UNREADABLE
    if layer.op == "Contiguous":
        return "contiguous" in statement.calls or bool(statement.calls_of_variables)
    return layer.op == "Dropout" or (layer.module != frame.module and attribute_of(layer.module) in statement.calls)


def _starts(frame: Frame, layer: Layer, next_called: Stack) -> bool:
    """Whether the line of the next layer runs this one too: by name, in a loop over modules, or in a helper."""
    statement = frame.statement or UNREADABLE
    if layer.op == "Contiguous":
        return "contiguous" in statement.calls
    if not next_called or layer.op in ("Copy", "Dropout"):
        return False
    return attribute_of(layer.module) in statement.calls or attribute_of(next_called[0].module) not in statement.calls


def attribute_of(module: str) -> str:
    return module.rpartition(".")[2]
