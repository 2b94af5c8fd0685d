"""The options in, the frozen result out: joins graph, runtime, allocator and GPU."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from typing import Protocol, cast

from memest.errors import OptionError, ShapeError
from memest.from_onnx.graph import Graph, byte_size
from memest.from_onnx.layers.roles import has_parameters
from memest.from_onnx.model import Model
from memest.from_onnx.precision import model_dtypes, precision_of
from memest.hardware.gpu import Gpu
from memest.hardware.select import choose_gpu
from memest.options import Options
from memest.planning.margin import fixed_margins, on_the_safe_side
from memest.result import KINDS, Estimate, FrozenDict, Peak, Step, TensorInfo, Totals, Verdict
from memest.timeline.events import Allocator, Demand, Simulation, Usage, demand, replay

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
        graph = model.graph(options)
        mode = "infer" if options.runtime == "onnxruntime" else options.mode or "train"
        if mode == "train" and (graph.untrainable or not has_parameters(graph)):
            why = graph.untrainable or "it has no parameters, or only inside Loop or an undecided If"
            assumptions += (f"The estimate is for inference. This graph can't be trained: {why}.",)
            mode = "infer"
        job = cls(model, replace(options, mode=mode), gpu, assumptions)
        vars(job)["graph"] = graph  # fills the cached property
        return job

    def under(self, options: Options) -> Job:
        return self if options == self.options else replace(self, options=options)

    def at_batch(self, batch: int) -> Job:
        return self if batch == self.graph.batch else self.under(replace(self.options, batch=batch))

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
    def budget(self) -> int:
        """What the allocator can get."""
        return self.memory - self.context

    @property
    def card_total(self) -> int:
        """Given only --memory on a machine without a GPU, that is all there is to go by."""
        known = self.options.gpu is not None or self.gpu.index is not None
        return max(self.gpu.total, self.memory) if known else self.memory

    @property
    def least_margin(self) -> float:
        given = self.options.margin
        return round(sum(fixed_margins(self.options, self.gpu).values()), 2) if given is None else given

    @cached_property
    def margin(self) -> float:
        """Wider by what the step takes if every guess is wrong, in whole percent."""
        if self.options.margin is not None:
            return self.options.margin
        worst = self._if_guesses_are_wrong.demand.lean
        return round(self.least_margin + max(0, 1 - self.demand.lean / max(worst, 1)), 2)

    @property
    def cap(self) -> int:
        return self.cap_with(self.margin)

    def cap_with(self, margin: float) -> int:
        """What the allocator may reserve once the context and the margin are set aside."""
        return self.budget - int(max(self.budget, 0) * margin)

    def usage(self, cap: int | None = None) -> Usage:
        if cap not in self._usages:
            self._usages[cap] = replay(self.simulation.timeline, self._runtime.make_allocator(self.options, cap))
        return self._usages[cap]

    def runs_within(self, cap: int) -> bool:
        return self.demand.lean <= cap and not self.usage(cap).refused

    @cached_property
    def fits(self) -> bool:
        """A higher cap moves the blocks too, so it must also run in all of the memory, and if memest guessed wrong."""
        if not self.runs_within(self.cap) or not self.runs_within(self.budget):
            return False
        if self.options.runtime != "torch" or not self.margin:
            return True
        from memest.planning.perturbed_replays import survives_surprises

        worst = self._if_guesses_are_wrong if self.options.margin is None else self
        return all(
            survives_surprises(job.simulation.timeline, self.options, self.budget, series)
            for series, job in enumerate((worst, self))
        )

    def estimate(self, judged: bool) -> Estimate:
        """`judged`: end with a verdict on the memory that the job is given, and report what happens within it."""
        simulation, graph, options = self.simulation, self.graph, self.options
        verdict = self._verdict() if judged else None
        usage = self.usage(self.budget if judged and self.runs_within(self.budget) else None)
        per_sample, unknown = self._per_sample()
        assumptions = [*graph.assumptions, *simulation.assumptions, *self.assumptions]
        if simulation.loss and not options.loss:
            assumptions.insert(0, f"The loss is taken to be {simulation.loss}, from the output; --loss sets it.")
        if usage.skipped:
            leaner = f"{len(usage.skipped)} convolution calls take a leaner plan"
            without = "it runs without its memory pattern" if options.runtime == "onnxruntime" else leaner
            assumptions.append(f"For lack of memory, {without}.")
        if judged and options.margin is None:
            assumptions.append(self._margin_explained())
        optimizer = options.optimizer if options.mode == "train" else "none"
        precision = options.precision or precision_of(graph)
        return Estimate(
            model=self.model.name,
            step=Step(options.runtime, options.mode or "", precision, optimizer, simulation.loss, self.gpu.name),
            batch=graph.batch,
            inputs=self._described(graph.inputs),
            outputs=self._described(graph.outputs),
            layers=simulation.layers,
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
        return cast(Runtime, import_module(f"memest.from_onnx.{_RUNTIME_MODULES[self.options.runtime]}"))

    @cached_property
    def _usages(self) -> dict[int | None, Usage]:
        return {}

    @cached_property
    def _if_guesses_are_wrong(self) -> Job:
        return replace(self, options=on_the_safe_side(self.options, self.simulation.guesses))

    def _verdict(self) -> Verdict:
        fits = self.fits
        tight = not fits and (self.runs_within(self.budget) or self.runs_within(self.cap))
        usage = self.usage(self.cap) if self.demand.lean <= self.cap else Usage()
        # Where the tensors would fit but their blocks don't, it is short by what the refused request lacked.
        headroom = self.cap - usage.reserved if fits else min(self.cap - max(self.demand.lean, usage.wanted), -1)
        return Verdict(fits, self.memory, self.context, self.margin, headroom, tight)

    def _margin_explained(self) -> str:
        parts = fixed_margins(self.options, self.gpu)
        if self.margin > self.least_margin:
            guesses = ", ".join(sorted(self.simulation.guesses))
            parts[f"what the export hides ({guesses})"] = self.margin - self.least_margin
        return f"The margin is {', '.join(f'{share:.0%} for {why}' for why, share in parts.items())}; --margin sets it."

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
        breakdown = FrozenDict(zip(KINDS, by_kind))
        return Peak(usage.allocated, usage.reserved, usage.reserved + self.context, name, phase, breakdown, index)
