"""A model that is parsed once and then gives its graph at any input shapes."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import accumulate
from operator import mul
from pathlib import Path

import onnx

from memest.errors import MemestError, ModelError, ShapeError
from memest.graph import batch, inputs, sizes, traits
from memest.graph.build import build
from memest.graph.facts import Array, text
from memest.graph.inputs import Feed
from memest.graph.program import Program
from memest.graph.reader import read_model
from memest.graph.refit import Refit
from memest.graph.stored import Store
from memest.graph.types import Declared, Graph, Shape
from memest.graph.walk import NodeError, Trace, Walk
from memest.options import Options

_SEARCH_NODES = 12_000  # how many nodes the search for a working size may walk, to answer within a second


def load(source: str | os.PathLike[str] | onnx.ModelProto) -> Model:
    """Reads a model's structure. Its weights stay on disk, and may be absent."""
    if isinstance(source, onnx.ModelProto):
        proto, path, name = source, None, str(source.graph.name or "model")
    elif isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source))
        proto, name = read_model(path), path.name
    else:
        raise ModelError(f"A model is a path or an onnx.ModelProto, not {type(source).__name__}.")
    if not proto.graph.output:
        raise ModelError(f"{name} has no outputs, so it is empty or damaged. Export the model again.")
    try:
        return Model(name, Program(proto, Store(path)))
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0][:120]
        raise ModelError(f"{name} is damaged ({reason}). Download or export it again.") from None


class _Refused(ShapeError):
    """Finding sizes that work takes many walks, so it waits until someone reads the message."""

    def __init__(self, cause: str, cure: Callable[[], str] = str) -> None:
        super().__init__(cause)
        self._cure = cache(cure)

    def __str__(self) -> str:
        return f"{self.args[0]} {self._cure()}".strip()

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return ShapeError, (str(self),)


class Model:
    def __init__(self, name: str, program: Program) -> None:
        self.name, self._program = name, program
        self.inputs: tuple[Declared, ...] = program.inputs
        self.outputs: tuple[Declared, ...] = program.outputs
        self._readers = {
            (step.node.op, step.node.inputs[0])
            for step in program.main.steps
            if step.node.inputs
            and step.node.inputs[0] in program.main.inputs
            and not step.node.attributes.get("layout")
        }
        time_major = {name for op, name in self._readers if op in ("LSTM", "GRU", "RNN")}
        self.batch_axes = inputs.find_batch_axes(self.inputs, time_major)
        self.baked_batch = inputs.baked_batch(self.inputs, self.batch_axes)
        self._last: tuple[object, tuple[Walk, Trace]] | None = None

    def graph(self, options: Options) -> Graph:
        feed = inputs.resolve(self.inputs, self.batch_axes, options)
        try:
            walk, trace = self._walk(feed, options)
        except NodeError as error:
            raise _Refused(str(error), lambda: self._cure(feed, options)) from None
        self._refuse_unused(walk, options)
        graph = build(self._program, trace, feed.batch, lambda fact: batch.scaled(fact, walk.batch, feed.batch))
        graph.batch_axes, graph.untrainable, graph.kv_cache = self.batch_axes, *self._traits
        graph.assumptions = [*feed.assumptions, *walk.assumptions]
        if walk.follows_batch:
            graph.assumptions.append(
                f"The file is fixed at batch {walk.batch}; its shapes are scaled along the batch axis. "
                "Export with a dynamic batch to be sure."
            )
        if walk.bounded:
            flags = ", ".join(f"--dim {name}=N" for name in list(walk.bounded)[:3])
            more = f" and {len(walk.bounded) - 3} more like them" if len(walk.bounded) > 3 else ""
            graph.assumptions.append(
                f"Sizes that depend on the data are at their upper bound; set them: {flags}{more}."
            )
        graph.warnings = [
            f"Unknown operator {op}: only its outputs are counted, so the estimate is incomplete."
            for op in walk.unknown
        ]
        graph.incomplete = bool(walk.unknown)
        return graph

    def read(self, name: str) -> Array | None:
        """A whole stored tensor, or None if its values are not at hand."""
        return self._program.store.read(name)

    def sample(self, name: str, flat_indices: Sequence[int]) -> Array | None:
        """A few values of a stored tensor, or None if they are not at hand."""
        return self._program.store.sample(name, flat_indices)

    def size(self, options: Options) -> int:
        """The longest image side, or the sequence length."""
        feed, lead, axes = self._sized(options)
        return max(feed.shapes[lead.name][axis] for axis in axes)

    def with_size(self, options: Options, size: int) -> Options:
        """The same options at another image side or sequence length. An oblong image keeps its proportions."""
        feed, lead, axes = self._sized(options)
        shapes = sizes.with_size(self.inputs, feed.shapes, lead, axes, size, self.batch_axes)
        symbols = {dim for each in self.inputs for dim in each.dims or ()}
        dims = {name: value for name, value in options.dims.items() if name not in symbols}
        return replace(options, inputs={name: shape for name, shape in shapes.items()}, dims=dims)  # noqa: C416

    def _sized(self, options: Options) -> tuple[Feed, Declared, list[int]]:
        # Sizes that nobody has given are what the caller is about to choose.
        given = inputs.given_shapes(self.inputs, options)
        try:
            feed = inputs.resolve(self.inputs, self.batch_axes, options)
        except ShapeError:
            if given:
                raise
            raise
        for each in sorted(self.inputs, key=lambda each: each.name in self._traits[1]):
            shape, is_convolved = feed.shapes[each.name], ("Conv", each.name) in self._readers
            if axes := sizes.size_axes(each, shape, self.batch_axes[each.name], is_convolved):
                return feed, each, axes
        raise ShapeError(f"No input has an image side or a length: the model has {inputs.describe(self.inputs)}.")

    @cached_property
    def _traits(self) -> tuple[str | None, tuple[str, ...]]:
        return traits.why_untrainable(self._program), traits.kv_cache(self._program)

    def _walk(self, feed: Feed, options: Options) -> tuple[Walk, Trace]:
        """A file with a baked batch is walked at that batch, so one walk serves every other."""
        at = self.baked_batch or feed.batch
        follows = at != feed.batch
        shapes = inputs.at_batch(feed.shapes, self.batch_axes, at) if follows else feed.shapes
        stated = feed.batch if options.batch is None else feed.stated_batch
        walk = Walk(self._program, feed.symbols, options.shapes, at, stated, follows)
        key = repr((shapes, options.dims, options.values, options.shapes, options.shapes and stated, follows))
        key += options.runtime
        if self._last and self._last[0] == key:
            return self._last[1]
        exported = {
            each.name: tuple(dim if isinstance(dim, int) else size for dim, size in zip(each.dims, shapes[each.name]))
            for each in self.inputs
            if each.dims
        }
        refit = None
        if shapes | exported != shapes:
            walk.trusts_declared = False
            if base := self._at_exported_sizes(walk, shapes | exported, options):
                walk.guide = refit = Refit(base, self._program.producer, options.runtime == "onnxruntime")
        trace = self._run(walk, shapes, options)
        walk.assumptions |= refit.assumptions if refit else {}
        self._check_batch(trace, at)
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
                facts[name] = batch.batched(facts[name], axis)
        return walk.run(facts)

    def _check_batch(self, trace: Trace, size: int) -> None:
        """A Reshape to [-1, features] takes any image, and cuts each sample into several."""
        batch_dims = {each.dims[0] for each in self.inputs if each.dims and self.batch_axes[each.name] == 0}
        for output, fact in zip(self.outputs, trace.results):
            if not (output.dims and output.dims[0] in batch_dims and fact.shape and fact.shape[0] != size):
                continue
            for node in (node for node in trace.nodes if node.op == "Reshape" and trace.live[node.outputs[0]]):
                before, after = trace.facts[node.inputs[0]].shape, trace.facts[node.outputs[0]].shape
                if before[:1] == (size,) and after[:1] == fact.shape[:1] and after[0] not in accumulate(before, mul):
                    raise NodeError(
                        f"Node '{node.name}' (Reshape) turns {text(before)} into {text(after)}, which changes the "
                        f"batch from {size} to {after[0]}."
                    )

    def _refuse_unused(self, walk: Walk, options: Options) -> None:
        symbols = [dim for each in self.inputs for dim in each.dims or () if isinstance(dim, str)]
        for name in sorted(options.dims.keys() - walk.used - set(symbols)):
            names = ", ".join(dict.fromkeys([*symbols, *walk.bounded]))
            cure = f"It has {names}." if names else "It has no named sizes; use --input or --batch."
            raise ShapeError(f"--dim names '{name}', but the model has no such size. {cure}")
        for name in sorted(options.shapes.keys() - walk.used):
            raise ShapeError(f"--shape names '{name}', which is not an output of unknown shape. Leave it out.")

    def _cure(self, feed: Feed, options: Options) -> str:
        def works(size: int) -> bool:
            try:
                other = self.with_size(options, size)
                self._walk(inputs.resolve(self.inputs, self.batch_axes, other), other)
            except MemestError:
                return False
            return True

        declared = f"The file declares {inputs.describe(self.inputs)}"
        if all(each.dims == feed.shapes[each.name] for each in self.inputs):
            return "That is at the file's own input shapes, so the model is damaged. Export it again."
        try:
            _, lead, axes = self._sized(options)
        except ShapeError:
            return f"{declared}; check --input against that."
        tries = max(4, _SEARCH_NODES // (len(self._program.main.steps) + 1))
        found = sizes.nearest(self.size(options), works, tries)
        own = [dim for axis in axes if lead.dims and isinstance(dim := lead.dims[axis], int)]
        if not found and own and works(max(own)):
            found = [max(own)]
        if not found:
            return f"{declared}; check --input against that, or export the model at this size."
        shapes = [self.with_size(options, size).inputs[lead.name] for size in found]
        listed = ", ".join(text([shape[axis] for axis in axes]) for shape in shapes)
        return f"The nearest sizes that work: {listed}. Try --input {lead.name}:{text(shapes[-1])}."
