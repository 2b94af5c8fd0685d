"""Changes to a script's code that memest can name, but can't estimate."""

from __future__ import annotations

from collections.abc import Iterator

from memest.planning.job import Job
from memest.result import Advice

_LARGE_SHARE = 0.2  # of the peak


def changes_to_the_code(job: Job, fitting: int) -> Iterator[Advice]:
    """Only those that act on a large part of the peak. A leak comes first."""
    simulation, usage = job.simulation, job.usage()
    weights, _, _, activations, gradients, _ = usage.peak.by_kind
    large = _LARGE_SHARE * usage.allocated
    if leak := simulation.leak:
        made = f" made at {leak.source}" if leak.source else ""
        yield _unestimated(f"Stop keeping the tensors{made}", "keep loss.item() or a detached copy on the CPU instead")
    kinds = simulation.timeline.kinds
    if 0 <= usage.peak_step < len(kinds) and kinds[usage.peak_step] == "validation":
        yield _unestimated("Validate with a smaller batch", "and under torch.no_grad(), if it isn't yet")
    if not job.trains:
        if weights > large:
            yield _unestimated("Load the weights in half precision or in 4 bits", "less precise arithmetic")
        return
    if activations + gradients > large and (fitting or not job.has_batch):
        batch = f"a batch of {fitting} or less" if fitting and job.has_batch else "a smaller batch"
        yield _unestimated(f"Accumulate gradients over passes with {batch}", "call optimizer.step() every few passes")
    if simulation.optimizer_state > large:
        yield _unestimated(
            "Use an optimizer with less state", "such as bitsandbytes' AdamW8bit, or torch.optim.Adafactor"
        )
    if weights + simulation.optimizer_state > 2 * large and simulation.optimizer_state >= weights:
        yield _unestimated("Train fewer weights", "freeze the first layers, or use LoRA from peft")
    elif weights > 2 * large:
        yield _unestimated("Load the frozen weights in 4 bits", "needs bitsandbytes; slower, and less precise")


def _unestimated(change: str, note: str) -> Advice:
    return Advice(change, "", 0, 0, note, estimated=False)
