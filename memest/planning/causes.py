"""Finds the causes of a peak that have a cure of their own, from the lives of the tensors that are alive at it."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from memest.hardware.gpu import free_memory
from memest.planning.job import Job
from memest.result import Verdict
from memest.timeline.events import END_OF_POOL, FOLLOW_THE_BATCH, SAME_AT_EVERY_BATCH, Buffer, Timeline, alive_at
from memest.timeline.replay import Usage
from memest.units import format_size

_NOTICEABLE = 0.1  # of the peak
_CURES_FOR_COLLECTORS = {
    "transformers.Trainer": (
        "Keep Trainer from collecting logits on the GPU",
        "set eval_accumulation_steps to move them to the CPU, and pass preprocess_logits_for_metrics to keep only "
        "what the metrics need, such as the argmax",
    )
}


class Cause(NamedTuple):
    size: int  # what its cure frees at the peak
    finding: str
    cure: str
    how: str
    grows: bool = False  # it can pile up from step to step


class _Lives:
    """When each buffer is made and freed, as positions in the whole run."""

    def __init__(self, timeline: Timeline) -> None:
        self.made: dict[Buffer, int] = {}
        self.step: dict[Buffer, int] = {}  # in which it is made; -1 is the set-up
        self.freed: dict[Buffer, int] = {}
        self.row: dict[Buffer, int] = {}  # -1 outside the model's layers
        self.work_before: dict[Buffer, int] = {}  # how many allocations the model's layers had made by then
        self._backward: list[int] = []
        self._training_steps: set[int] = set()
        events = ((step, event) for step, part in enumerate(timeline.parts, -1) for event in part)
        self._end = sum(map(len, timeline.parts))
        work = 0
        for position, (step, (allocates, buffer, row, phase)) in enumerate(events):
            if phase == "backward":
                self._backward.append(position)
                self._training_steps.add(step)
            if not allocates:
                self.freed[buffer] = position
                continue
            self.made[buffer], self.step[buffer], self.row[buffer] = position, step, row
            self.work_before[buffer] = work = work + (row >= 0)

    def serves_backward(self, buffer: Buffer) -> bool:
        """Whether a backward pass frees it, or runs in its own step while it is alive."""
        end = self.freed.get(buffer, self._end)
        in_its_step = self.step[buffer] in self._training_steps and self._has_backward(self.made[buffer], end)
        return in_its_step or self._has_backward(end, end)

    def _has_backward(self, first: int, last: int) -> bool:
        at = bisect_left(self._backward, first)
        return at < len(self._backward) and self._backward[at] <= last


def causes_in_the_code(job: Job, shortfall: int) -> list[Cause]:
    """The largest first. Each is a good part of the peak, or else all that keeps the job from fitting."""
    timeline, usage = job.simulation.timeline, job.usage()
    lives, alive = _Lives(timeline), alive_at_peak(timeline, usage)
    passing = [each for each in alive if each.kind in FOLLOW_THE_BATCH]
    graphs = {each for each in passing if each.is_saved and not lives.serves_backward(each)}
    idle = set(_left_over([each for each in alive if not each.is_used and each not in graphs], lives, usage.peak_step))
    others = [each for each in passing if not each.is_saved and each not in idle]
    collected = set(_from_earlier_calls(others, lives, usage.peak_step))
    found = [*_unused_graphs([*graphs]), *_collected([*collected], job.simulation.collector), *_idle([*idle])]
    least = min(_NOTICEABLE * usage.allocated, shortfall if shortfall > 0 else usage.allocated)
    return sorted((cause for cause in found if cause.size >= least), reverse=True)


def memory_fraction(job: Job, verdict: Verdict) -> list[Cause]:
    """Only if the job would fit in what is free."""
    beyond = free_memory(job.gpu, job.options) - verdict.memory
    if not 0 < -verdict.headroom <= beyond:
        return []
    finding = f"PyTorch's memory fraction keeps {format_size(beyond)} of the free memory from the job."
    how = "set_per_process_memory_fraction or per_process_memory_fraction sets it"
    return [Cause(beyond, finding, "Raise that fraction", how)]


def fragmentation(job: Job, verdict: Verdict | None) -> Cause | None:
    """Only if the job would fit without the gaps between its blocks."""
    if verdict is None or verdict.headroom >= 0 or job.options.runtime != "torch":
        return None
    tensors = job.demand.without_workspaces
    gaps = verdict.needed - verdict.context - verdict.held_back - tensors
    if gaps < max(-verdict.headroom, _NOTICEABLE * tensors):
        return None
    if (idle := _idle_in_private_pools(job.simulation.timeline)) >= gaps / 2:
        finding = f"CUDA graphs keep about {format_size(min(idle, gaps))} that nothing else can use between replays."
        how = "pass one torch.cuda.graph_pool_handle() to all of them, or compile without reduce-overhead"
        return Cause(gaps, finding, "Let the graphs share a pool, or do without them", how)
    finding = (
        f"The cause is fragmentation: the tensors take {format_size(tensors)}, which would fit, and the gaps that the "
        f"allocator leaves between them {format_size(gaps)} more."
    )
    if not job.capabilities.runs_own_loop:  # its steps have one shape already
        return Cause(gaps, finding, "", "")
    return Cause(gaps, finding, "Give the steps the same shapes", "pad to a few fixed sizes, and run the largest first")


def _idle_in_private_pools(timeline: Timeline) -> int:
    """The most that these pools have held beyond their live tensors, at any one time."""
    live, held, most = Counter[int](), Counter[int](), 0
    for allocates, buffer, _, _ in (event for part in timeline.parts for event in part if event[1].stream < 0):
        live[pool := buffer.stream] += buffer.size if allocates else -buffer.size
        held[pool] = live[pool] if buffer.kind == END_OF_POOL else max(held[pool], live[pool])
        most = max(most, held.total() - live.total())
    return most


def bound_explained(alive: Sequence[Buffer], allocated: int) -> str:
    """A sentence, if a good part of the peak has sizes that were taken at their upper bound."""
    # A weight's gradient is made from bounded tensors, but has the weight's size.
    bounded = [each for each in alive if each.is_bounded and each.kind in FOLLOW_THE_BATCH]
    if not bounded or _size(bounded) < _NOTICEABLE * allocated:
        return ""
    return (
        f"An upper bound decides it: {format_size(_size(bounded))} of it{_made_at(bounded)} has sizes that depend on "
        "the weights, such as the number of boxes or tokens that are kept. A real run may need less."
    )


def logits_explained(job: Job) -> str:
    """A sentence, if a good part of the peak is the logits of every token and the copies that the loss makes."""
    sizes = {prod(each.shape) for each in job.workload.outputs if each.name == "logits" and len(each.shape) == 3}
    usage = job.usage()
    alive = (each for each in alive_at_peak(job.simulation.timeline, usage) if each.kind not in SAME_AT_EVERY_BATCH)
    logits = [each for each in alive if each.origin and prod(each.origin.shape) in sizes]
    if _size(logits) < _NOTICEABLE * usage.allocated:
        return ""
    return f"The logits and the loss take {format_size(_size(logits))} of the peak."


def alive_at_peak(timeline: Timeline, usage: Usage) -> list[Buffer]:
    peak = usage.by_step.get(usage.peak_step)
    return alive_at(timeline, usage.peak_step, peak.position) if peak else []


def _left_over(unused: Sequence[Buffer], lives: _Lives, peak_step: int) -> Iterator[Buffer]:
    """What is loaded, or made in the set-up. A line that adds to its tensors in several steps collects results."""
    tensors = [each for each in unused if each.kind in (*FOLLOW_THE_BATCH, "weights")]
    steps_by_line = Counter(source for source, _ in {(_source(each), lives.step[each]) for each in tensors})
    for each in tensors:
        is_loaded = _operator(each) == "_to_copy" and each.kind == "inputs"
        is_early = (lives.step[each] < 0 or _operator(each) == "clone") and lives.step[each] < peak_step
        if (is_loaded or is_early) and steps_by_line[_source(each)] == 1:
            yield each


def _from_earlier_calls(buffers: Sequence[Buffer], lives: _Lives, peak_step: int) -> Iterator[Buffer]:
    """Code often holds the last call's results until it has the next ones, so two of a kind don't count."""
    results = [each for each in buffers if lives.step[each] >= 0 and not lives.serves_backward(each)]
    alike = Counter((lives.row[each], each.origin) for each in results)
    occasions = Counter(origin for origin, _ in {(each.origin, lives.work_before[each]) for each in results})
    yield from (each for each in buffers if 0 <= lives.step[each] < peak_step - 1)
    for each in results:
        is_joined = _operator(each) == "cat" and each.kind != "inputs" and lives.row[each] < 0
        if is_joined or (alike[lives.row[each], each.origin] > 2 and occasions[each.origin] > 1):
            yield each


def _unused_graphs(buffers: Sequence[Buffer]) -> Iterator[Cause]:
    if buffers:
        finding = f"{_share(buffers)} is saved for a backward pass that never runs."
        how = "model.eval() alone doesn't stop autograd from keeping the activations"
        yield Cause(_size(buffers), finding, "Run those forward passes under torch.no_grad()", how, grows=True)


def _collected(buffers: Sequence[Buffer], collector: str) -> Iterator[Cause]:
    if buffers:
        finding = f"{_share(buffers)} is results collected from step to step."
        general = "Collect the results on the CPU", "keep loss.item() or result.detach().cpu(), not the tensor itself"
        yield Cause(_size(buffers), finding, *_CURES_FOR_COLLECTORS.get(collector, general), grows=True)


def _idle(buffers: Sequence[Buffer]) -> Iterator[Cause]:
    for source in dict.fromkeys(map(_source, buffers)):
        made = [each for each in buffers if _source(each) == source]
        finding = f"{_share(made)} stays on the GPU, and no step uses it."
        if any(_operator(each) == "_to_copy" and each.kind != "weights" for each in made):
            how = 'load a checkpoint with map_location="cpu", or del it after load_state_dict'
            yield Cause(_size(made), finding, "Keep what is loaded there on the CPU", how)
        else:
            yield Cause(_size(made), finding, "Free those tensors", "del them, or keep them on the CPU with .cpu()")


def _share(buffers: Sequence[Buffer]) -> str:
    return f"{format_size(_size(buffers))} of the peak{_made_at(buffers)}"


def _size(buffers: Sequence[Buffer]) -> int:
    return sum(each.size for each in buffers)


def _source(buffer: Buffer) -> str:
    return buffer.origin.source if buffer.origin else ""


def _operator(buffer: Buffer) -> str:
    return buffer.origin.operator if buffer.origin else ""


def _made_at(buffers: Sequence[Buffer]) -> str:
    sizes = Counter[str]()
    for buffer in buffers:
        sizes[_source(buffer)] += buffer.size
    source, size = max(sizes.items(), key=lambda item: item[::-1])
    return f", made {'above all ' * (size < sizes.total())}at {source}," if source else ""
