"""Finds the axis of each input that holds the batch."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from memest.from_onnx.graph import RECURRENT, Declared, is_float
from memest.from_onnx.reading.program import Program
from memest.from_onnx.shapes.time_axis import first_axes

Dim = int | str | None
BatchAxes = Mapping[str, int | None]  # by input; None for one without a batch

_BATCH = re.compile(r"(?i)batch|^(n|b|bs|bsz)$")
_TIME = re.compile(r"(?i)^(t|time|time_?steps|steps|seq|seq_?len|seq(uence)?_length|sequence)$")
_CUTS = frozenset(("Slice", "Split", "Gather", "Unsqueeze", "Identity", "Cast"))
_GENERATED = re.compile(r"(?i)^(unk_*|[su]|dim_?)\d+$|dynamic|_dim_?\d+$")  # made up by an exporter


def find_batch_axes(program: Program) -> dict[str, int | None]:
    """Goes by the size's name where it has one. Else the first input decides, and the others are matched to it."""
    inputs = program.inputs
    axes = {each.name: _first(each.dims, lambda dim: isinstance(dim, str) and _BATCH.search(dim)) for each in inputs}
    shaped = [each for each in inputs if each.dims != ()]
    if not shaped:
        return axes
    lead = next((each for each in shaped if axes[each.name] is not None), None)
    states, time_first = _recurrent_states(program), False
    if lead is None:
        lead = next((each for each in shaped if len(each.dims or "..") > 1 and each.name not in states), shaped[0])
        if _is_lone_image(lead):
            return axes
        order = "time, batch" if _starts_with_time(lead) else first_axes(program, lead)
        time_first = order == "time, batch"
        axes[lead.name] = int(time_first)
        if order == "time":  # the frames stand in for the batch, and the states stay those of one sequence
            shaped = [each for each in shaped if each.name not in states]
    batch = lead.dims[axes[lead.name] or 0] if lead.dims else None
    for each in shaped:
        if axes[each.name] is None and each.name in states and len(each.dims or ()) == 3:
            axes[each.name] = states[each.name]
        elif axes[each.name] is None and (lead.zeros or each.dims != (None,) or not each.zeros):
            is_like_lead = time_first and (each.dims or ())[:2] == (lead.dims or ())[:2]
            axes[each.name] = 1 if is_like_lead else _axis_of(batch, each.dims)
    return axes


def declared_batch(inputs: Sequence[Declared], axes: BatchAxes) -> int | None:
    """The batch, if the file gives it as a number."""
    sizes = [each.dims[axis] for each in inputs if each.dims and (axis := axes[each.name]) is not None]
    return next((size for size in sizes if isinstance(size, int) and size), None)


def with_free_states(inputs: Sequence[Declared], axes: BatchAxes) -> Iterator[tuple[tuple[Declared, ...], BatchAxes]]:
    """The ways in which inputs without a batch axis might be states that were exported at batch 1.

    ONNX's recurrent layers have the batch second, and most other states have it first. One model may have both.
    """
    states = [each for each in inputs if axes[each.name] is None and len(each.dims or ()) > 1]
    guesses = []
    for of_rank_3, of_others in (((1, 0), (0, 1)), ((0, 1), (0, 1)), ((1, 0), (1, 0)), ((2, 1), (2, 1))):
        orders = (
            (each.name, each.dims or (), of_rank_3 if len(each.dims or ()) == 3 else of_others) for each in states
        )
        ones = {name: [axis for axis in order if dims[axis : axis + 1] == (1,)] for name, dims, order in orders}
        guesses.append({name: found[0] for name, found in ones.items() if found})
    for index, guess in enumerate(guesses):
        if guess and guess not in guesses[:index]:
            yield tuple(_opened(each, guess.get(each.name)) for each in inputs), {**axes, **guess}


def _recurrent_states(program: Program) -> dict[str, int]:
    """Maps each initial state of a recurrent layer to its batch axis. Stacked layers cut theirs from one tensor."""
    states: dict[str, int] = {}
    for node in reversed(list(program.main.all_nodes())):
        if node.op in RECURRENT:
            states.update(dict.fromkeys(filter(None, node.inputs[5:7]), 1 - node.attributes.get("layout", 0)))
        elif states and node.op in _CUTS and node.inputs and (cut := states.keys() & node.outputs):
            states[node.inputs[0]] = states[cut.pop()]
    return states


def _opened(each: Declared, axis: int | None) -> Declared:
    dims = each.dims and tuple(None if at == axis else dim for at, dim in enumerate(each.dims))
    return replace(each, dims=dims)


def _first(dims: Sequence[Dim] | None, test: Callable[[Dim], object]) -> int | None:
    return next((axis for axis, dim in enumerate(dims or ()) if test(dim)), None)


def _is_lone_image(each: Declared) -> bool:
    dims = each.dims or ()
    free_sides = len(dims) == 3 and not any(isinstance(dim, int) for dim in dims[1:])
    return free_sides and dims[0] == 3 and is_float(each.dtype)


def _starts_with_time(each: Declared) -> bool:
    dims = each.dims or ()
    return len(dims) == (3 if is_float(each.dtype) else 2) and bool(_TIME.search(str(dims[0])))


def _axis_of(batch: Dim, dims: tuple[Dim, ...] | None) -> int | None:
    if dims is None:
        return 0
    if isinstance(batch, str) and batch in dims:
        return dims.index(batch)
    leading = dims[: 2 if len(dims) > 2 else 1]
    if isinstance(batch, int) and batch in leading:
        return leading.index(batch)
    return _first(leading, lambda dim: dim is None or (isinstance(dim, str) and _GENERATED.search(dim)))
