"""The Python frames that were running for each layer."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import pairwise, takewhile
from typing import NamedTuple

from memest.from_onnx.graph import Node
from memest.from_onnx.layers.network import Layer
from memest.from_onnx.layers.source.statements import UNREADABLE, Statement, parse

_FRAME = re.compile(r'File "([^"\n]*)", line (\d{1,9}), in (\S+)(?:\n(?! *File ")(.*))?')
_RESULT_OF_A_CAST = re.compile(r"[( ]to(_\d+)?[,)]")
_NO_LINE = 0
_IN_TORCH_NN = re.compile(r"\bmodules[/\\](container|conv|linear|activation|batchnorm|normalization|pooling)\.py$")
_EXPORT_ROOT = "self._export_root("

Recorded = tuple[str, str, str, str]  # a frame's file, line, function and source
_SEQUENTIAL = ("container.py", "1", "forward", "input = module(input)")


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


def follows_a_cast_in_a_block(node: Node) -> bool:
    """Whether that code passes it the result of `.to()` or `.float()`, which leaves no node if it changes nothing."""
    trace = node.metadata.get("pkg.torch.onnx.stack_trace", "")
    return "<eval_with_key>" in trace and _RESULT_OF_A_CAST.search(trace) is not None


def stacks_of(layers: list[Layer]) -> list[Stack]:
    if not any(layer.stack_trace for layer in layers):
        frame_of = cache(Frame)
        return [tuple(map(frame_of, ("", *layer.scope))) for layer in layers]
    stacks = [recorded_stack(layer.stack_trace, layer.scope) for layer in layers]
    traced = [index for index, layer in enumerate(layers) if layer.stack_trace]
    for before, after in zip([-1, *traced], [*traced, len(layers)]):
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
    if _is_strict(recorded, modules):
        recorded, spare = list(_with_sequentials(recorded, modules)), len(recorded)
    elif spare < 0 and recorded and _IN_TORCH_NN.search(recorded[0][0]) and not scope[0].isdigit():
        # Code from `python -c` or `exec` leaves no frame, so these are the innermost ones.
        frames, depth = [*map(Frame, modules[:-spare])], -spare - 1
    for file, line, function, source in recorded:
        calls = (frames[-1].statement or UNREADABLE).calls if frames else {}
        if frames and spare > 0 and (function != "forward" or "forward" in calls or "apply" in calls):
            spare -= 1
        else:
            depth = min(depth + 1, len(scope))
        frames.append(Frame(modules[depth], f"{file}:{function}", int(line), parse(source) if source.strip() else None))
    return (*frames, *map(Frame, modules[depth + 1 :]))


def _is_strict(recorded: list[Recorded], modules: tuple[str, ...]) -> bool:
    """Where the exporter falls back on strict mode, it records no frame of PyTorch's own modules."""
    if not recorded or any(_IN_TORCH_NN.search(file) for file, *_ in recorded):
        return False
    forwards = sum(function == "forward" for _, _, function, _ in recorded)
    return _EXPORT_ROOT in recorded[0][3] or (forwards < len(modules) and any(map(_is_sequential, pairwise(modules))))


def _with_sequentials(recorded: list[Recorded], modules: tuple[str, ...]) -> Iterator[Recorded]:
    """The frames of a strict export, with those of nn.Sequential put back, and without the exporter's own."""
    sequentials = [*map(_is_sequential, pairwise(modules)), False]
    depth, calls_forward = 0, False
    for frame in (each for each in recorded if _EXPORT_ROOT not in each[3]):
        if frame[2] == "forward" and not calls_forward:
            while depth < len(modules) and sequentials[depth]:
                yield _SEQUENTIAL
                depth += 1
            depth += 1
        calls_forward = not parse(frame[3]).calls.keys().isdisjoint(("forward", "apply"))
        yield frame
    yield from (_SEQUENTIAL for _ in takewhile(bool, sequentials[depth:]))


def _is_sequential(pair: tuple[str, str]) -> bool:
    """It calls its numbered children itself. A ModuleList is never called, so it is in no scope."""
    module, called = pair
    return called.removeprefix(f"{module}.").isdigit()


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
    if layer.op == "Copy":
        return bool(statement.operators)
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
