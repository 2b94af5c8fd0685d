"""Calls that the default exporter's optimiser removes, although PyTorch runs them.

The call that follows a removed one still names it as its argument, in the node's metadata.
"""

from __future__ import annotations

import re
from dataclasses import replace
from functools import lru_cache

from memest.from_onnx.layers.draft import Draft
from memest.from_onnx.layers.network import VIEWS, Layer
from memest.from_onnx.layers.source.frames import recorded_stack

_ARGUMENT = re.compile(r"%(?![pbc]_|sym_|scalar_tensor)(\w+)")  # not a weight, a size or a number
_NUMBER = re.compile(r"_\d+$")  # of a call among those of its operator
_NEUTRAL_ARITHMETIC = ("mul", "div", "add", "sub")
_CLAMPS = {"relu": "Relu", "hardtanh": "Clip", "clamp": "Clip"}
_STRIDING_VIEWS = ("Transpose", "Slice", "Split", "Expand")


def removed_calls(draft: Draft, layer: Layer) -> dict[str, str]:
    """Maps each input that had passed through a removed call to that call's name, such as "clone_3"."""
    arguments = [name for name in _arguments(layer.recorded_call) if name not in layer.inputs]
    if not arguments:
        return {}
    named = _arguments(layer.recorded_call)
    inputs = (name for name in layer.inputs if name and name not in named and name not in draft.roles)
    return {name: argument for name, argument in zip(inputs, arguments) if argument not in draft.tensors}


@lru_cache(maxsize=16384)
def _arguments(recorded_call: str) -> tuple[str, ...]:
    return tuple(_ARGUMENT.findall(recorded_call.partition("(args = ")[2]))


def is_strided_view(draft: Draft, name: str) -> bool:
    """A clone of such a tensor is `.contiguous()`. Any other clone is a Dropout in eval mode."""
    maker = draft.maker_before(name, "Reshape", "Squeeze", "Unsqueeze")
    if maker and maker.op == "Gather":
        return not draft.shape(maker.inputs[1])
    return maker is not None and maker.op in _STRIDING_VIEWS


def restore_removed_calls(draft: Draft) -> None:
    restored: dict[str, str] = {}  # maps each removed call's name to its result
    layers: list[Layer] = []
    for layer in draft.network.layers:
        if layer.recorded_call and (removed := removed_calls(draft, layer)):
            for before in _restored_before(draft, layer, removed, restored):
                layers.insert(_place_of(before, layer, layers), before)
        layers.append(layer)
    added = [copy for name in draft.network.graph.outputs if (copy := _restored_output(draft, name))]
    if restored or added:
        layers += added
        draft.network.layers = layers
        draft.commit()
    # Keys or values that are joined to an empty tensor enter a cache, which stays until forward returns.
    joined = [name for call, name in restored.items() if call.startswith("cat") and len(draft.shape(name)) == 4]
    if joined and any(draft.each("Attention", "Softmax")):
        draft.network.layers[-1].variables += tuple(joined)


def _restored_before(draft: Draft, reader: Layer, removed: dict[str, str], restored: dict[str, str]) -> list[Layer]:
    """The layers to add. The reader is made to read their results."""
    added, results = [], {}
    for name, call in removed.items():
        if call.partition("_")[0] == "pad" and reader.op == "Conv":
            reader.attributes = {**reader.attributes, "padded_first": True}
        elif layer := _layer_for(draft, reader, name, call):
            if call not in restored:
                restored[call] = draft.add_tensor(name, call)
                added.append(replace(layer, outputs=(restored[call],)))
            results[name] = restored[call]
    reader.inputs = tuple(results.get(x, x) for x in reader.inputs)
    return added


def _layer_for(draft: Draft, reader: Layer, name: str, call: str) -> Layer | None:
    """The layer that stands for a removed call. The caller gives it its output."""
    operator = call.partition("_")[0]
    if op := _stand_in(draft, reader, name, operator):
        is_apart = op == "Contiguous" or _follows_its_maker(draft, reader, name, operator)
        scope = _caller(draft, reader, name) if is_apart else reader.calling_scope
        return Layer(f"node_{call}", op, (name,), (), {}, scope)
    twin = _merged_with(draft, reader, name, call)
    return twin and replace(twin, name=f"node_{call}", scope=reader.calling_scope, recorded_call="", stack_trace="")


def _merged_with(draft: Draft, reader: Layer, name: str, call: str) -> Layer | None:
    """The optimiser keeps one of two equal calls on the same tensor, as where two branches start with a ReLU."""
    maker = draft.maker(name)
    if not maker or maker.op in VIEWS or len(maker.outputs) > 1 or not draft.is_activation(name):
        return None
    if reader.op != "BatchNorm" and "batch_norm" in reader.origin:  # it names the layer that it was folded into
        return None
    is_another_call = maker.recorded_call and not maker.recorded_call.startswith(f"%{call} ")
    return maker if is_another_call and maker.origin == _NUMBER.sub("", call) else None


def _follows_its_maker(draft: Draft, reader: Layer, name: str, operator: str) -> bool:
    """Whether the line that makes a tensor has this arithmetic too, as in `out = self.act(x) * 1.0`."""
    maker, module = draft.maker(name), ("", *_caller(draft, reader, name))[-1]
    frames = recorded_stack(maker.stack_trace, maker.scope) if maker and maker.stack_trace else ()
    operators = (each for x in frames if x.module == module and x.statement for each in x.statement.operators)
    return any(each.lower().startswith(operator) for each in operators)


def _restored_output(draft: Draft, name: str) -> Layer | None:
    """No call follows the last one, as in `logits / 1.0`, but the graph's output keeps its name."""
    call, maker = draft.tensors[name].metadata.get("pkg.torch.onnx.original_node_name", ""), draft.maker(name)
    if call.partition("_")[0] not in _NEUTRAL_ARITHMETIC or not maker or not maker.recorded_call:
        return None
    if maker.recorded_call.startswith(f"%{call} ") or maker.outputs != (name,) or draft.readers(name):
        return None
    maker.outputs = (draft.add_tensor(name, call),)
    return Layer(f"node_{call}", "Copy", maker.outputs, (name,), {}, maker.calling_scope)


def _place_of(added: Layer, reader: Layer, earlier: list[Layer]) -> int:
    """It runs before the module that takes its result starts, and as a left operand before those to its right."""
    place, trace, taker = len(earlier), reader.stack_trace, reader.scope[: len(added.scope) + 1]
    while place and taker != added.scope and earlier[place - 1].scope[: len(taker)] == taker:
        if not set(added.inputs).isdisjoint(earlier[place - 1].outputs):
            break
        place -= 1
    while trace and place and added.outputs[0] == reader.inputs[0]:
        other = earlier[place - 1]
        is_called_here = len(other.scope) > len(reader.scope) and (other.stack_trace or trace).startswith(trace)
        if not is_called_here or not set(added.inputs).isdisjoint(other.outputs):
            break
        place -= 1
    return place


def _stand_in(draft: Draft, reader: Layer, name: str, operator: str) -> str | None:
    if operator in (*_NEUTRAL_ARITHMETIC, "cat", "pad") and draft.is_activation(name):
        return "Contiguous" if operator == "cat" and is_strided_view(draft, name) else "Copy"
    if operator in _CLAMPS and reader.op in ("Relu", "Clip"):  # the optimiser makes one node of two in a row
        return _CLAMPS[operator]
    # Before _unsafe_view, the clone is the copy that the rule of Reshape makes.
    is_contiguous_call = operator == "clone" and reader.origin != "_unsafe_view" and is_strided_view(draft, name)
    return "Contiguous" if is_contiguous_call else None


def _caller(draft: Draft, reader: Layer, name: str) -> tuple[str, ...]:
    """The modules that run both the tensor's maker and its reader."""
    maker = draft.maker(name)
    return tuple(path for path in reader.scope if maker and path in maker.scope)
