"""A model that is parsed once and then gives its graph at any input shapes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import onnx

from memest.errors import MemestError, ModelError, ShapeError
from memest.from_onnx.graph import Declared, Graph, Omissions, Shape
from memest.from_onnx.omissions import find_omissions
from memest.from_onnx.reading import graph_kind
from memest.from_onnx.reading.facts import NodeError
from memest.from_onnx.reading.model_file import read_model
from memest.from_onnx.reading.program import Program
from memest.from_onnx.reading.stored_values import Store
from memest.from_onnx.shapes import baked_batch, inputs, notes, size_axes, walk_checks
from memest.from_onnx.shapes.batch_axes import BatchAxes, declared_batch, find_batch_axes, with_free_states
from memest.from_onnx.shapes.exported_size import Refit
from memest.from_onnx.shapes.graph_builder import build
from memest.from_onnx.shapes.idle_branches import Constants
from memest.from_onnx.shapes.inputs import Feed
from memest.from_onnx.shapes.trace import Trace
from memest.from_onnx.shapes.walk import Walk
from memest.from_onnx.working_sizes import Refusal, cure
from memest.options import Options

_ANOTHER_BATCH = 3
_ANY_SIZE = 64  # stands in for a size that is still to be chosen


def load(source: str | os.PathLike[str] | onnx.ModelProto) -> Model:
    """Reads a model's structure. Its weights stay on disk, and may be absent."""
    if isinstance(source, onnx.ModelProto):
        proto, path, name = source, None, str(source.graph.name or "model")
    elif isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source))
        proto, name = read_model(path), path.name
    else:
        raise ModelError(
            f"Give the model as a path, an onnx.ModelProto, an nn.Module or a function, not {type(source).__name__}."
        )
    if not proto.graph.output or not all(output.name for output in proto.graph.output):
        raise ModelError(f"{name} has no named outputs, so it is empty or damaged. Export the model again.")
    try:
        return Model(name, Program(proto, Store(path)))
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0][:120]
        raise ModelError(f"{name} is damaged ({reason}). Download or export it again.") from None


class Model:
    def __init__(self, name: str, program: Program) -> None:
        self.name, self._program = name, program
        if "com.microsoft.nchwc" in program.opsets and graph_kind.is_for_one_cpu(program):
            raise ModelError(
                f"{name} was optimized by ONNX Runtime for a CPU (its com.microsoft.nchwc operators), so no GPU can "
                "run it. Give the original file, or one saved with ORT_ENABLE_EXTENDED in place of ORT_ENABLE_ALL."
            )
        self.inputs: tuple[Declared, ...] = program.inputs
        self.outputs: tuple[Declared, ...] = program.outputs
        self.batch_axes: BatchAxes = find_batch_axes(program)
        if any(each.zeros for each in self.inputs):
            self.inputs = inputs.with_empty_caches(self.inputs, self.batch_axes, self._kv_cache)
        self.baked_batch = declared_batch(self.inputs, self.batch_axes)
        self._has_free_states = False
        self._grid: int | None = None
        self._symbols = {dim for each in self.inputs for dim in each.dims or () if isinstance(dim, str)}
        self._last: tuple[object, tuple[Walk, Trace]] | None = None

    def graph(self, options: Options) -> Graph:
        try:
            return self._graph(options)
        except Refusal:
            if not (self._find_states(options) or self._find_baked_batch(options)):
                raise
        return self._graph(options)

    def _find_states(self, options: Options) -> bool:
        """Frees the batch of the states that are declared at batch 1, if the graph takes no other batch without."""
        candidates = list(with_free_states(self.inputs, self.batch_axes))
        options = replace(options, batch=_ANOTHER_BATCH)
        if not candidates or self.baked_batch or self._has_free_states or self._takes(options):
            return False
        for opened, axes in candidates:
            trial = copy(self)
            trial.inputs, trial.batch_axes, trial._last = opened, axes, None
            if trial._takes(options):
                self._has_free_states = True
                self.inputs, self.batch_axes, self._last = opened, axes, None
                return True
        return False

    def _find_baked_batch(self, options: Options) -> bool:
        """A batch that is stored as 0 tells nothing of the constants, which may hold a batch of 1."""
        if self.baked_batch or not any(self.batch_axes[each.name] in each.zeros for each in self.inputs):
            return False
        if self._takes(replace(options, batch=1)) and not self._takes(replace(options, batch=_ANOTHER_BATCH)):
            self.baked_batch = 1
        return bool(self.baked_batch)

    def _takes(self, options: Options) -> bool:
        try:
            self._graph(options)
        except MemestError:
            return False
        return True

    def _graph(self, options: Options) -> Graph:
        feed = inputs.resolve(self.inputs, self.batch_axes, options)
        walk, trace = self._walk(feed, options)
        graph = build(self._program, trace, feed.batch, lambda fact: baked_batch.scaled(fact, walk.batch, feed.batch))
        if walk.idle:
            graph.idle_weights = self._constants.weights_of(branch for _, branch in walk.idle.values())
            graph.idle_constants = self._constants.loaded_by(walk.idle.values())
        graph.declared = self._declared if options.runtime == "onnxruntime" else ()
        graph.kv_cache, graph.untrainable = self._kv_cache, self._untrainable
        state_batch = None if self.baked_batch else walk.state_batch or (1 if self._has_free_states else None)
        graph.fixed_batch = self.baked_batch or state_batch
        graph.assumptions = [*feed.assumptions, *notes.assumptions_of(walk, state_batch)]
        graph.doubts = notes.unknown_operators(walk)
        if options.runtime == "torch":
            graph.omissions = self._omissions
        if options.runtime == "onnxruntime":
            graph.warnings = notes.refused_by_onnxruntime(self._program.inputs, feed.shapes, self.batch_axes)
        return graph

    def input_shapes(self, options: Options) -> dict[str, Shape]:
        return inputs.resolve(self.inputs, self.batch_axes, options).shapes

    def size_axes(self, options: Options) -> tuple[Declared, list[int]]:
        """The input that has the image's sides or the sequence's length, and the axes that hold them."""
        shapes = inputs.resolve(self.inputs, self.batch_axes, options, _ANY_SIZE).shapes
        for each in sorted(self.inputs, key=lambda each: each.name in self._kv_cache):
            is_convolved = any(n.op == "Conv" and n.inputs[:1] == (each.name,) for n in self._program.main.all_nodes())
            if axes := size_axes.size_axes(each, shapes[each.name], self.batch_axes[each.name], is_convolved):
                return each, axes
        raise ShapeError(
            f"No input has an image side or a sequence length. The model has {inputs.describe(self.inputs)}."
        )

    def size(self, options: Options) -> int:
        """The longest image side, or the sequence length."""
        lead, axes = self.size_axes(options)
        return max(self.input_shapes(options)[lead.name][axis] for axis in axes)

    def with_size(self, options: Options, size: int) -> Options:
        """The same options at another image side or sequence length. An oblong image keeps its proportions.

        Its shorter sides are rounded to the network's grid.
        """
        sides = self.sides(options)
        longest = max(*sides, 1)
        step = self.grid(options) if len(set(sides)) > 1 else 1
        scaled = [size if side == longest else max(round(side * size / longest / step), 1) * step for side in sides]
        return self.with_sides(options, [min(side, size) for side in scaled])

    def sides(self, options: Options) -> list[int]:
        lead, axes = self.size_axes(options)
        shape = inputs.resolve(self.inputs, self.batch_axes, options, _ANY_SIZE).shapes[lead.name]
        return [shape[axis] for axis in axes]

    def grid(self, options: Options) -> int:
        """The number whose multiples the network takes as an image's sides, or 1."""
        if self._grid is None:
            sides = self.sides(options)
            self._grid = size_axes.grid(min(sides), lambda n: self._takes(self.with_sides(options, [n] * len(sides))))
        return self._grid

    def with_sides(self, options: Options, sides: Sequence[int]) -> Options:
        shapes = inputs.resolve(self.inputs, self.batch_axes, options, _ANY_SIZE).shapes
        resized = size_axes.with_sides(self.inputs, shapes, *self.size_axes(options), sides, self.batch_axes)
        dims = {name: value for name, value in options.dims.items() if name not in self._symbols}
        return replace(options, inputs=dict(resized.items()), dims=dims)

    @property
    def node_count(self) -> int:
        return sum(len(subgraph.steps) for subgraph in self._program.main.with_nested())

    @cached_property
    def needs_onnxruntime(self) -> str:
        return graph_kind.needs_onnxruntime(self._program)

    @cached_property
    def _constants(self) -> Constants:
        return Constants(self._program)

    @cached_property
    def _omissions(self) -> Omissions:
        return find_omissions(self._program)

    @cached_property
    def _declared(self) -> tuple[Declared, ...]:
        return tuple(map(self._program.declaration, self._program.value_info))

    @cached_property
    def _kv_cache(self) -> tuple[str, ...]:
        return graph_kind.kv_cache(self._program)

    @cached_property
    def _untrainable(self) -> str | None:
        return graph_kind.why_untrainable(self._program, self._kv_cache)

    def _walk(self, feed: Feed, options: Options) -> tuple[Walk, Trace]:
        """A file with a baked batch is walked at that batch, so one walk serves every other."""
        at = self.baked_batch or feed.batch
        follows = at != feed.batch
        shapes = inputs.at_batch(feed.shapes, self.batch_axes, at) if follows else feed.shapes
        stated = (feed.batch if options.batch is None else feed.stated_batch) if options.shapes else None
        key = repr((shapes, options.dims, options.values, options.shapes, stated, follows, options.runtime))
        if self._last and self._last[0] == key:
            return self._last[1]
        dims = {name: size for name, size in options.dims.items() if name not in self._symbols}
        symbols = {name: size for name, size in feed.symbols.items() if name in self._symbols}
        walk = Walk(self._program, symbols, dims, options.shapes, at, stated, follows)
        exported = shapes | {
            each.name: tuple(dim if isinstance(dim, int) else size for dim, size in zip(each.dims, shapes[each.name]))
            for each in self.inputs
            if each.dims
        }
        walk.trusts_declared = exported == shapes
        if exported != shapes and (base := self._at_exported_sizes(walk, exported, options)):
            walk.guide = Refit(base, self._program.producer, options.runtime == "onnxruntime", walk.assumptions)
        try:
            trace = self._run(walk, shapes, options)
            walk_checks.check_batch(trace, at, self.inputs, self.outputs, self.batch_axes)
        except NodeError as error:
            raise Refusal(error.text, lambda: cure(self, options, walk)) from None
        walk_checks.check_names(walk)
        self._last = key, (walk, trace)
        return walk, trace

    def _at_exported_sizes(self, walk: Walk, shapes: Mapping[str, Shape], options: Options) -> Trace | None:
        try:
            return self._run(replace(walk.attempt(), follows_batch=False, trusts_declared=True), shapes, options)
        except ShapeError:  # the file's declared sizes are wrong, so they tell nothing
            return None

    def _run(self, walk: Walk, shapes: Mapping[str, Shape], options: Options) -> Trace:
        facts = {each.name: inputs.input_fact(each, shapes[each.name], options) for each in self.inputs}
        for name, axis in self.batch_axes.items():
            if walk.follows_batch and axis is not None and facts[name].shape:
                facts[name] = baked_batch.batched(facts[name], axis)
        return walk.run(facts)
