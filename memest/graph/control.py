"""If, Loop, Scan and SequenceMap: their bodies are walked with the shapes that they really get."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from memest.errors import ModelError, ShapeError
from memest.graph import gaps
from memest.graph.facts import NOTHING, Contradiction, Fact, Facts, Registry, known, sequence
from memest.graph.limits import MAX_UNROLLED_NODES, MAX_UNROLLED_TRIPS
from memest.graph.program import Block, Step
from memest.graph.rules import items_of
from memest.graph.types import Node

if TYPE_CHECKING:
    from memest.graph.walk import Trace, Walk

RULES = Registry()
Outcome = tuple[Facts, dict[str, Any]]  # the outputs, and the attributes to add
_ENDLESS = 2**31 - 1  # exporters write `while` as a loop of at least this many trips
_TRIPS_TO_SETTLE = 3


def run(walk: Walk, trace: Trace, step: Step, inputs: Facts) -> None:
    try:
        outcome = RULES[step.node.op](walk, trace, step.node, *inputs, **step.bodies, **step.node.attributes)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise Contradiction(f"it is not valid ONNX ({error})") from None
    if outcome:
        outputs, attributes = outcome
        if len(outputs) < len(step.node.outputs):
            raise Contradiction("its body has too few outputs")
        captured = dict.fromkeys(name for body in step.bodies.values() for name in body.captured)
        node = replace(
            step.node, inputs=(*step.node.inputs, *captured), attributes={**step.node.attributes, **attributes}
        )
        walk.record(trace, node, outputs)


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


def _inline(walk: Walk, trace: Trace, node: Node, branch: Block) -> None:
    walk.extend(trace, branch)
    for index, (result, output) in enumerate(zip(branch.outputs, node.outputs, strict=True)):
        name = f"{node.name}/result_{index}"
        walk.record(trace, Node(name, "Identity", (result,), (output,), metadata=node.metadata), (trace.facts[result],))


@RULES.register("If")
def _if(
    walk: Walk, trace: Trace, node: Node, condition: Fact, *, then_branch: Block, else_branch: Block
) -> Outcome | None:
    if condition.scalar is not None:
        return _inline(walk, trace, node, then_branch if condition.scalar else else_branch)  # type: ignore[func-returns-value]
    steering = gaps.steering_input(trace, node.inputs[0])
    cure = f"; --value {steering}=V decides it." if steering else "."
    ran, failures = {}, []
    for name, branch in (("then_branch", then_branch), ("else_branch", else_branch)):
        attempt = walk.attempt()
        try:
            ran[name] = attempt.body(branch, trace, ())
            walk.adopt(attempt)
        except ShapeError as failure:
            if "--" in str(failure):  # not a contradiction: the user can supply what is missing
                raise
            failures.append(failure)
    if not ran:
        raise failures[0]
    if failures:
        walk.assumptions[f"If '{node.name}' takes the one branch that accepts these shapes{cure}"] = None
    else:
        walk.assumptions[f"If '{node.name}' depends on the data, so its larger outputs are counted{cure}"] = None
    choices = zip(*(branch.results for branch in ran.values()), strict=True)
    outputs = tuple(
        facts[0] if len(set(facts)) == 1 else _shape_only(max(facts, key=lambda fact: fact.size)) for facts in choices
    )
    return outputs, ran


@RULES.register("Loop")
def _loop(walk: Walk, trace: Trace, node: Node, limit: Fact, go_on: Fact, *carried: Fact, body: Block) -> Outcome:
    name = gaps.dim_name(node.name)
    trips = limit.scalar if limit.scalar is not None and limit.scalar < _ENDLESS else None
    if name in walk.dims:
        walk.used.add(name)
        trips = walk.dims[name]
    always = go_on == NOTHING
    go_on = known(True, "bool") if always else go_on

    def trip(index: int, state: Facts) -> Trace:
        walk.unrolled += len(body.steps) + 1
        if (index >= MAX_UNROLLED_TRIPS and not steady) or walk.unrolled > MAX_UNROLLED_NODES:
            raise _too_long(node)
        return walk.body(body, trace, (known(index, "int64"), go_on, *state))

    done, steady, repeats = 0, False, 0
    last = trip(0, carried)  # even a loop of no trips needs the shapes of what it would stack
    while done != max(trips or 0, 0) or trips is None:
        if go_on.scalar is not None and not go_on.scalar:
            break
        before, last = last, trip(done, carried) if done else last
        done += 1
        counts = not always and last.results[0].scalar is not None and _is_computed(last, last.outputs[0])
        go_on, carried = go_on if always else last.results[0], last.results[1 : 1 + len(carried)]
        if trips is None and not counts and go_on.scalar != False:  # noqa: E712
            raise ShapeError(_open_ended(trace, node, limit, name))
        repeats = repeats + 1 if _shapes(before) == _shapes(last) else 0
        if trips is not None and done < trips and repeats >= _TRIPS_TO_SETTLE and not counts and go_on.scalar != False:  # noqa: E712
            # Values still change from trip to trip, so a short loop over known ones is followed to its end.
            if trips > 64 or all(fact.data is None for fact in carried):
                steady, done, carried = True, trips, tuple(map(_shape_only, carried))
        if trips is not None and trips > MAX_UNROLLED_TRIPS and not counts and done > 8 and not steady:
            raise _too_long(node)
    if go_on.scalar is None and name not in walk.dims:
        walk.assumptions[f"Loop '{node.name}' runs all of its {done} trips; --dim {name}=N sets fewer."] = None
    stacks = (_stacked(fact, done) for fact in last.results[1 + len(carried) :])
    return (*carried, *stacks), {"body": last, "trip_count": done}


def _is_computed(body: Trace, name: str) -> bool:
    """Whether the body works its condition out, as `i < n`, or only hands it on."""
    while (node := body.maker(name)) and node.op in ("Identity", "Cast"):
        name = node.inputs[0]
    return node is not None and node in body.nodes


def _shapes(body: Trace) -> list[tuple[int, ...]]:
    return [body.facts[name].shape for names in (body.inputs, *(node.outputs for node in body.nodes)) for name in names]


def _too_long(node: Node) -> ModelError:
    return ModelError(
        f"Loop '{node.name}' must be followed trip by trip and is past memest's limit of {MAX_UNROLLED_TRIPS:,} trips "
        f"or {MAX_UNROLLED_NODES:,} nodes in all. Give fewer trips with --dim {gaps.dim_name(node.name)}=N."
    )


def _open_ended(trace: Trace, node: Node, limit: Fact, name: str) -> str:
    steering = gaps.steering_input(trace, node.inputs[0]) if limit.data is None else None
    flag = f"--value {steering}=N" if steering else f"--dim {name}=N"
    return f"The number of trips of Loop '{node.name}' has no limit in the file. Give the most with {flag}."


@RULES.register("Scan")
def _scan(
    walk: Walk,
    trace: Trace,
    node: Node,
    *inputs: Fact,
    body: Block,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    **_: Any,
) -> Outcome:
    if has_batch := walk.program.opsets[""] < 9:  # the first Scan took sequence lengths, and a batch on everything
        batch, inputs = inputs[1].shape[0], tuple(_sliced(fact, 0) for fact in inputs[1:])
    state, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    axes = scan_input_axes or [0] * num_scan_inputs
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
def _map(walk: Walk, trace: Trace, node: Node, *inputs: Fact, body: Block) -> Outcome:
    count = len(items_of(inputs[0]))
    walk.unrolled += count * len(body.steps)
    if count > MAX_UNROLLED_TRIPS or walk.unrolled > MAX_UNROLLED_NODES:
        raise _too_long(node)
    runs = [walk.body(body, trace, [fact.items[i] if fact.items else fact for fact in inputs]) for i in range(count)]
    outputs = tuple(sequence(items, items[0].dtype) for items in zip(*(ran.results for ran in runs)))
    return outputs, {"body": runs[-1], "trip_count": count}
