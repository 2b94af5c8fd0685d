"""What memest assumed: the options that it chose, and its assumptions in order of their effect on the peak."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

from memest.notes import Assumption, Text, Worded, as_string
from memest.planning.job import Job
from memest.result import KINDS, LayerMemory, Verdict
from memest.timeline.events import FOLLOW_THE_BATCH, Buffer
from memest.timeline.replay import Usage

# Whoever gives one of these has said whether the job trains.
_IMPLY_THE_MODE = ("optimizer", "loss", "lora", "generate", "freeze", "checkpoint", "accumulate", "ema")


def chosen_options(job: Job) -> tuple[str, ...]:
    """Of the options that decide the figures most, those that the user left to memest."""
    options = job.options
    only_infers = options.runtime == "onnxruntime" and "runtime" in options.given
    if job.capabilities.derives_inputs:
        has_shapes = "inputs" in options.given
    else:
        has_shapes = bool(options.inputs) or job.capabilities.is_traced
    is_chosen = {
        "mode": options.given.isdisjoint(_IMPLY_THE_MODE) and not only_infers,
        "runtime": options.runtime != "torch",
        "batch": not has_shapes and job.batch not in options.dims.values(),
        "inputs": not has_shapes and job.capabilities.derives_inputs and bool(job.workload.inputs),
        "precision": options.precision is not None,
        "optimizer": job.trains,
        "parallel": options.parallel is not None,
        "gpu": True,
    }
    open_to_choice = (job.capabilities.honours | {"inputs"}) - options.given
    return tuple(name for name, chosen in is_chosen.items() if chosen and name in open_to_choice)


def by_effect(
    assumptions: Iterable[Text], job: Job, usage: Usage, rows: Sequence[LayerMemory], verdict: Verdict | None
) -> tuple[str, ...]:
    """The one that decides the most bytes comes first. Those that decide none keep their order, at the end."""
    peak = _Peak(job, usage, rows, verdict)
    return tuple(map(as_string, sorted(assumptions, key=lambda text: -peak.decided_by(text))))


class _Peak:
    """The size of each part that an assumption can name."""

    def __init__(self, job: Job, usage: Usage, rows: Sequence[LayerMemory], verdict: Verdict | None) -> None:
        self._timeline, self._usage, self._rows = job.simulation.timeline, usage, rows
        self._sizes = dict(zip(KINDS, usage.peak.by_kind))
        self._sizes |= {"context": job.context, "gaps": usage.reserved - usage.allocated}
        self._sizes["margin"] = verdict.held_back if verdict else 0

    def decided_by(self, text: Text) -> int:
        note = text.note if isinstance(text, Worded) else text
        if not isinstance(note, Assumption):
            return 0
        parts = (self._sizes[part] if part in self._sizes else self._by_maker[part] for part in note.parts)
        return note.size + sum(parts) + sum(self._by_maker[kind] for kind in note.layer_types)

    @cached_property
    def _by_maker(self) -> Counter[str]:
        """The tensors at the peak that the loss has made, that each type of layer has, and that have bounded sizes."""
        step, sizes = self._usage.peak_step, Counter[str]()
        if step not in self._usage.by_step:
            return sizes
        makers: dict[Buffer, str] = {}
        for allocates, buffer, row, phase in self._timeline.parts[step + 1][: self._usage.by_step[step].position + 1]:
            if not allocates:
                makers.pop(buffer, None)
            else:
                makers[buffer] = self._rows[row].type if row >= 0 else "loss" if phase == "backward" else phase
        for buffer, maker in makers.items():
            sizes[maker] += buffer.size
            sizes["bounded"] += buffer.size * (buffer.is_bounded and buffer.kind in FOLLOW_THE_BATCH)
        return sizes
