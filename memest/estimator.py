"""The options in, the frozen result out: joins graph, runtime, allocator and GPU."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from types import MappingProxyType
from typing import Protocol, cast

from memest.errors import OptionError, ShapeError
from memest.graph import Model
from memest.graph.types import Graph, byte_size
from memest.hardware.gpu import Gpu
from memest.hardware.select import choose_gpu
from memest.margin import default_margin
from memest.options import Options
from memest.result import KINDS, Estimate, Peak, Step, TensorInfo, Totals, Verdict
from memest.runtimes.precision import model_dtypes, precision_of
from memest.runtimes.timeline import Allocator, Demand, Simulation, Usage, demand, replay

_RUNTIME_MODULES = {"torch": "pytorch", "onnxruntime": "onnxruntime", "keep-all": "keep_all"}


class Runtime(Protocol):
    def simulate(self, graph: Graph, options: Options, gpu: Gpu) -> Simulation: ...

    def make_allocator(self, options: Options, cap: int | None) -> Allocator: ...


@dataclass(frozen=True)
class Job:
    """A model with settled options on a chosen GPU. Everything else is worked out on first use."""

    model: Model
    options: Options
    gpu: Gpu
    assumptions: tuple[str, ...] = ()

    @classmethod
    def of(cls, model: Model, options: Options) -> Job:
        gpu, assumptions = choose_gpu(options.gpu)
        untrainable = model.graph(options).untrainable if options.runtime != "onnxruntime" else None
        if untrainable and options.mode != "infer":
            assumptions += (f"This graph can't be trained ({untrainable}), so the estimate is for inference.",)
        mode = "infer" if untrainable or options.runtime == "onnxruntime" else options.mode or "train"
        return cls(model, replace(options, mode=mode), gpu, assumptions)

    def under(self, options: Options) -> Job:
        return self if options == self.options else replace(self, options=options)

    def at_batch(self, batch: int) -> Job:
        return self.under(replace(self.options, batch=batch))

    @cached_property
    def graph(self) -> Graph:
        return self.model.graph(self.options)

    @cached_property
    def simulation(self) -> Simulation:
        return self._runtime.simulate(self.graph, self.options, self.gpu)

    @cached_property
    def demand(self) -> Demand:
        return demand(self.simulation.timeline)

    @property
    def memory(self) -> int:
        return self.options.memory or self.gpu.free

    @property
    def context(self) -> int:
        return self.simulation.context if self.options.context is None else self.options.context

    @property
    def margin(self) -> float:
        if self.options.margin is not None:
            return self.options.margin
        return default_margin(self.options, self.simulation, self.gpu)[0]

    @property
    def cap(self) -> int:
        """What the allocator may reserve once the context and the margin are set aside."""
        room = self.memory - self.context
        return room - int(max(room, 0) * self.margin)

    def usage(self, cap: int | None = None) -> Usage:
        if cap not in self._usages:
            self._usages[cap] = replay(self.simulation.timeline, self._runtime.make_allocator(self.options, cap))
        return self._usages[cap]

    def runs_within(self, cap: int) -> bool:
        return self.demand.lean <= cap and not self.usage(cap).refused

    def estimate(self, judged: bool) -> Estimate:
        """`judged`: end with a verdict on the memory that the job is given, and report what happens within it."""
        simulation, graph, options = self.simulation, self.graph, self.options
        verdict = self._verdict() if judged else None
        usage = self.usage(self.memory - self.context if verdict and (verdict.fits or verdict.tight) else None)
        per_sample, unknown = self._per_sample()
        assumptions = [*graph.assumptions, *simulation.assumptions, *self.assumptions]
        if simulation.loss and not options.loss:
            assumptions.insert(0, f"The loss is taken to be {simulation.loss}, from the output; --loss sets it.")
        if usage.skipped:
            assumptions.append(f"For lack of memory, {len(usage.skipped)} convolution calls take a leaner plan.")
        if judged and options.margin is None:
            assumptions.append(default_margin(options, simulation, self.gpu)[1])
        optimizer = options.optimizer if options.mode == "train" else "none"
        precision = options.precision or precision_of(graph)
        return Estimate(
            model=self.model.name,
            step=Step(options.runtime, options.mode or "", precision, optimizer, simulation.loss, self.gpu.name),
            batch=graph.batch,
            inputs=self._described(graph.inputs),
            outputs=self._described(graph.outputs),
            layers=tuple(simulation.layers),
            totals=self._totals(),
            peak=self._peak(usage),
            per_sample=per_sample,
            assumptions=tuple(assumptions),
            warnings=(*graph.warnings, *simulation.warnings, *unknown),
            incomplete=graph.incomplete or simulation.incomplete,
            verdict=verdict,
            moments=tuple(usage.moments),
        )

    @property
    def _runtime(self) -> Runtime:
        return cast(Runtime, import_module(f"memest.runtimes.{_RUNTIME_MODULES[self.options.runtime]}"))

    @cached_property
    def _usages(self) -> dict[int | None, Usage]:
        return {}

    def _verdict(self) -> Verdict:
        fits = self.runs_within(self.cap)
        tight = not fits and self.runs_within(self.memory - self.context)
        usage = self.usage(self.cap) if self.demand.lean <= self.cap else Usage()
        # Where the tensors would fit but their blocks don't, it is short by what the refused request lacked.
        headroom = self.cap - usage.allocated if fits else min(self.cap - max(self.demand.lean, usage.wanted), -1)
        return Verdict(fits, self.memory, self.context, self.margin, headroom, tight)

    def _per_sample(self) -> tuple[int, list[str]]:
        """From the bytes asked for, because the allocator's rounding would drown the difference."""
        try:
            return self.at_batch(self.graph.batch + 1).demand.full - self.demand.full, []
        except (ShapeError, OptionError):
            return 0, ["The bytes per batch element are unknown and shown as 0: the model takes no larger batch."]

    def _described(self, names: tuple[str, ...]) -> tuple[TensorInfo, ...]:
        dtypes = model_dtypes(self.options.precision)
        tensors = (self.graph.tensors[name] for name in names)
        return tuple(TensorInfo(t.name, t.shape, dtypes.get(t.dtype, t.dtype)) for t in tensors)

    def _totals(self) -> Totals:
        rows, graph = self.simulation.layers, self.graph
        inputs, cache = (
            sum(byte_size(tensor.shape, tensor.dtype) for tensor in self._described(names))
            for names in (graph.inputs, graph.kv_cache)
        )
        return Totals(
            activation=sum(row.activation for row in rows),
            saved=sum(row.saved for row in rows),
            weights=sum(row.weights for row in rows),
            gradient=sum(row.gradient for row in rows),
            workspace=max((row.workspace for row in rows), default=0),
            optimizer=self.simulation.optimizer_state,
            inputs=inputs,
            kv_cache=cache,
        )

    def _peak(self, usage: Usage) -> Peak:
        index, phase, by_kind = usage.peak
        name = self.simulation.layers[index].name if index >= 0 else phase
        breakdown = MappingProxyType(dict(zip(KINDS, by_kind)))
        return Peak(usage.allocated, usage.reserved, usage.reserved + self.context, name, phase, breakdown, index)
