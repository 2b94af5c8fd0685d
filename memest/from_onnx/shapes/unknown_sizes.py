"""Takes the sizes that no rule gives from --dim or --shape, or tells the user exactly what to pass."""

from __future__ import annotations

import re

from memest.errors import ShapeError
from memest.from_onnx.graph import Declared, Node, Shape, is_float
from memest.from_onnx.reading.facts import NOTHING, Fact, Facts, known
from memest.from_onnx.shapes import baked_batch
from memest.from_onnx.shapes.rules import resized
from memest.from_onnx.shapes.small_values import ELEMENTWISE, RESHAPES
from memest.from_onnx.shapes.trace import Trace
from memest.from_onnx.shapes.walk_state import WalkState
from memest.notes import N, Note, Placeholder, Setting, Text

_CARRIERS = RESHAPES | {"Concat"}
_SIZED_BY_FIRST_INPUT = ("Range", "ConstantOfShape", "HannWindow", "HammingWindow", "BlackmanWindow", "MelWeightMatrix")
_MAX_ARGUMENT = 64  # elements in a tensor of sizes, axes or pads


def dim_name(tensor: str) -> str:
    """The name under which --dim sets a tensor's size or value; safe to paste into a shell."""
    return re.sub(r"[^\w./:-]", "_", tensor)


def is_unknown_number(fact: Fact) -> bool:
    return fact.data is None and fact.size == 1 and fact.dtype != "string"


def _stated(walk: WalkState, tensor: str) -> Declared | None:
    return walk.program.declaration(tensor) if tensor in walk.program.value_info else None


def apply_dims(walk: WalkState, node: Node, outputs: Facts) -> Facts:
    """Puts the user's size in place of an upper bound, or of a length that the graph computes from its data."""
    first, tensor = outputs[0], next(filter(None, node.outputs), node.name)
    name, stated = dim_name(tensor), _stated(walk, tensor)
    if first.bound_axis is not None and stated and len(stated.dims or ()) == len(first.shape) and stated.dims:
        symbol = str(stated.dims[first.bound_axis])  # the file's own name for the size serves too
        name = symbol if symbol in walk.dims else name
    if name not in walk.dims:
        if first.bound_axis is not None:
            walk.bounded[name] = None
        return outputs
    walk.used.add(name)
    size = walk.dims[name]
    if first.bound_axis is None:
        return (known(size, first.dtype)._replace(shape=first.shape), *outputs[1:])
    return tuple(
        fact if fact.bound_axis is None else Fact(resized(fact.shape, fact.bound_axis, size), fact.dtype)
        for fact in outputs
    )


def fill(walk: WalkState, trace: Trace, node: Node, inputs: Facts, dtypes: tuple[str, ...] | None) -> Facts:
    """The outputs of a node that no rule settles. `dtypes` is None for an unknown operator."""
    op = f"{node.domain}.{node.op}".lstrip(".")
    if dtypes is None:
        walk.unknown[op] = None
    outputs, missing, symbols = [], [], {**walk.symbols, **walk.dims}
    for index, name in enumerate(node.outputs):
        stated = _stated(walk, name)
        dtype = (dtypes and dtypes[index]) or (stated and stated.dtype) or (inputs and inputs[0].dtype) or "float32"
        shape = _given(walk, name, inputs)
        if shape is None and dtypes is None and stated and stated.dims is not None and walk.trusts_declared:
            sizes = [symbols.get(dim) if isinstance(dim, str) else dim for dim in stated.dims]
            walk.used.update(dim for dim in stated.dims if isinstance(dim, str))
            shape = None if None in sizes else tuple(size or 0 for size in sizes)
        if shape is None and name:
            missing.append(name)
        fact = NOTHING if shape is None else Fact(shape, dtype)
        follows = walk.follows_batch and fact.shape[:1] == (walk.batch,) and any(each.probe for each in inputs)
        outputs.append(baked_batch.batched(fact, 0) if follows else fact)
    if not missing:
        return tuple(outputs)
    shapes = Setting("shapes", {dim_name(name): Placeholder("SHAPE") for name in missing[:4]})
    cure = Note("Give it with {}, where SHAPE is like 4x8x16.", shapes)
    if dtypes is None:
        unknown = "Node '{}' has the unknown operator {}, so its output's shape can't be worked out. {}"
        raise ShapeError(Note(unknown, node.name, op, cure))
    raise ShapeError(Note("The output size of node '{}' ({}) {}", node.name, node.op, _cause(trace, node, cure)))


def _given(walk: WalkState, name: str, inputs: Facts) -> Shape | None:
    key = name if name in walk.shapes else dim_name(name)
    if key not in walk.shapes:
        return None
    walk.used.add(key)
    shape = walk.shapes[key]
    has_batch = shape and any(fact.shape[:1] == (walk.batch,) for fact in inputs)
    return resized(shape, 0, walk.batch) if has_batch and walk.stated_batch in (None, shape[0]) else shape


def _cause(trace: Trace, node: Node, last_resort: Note) -> Text:
    for name in node.inputs[node.op not in _SIZED_BY_FIRST_INPUT :]:
        if _is_unknown_argument(trace.facts[name]) and (cure := cure_for_value(trace, name)):
            return cure
    return Note("depends on the data. {}", last_resort)


def _is_unknown_argument(fact: Fact) -> bool:
    return fact.data is None and fact.size <= _MAX_ARGUMENT and len(fact.shape) <= 1


def source_of(trace: Trace, name: str, through: frozenset[str] = _CARRIERS) -> str:
    """The first tensor that holds this unknown value, before any cast or reshape."""
    while (node := trace.maker(name)) and node.op in through:
        earlier = [each for each in node.inputs if trace.facts[each].data is None]
        if not earlier or trace.facts[earlier[0]].size > _MAX_ARGUMENT:
            break
        name = earlier[0]
    return name


def steering_input(trace: Trace, name: str) -> str | None:
    """The small input of the model from which this unknown value is computed, if there is one."""
    source = source_of(trace, name, _CARRIERS | ELEMENTWISE | {"Gather", "Slice"})
    while trace.outer:
        trace = trace.outer
    return source if source in trace.inputs else None


def cure_for_value(trace: Trace, name: str) -> Text | None:
    """Completes the sentence "The output size of node X ..." for a size that needs the value of this tensor."""
    if source := steering_input(trace, name):
        values = Setting("values", {source: (Placeholder("V"),) * trace.facts[source].size})
        return Note("depends on the value of the input '{}'. Give it with {}.", source, values)
    source = source_of(trace, name)
    fact = trace.facts[source]
    if not trace.maker(source) and not trace.live.get(source):
        return f"depends on '{source}', whose values are not in the file. Put the model's external data file beside it."
    if is_unknown_number(fact) and trace.maker(source):
        what = "value" if is_float(fact.dtype) else "size"
        size = Setting("dims", {dim_name(source): N})
        return Note("depends on the data. Give the largest {} that you expect with {}.", what, size)
    return None
