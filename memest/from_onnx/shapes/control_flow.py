"""If, Loop, Scan and SequenceMap: their bodies are walked with the shapes that they really get."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from memest.errors import ModelError, ShapeError
from memest.from_onnx.graph import Node
from memest.from_onnx.reading.facts import MALFORMED, NOTHING, Contradiction, Fact, Facts, NodeError, known, sequence
from memest.from_onnx.reading.limits import MAX_UNROLLED_NODES, MAX_UNROLLED_TRIPS
from memest.from_onnx.reading.subgraph import ProgramNode, Subgraph
from memest.from_onnx.shapes import unknown_sizes
from memest.from_onnx.shapes.rules import items_of
from memest.from_onnx.shapes.trace import Trace
from memest.from_onnx.shapes.walk_state import WalkState
from memest.notes import N, Note, Setting, deciding
from memest.registry import Registry

RULES = Registry()
Outcome = tuple[Facts, dict[str, Any]]  # the outputs, and the attributes to add
_ENDLESS = 2**31 - 1  # exporters write `while` as a loop of at least this many trips
_TRIPS_TO_SETTLE = 3
_SHORT = 64  # a loop of known values up to this long is followed to its end, since they may be sizes


def run(walk: WalkState, trace: Trace, step: ProgramNode, inputs: Facts) -> None:
    try:
        outcome = RULES[step.node.op](walk, trace, step.node, *inputs, **step.bodies, **step.node.attributes)
    except MALFORMED as error:
        raise Contradiction(f"it is not valid ONNX ({error})") from None
    if outcome:
        outputs, attributes = outcome
        if len(outputs) < len(step.node.outputs):
            raise Contradiction("its body has too few outputs")
        ran = (body for name, body in step.bodies.items() if name in attributes)
        captured = dict.fromkeys(name for body in ran for name in body.captured)
        attributes["own_inputs"] = len(step.node.inputs)
        node = replace(
            step.node, inputs=(*step.node.inputs, *captured), attributes={**step.node.attributes, **attributes}
        )
        trace.record(node, outputs)


def _shape_only(fact: Fact) -> Fact:
    items = None if fact.items is None else tuple(map(_shape_only, fact.items))
    probe = fact.probe if fact.probe and fact.probe.shape != fact.shape else None
    return Fact(fact.shape, fact.dtype, items=items, probe=probe and _shape_only(probe), batch_step=fact.batch_step)


def _reshaped(fact: Fact, change: Callable[[list[int]], Any]) -> Fact:
    """The fact and its probe, with `change` applied to the list of their sizes."""
    change(sizes := list(fact.shape))
    return Fact(
        tuple(sizes), fact.dtype, probe=fact.probe and _reshaped(fact.probe, change), batch_step=fact.batch_step
    )


def _stacked(fact: Fact, count: int, axis: int = 0) -> Fact:
    return _reshaped(fact, lambda sizes: sizes.insert(axis % (len(sizes) + 1), count))


def _sliced(fact: Fact, axis: int) -> Fact:
    return _reshaped(fact, lambda sizes: sizes.pop(axis))


def _inline(walk: WalkState, trace: Trace, node: Node, branch: Subgraph, idle: Subgraph) -> None:
    walk.extend(trace, branch)
    walk.idle[node.name] = node.inputs[0], idle
    for index, (result, output) in enumerate(zip(branch.outputs, node.outputs, strict=True)):
        name = f"{node.name}/result_{index}"
        trace.record(Node(name, "Identity", (result,), (output,), metadata=node.metadata), (trace.facts[result],))


@RULES.register("If")
def _if(
    walk: WalkState, trace: Trace, node: Node, condition: Fact, *, then_branch: Subgraph, else_branch: Subgraph
) -> Outcome | None:
    if condition.scalar is not None:
        _inline(walk, trace, node, *((then_branch, else_branch) if condition.scalar else (else_branch, then_branch)))
        return None
    ran, failures = {}, []
    for name, branch in (("then_branch", then_branch), ("else_branch", else_branch)):
        attempt = walk.attempt()
        try:
            ran[name] = attempt.body(branch, trace, ())
            walk.adopt(attempt)
        except NodeError as failure:
            failures.append(failure)
            walk.idle[node.name] = node.inputs[0], branch
    if not ran:
        raise failures[0]
    steering = unknown_sizes.steering_input(trace, node.inputs[0])
    choice = "the only branch that accepts these shapes" if failures else "the branch that needs more memory"
    cure = Note(" {} chooses the branch.", Setting("values", {steering: N})) if steering else ""
    walk.assumptions[
        deciding(
            Note("The If node '{}' depends on the data, so {} is counted.{}", node.name, choice, cure), "activations"
        )
    ] = None
    return tuple(map(_larger, zip(*(branch.results for branch in ran.values()), strict=True))), ran


def _larger(choices: Facts) -> Fact:
    return choices[0] if len(set(choices)) == 1 else _shape_only(max(choices, key=lambda fact: fact.size))


@RULES.register("Loop")
def _loop(
    walk: WalkState, trace: Trace, node: Node, limit: Fact, go_on: Fact, *carried: Fact, body: Subgraph
) -> Outcome:
    """Follows a loop until its shapes repeat. One that grows, or counts its own trips, is followed to its end."""
    name, is_for_loop = unknown_sizes.dim_name(node.name), go_on == NOTHING
    trips = walk.dims.get(name, limit.scalar if limit.scalar is not None and limit.scalar < _ENDLESS else None)
    walk.used.add(name)
    go_on = known(True, "bool") if is_for_loop else go_on
    done = repeats = 0
    last = _trip(walk, trace, node, body, (known(0, "int64"), go_on, *carried))  # no trips still stack an empty shape
    while not _is_false(go_on) and (trips is None or done < trips):
        if done:
            before, last = last, _trip(walk, trace, node, body, (known(done, "int64"), go_on, *carried))
            repeats = repeats + 1 if _shapes(before) == _shapes(last) else 0
        done += 1
        go_on, carried = go_on if is_for_loop else last.results[0], last.results[1 : 1 + len(carried)]
        counts = not is_for_loop and go_on.scalar is not None and _is_computed(last, last.outputs[0])
        if trips is None and not counts and not _is_false(go_on):
            raise ShapeError(_open_ended(trace, node, limit, name))
        if trips is None or _is_false(go_on):
            continue
        has_values = trips <= _SHORT and any(fact.data is not None for fact in carried)
        if repeats >= _TRIPS_TO_SETTLE and not has_values and (not counts or trips > MAX_UNROLLED_TRIPS):
            done, carried = trips, tuple(map(_shape_only, carried))
            go_on = Fact((), "bool") if counts else go_on
        elif trips > MAX_UNROLLED_TRIPS and done > _SHORT and not counts:
            raise _too_long(node)
    if go_on.scalar is None and name not in walk.dims:
        runs_all = "Loop '{}' is assumed to run all {} iterations. {} sets fewer."
        walk.assumptions[deciding(Note(runs_all, node.name, done, Setting("dims", {name: N})), "activations")] = None
    stacks = (_stacked(fact, done) for fact in last.results[1 + len(carried) :])
    return (*carried, *stacks), {"body": last, "trip_count": done}


def _trip(walk: WalkState, trace: Trace, node: Node, body: Subgraph, inputs: Facts) -> Trace:
    walk.unrolled += len(body.steps) + len(body.inputs)
    if inputs[0].scalar >= MAX_UNROLLED_TRIPS or walk.unrolled > MAX_UNROLLED_NODES:
        raise _too_long(node)
    return walk.body(body, trace, inputs)


def _is_false(condition: Fact) -> bool:
    return condition.scalar is not None and not condition.scalar


def _is_computed(body: Trace, name: str) -> bool:
    """Whether the body works its condition out, as `i < n`, or only hands it on."""
    makers = {output: node for node in body.nodes for output in node.outputs}
    while name in makers and makers[name].op in ("Identity", "Cast"):
        name = makers[name].inputs[0]
    return name in makers


def _shapes(body: Trace) -> list[tuple[int, ...]]:
    return [body.facts[name].shape for names in (body.inputs, *(node.outputs for node in body.nodes)) for name in names]


def _too_long(node: Node) -> ModelError:
    cause = (
        f"Loop '{node.name}' must be followed one iteration at a time, and is past memest's limit of "
        f"{MAX_UNROLLED_TRIPS:,} iterations or {MAX_UNROLLED_NODES:,} nodes in all."
    )
    trips = Setting("dims", {unknown_sizes.dim_name(node.name): N})
    return ModelError(Note("{} Give fewer iterations with {}.", cause, trips))


def _open_ended(trace: Trace, node: Node, limit: Fact, name: str) -> Note:
    steering = unknown_sizes.steering_input(trace, node.inputs[0]) if limit.data is None else None
    trips = Setting("values", {steering: N}) if steering else Setting("dims", {name: N})
    return Note(
        "The file doesn't limit the iterations of Loop '{}'. Give the largest number with {}.", node.name, trips
    )


@RULES.register("Scan")
def _scan(
    walk: WalkState,
    trace: Trace,
    node: Node,
    *inputs: Fact,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    **_: Any,
) -> Outcome:
    if has_batch := walk.program.opsets[""] < 9:  # the first Scan took sequence lengths, and a batch on everything
        batch, inputs = inputs[1].shape[0], tuple(_sliced(fact, 0) for fact in inputs[1:])
    state, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    axes = scan_input_axes or [0] * len(scanned)
    lengths = {fact.shape[axis] for fact, axis in zip(scanned, axes)}
    if len(lengths) > 1:
        raise Contradiction(f"its inputs differ in length: {sorted(lengths)}")
    trips = lengths.pop()
    ran = walk.body(body, trace, (*map(_shape_only, state), *map(_sliced, scanned, axes)))
    slices = ran.results[len(state) :]
    stacks = (_stacked(fact, trips, axis) for fact, axis in zip(slices, scan_output_axes or [0] * len(slices)))
    outputs = (*map(_shape_only, ran.results[: len(state)]), *stacks)
    if has_batch:
        outputs = tuple(_stacked(fact, batch) for fact in outputs)
    return outputs, {"body": ran, "trip_count": trips}


@RULES.register("SequenceMap")
def _map(walk: WalkState, trace: Trace, node: Node, *inputs: Fact, body: Subgraph) -> Outcome:
    count = len(items_of(inputs[0]))
    walk.unrolled += count * len(body.steps)
    if count > MAX_UNROLLED_TRIPS or walk.unrolled > MAX_UNROLLED_NODES:
        raise _too_long(node)
    runs = [walk.body(body, trace, [fact.items[i] if fact.items else fact for fact in inputs]) for i in range(count)]
    outputs = tuple(sequence(items, items[0].dtype) for items in zip(*(ran.results for ran in runs)))
    return outputs, {"body": runs[-1], "trip_count": count}
