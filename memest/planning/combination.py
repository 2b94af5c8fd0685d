"""Finds the least costly changes that together make a job fit."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from memest.errors import MemestError
from memest.planning.changes import Change, applied, more_gpus
from memest.planning.job import Job
from memest.planning.need import own_replays, with_margin
from memest.planning.verdict import has_room
from memest.progress import report_progress

_MAX_GPUS = 1024
_NEAR_LIMIT = 0.95  # of the memory


def least_costly(job: Job, changes: Sequence[Change], may_shard: bool) -> list[Change] | None:
    """Adds `changes` in their order until the job fits, then takes out each one that it can do without.

    So the most costly change that it returns is as cheap as it can be. More GPUs are the last resort.
    """
    chosen: list[Change] = []
    for change in changes:
        trial = _with(chosen, change)
        fits = _fits(job, trial)
        if fits:
            return _without_redundant(job, trial)
        if fits is not None:
            chosen = trial
    if not may_shard:
        return None
    unquantized = [change for change in changes if "quantize" not in change.settings and _is_applicable(job, change)]
    return on_more_gpus(job, [change for change in unquantized if "optimizer" not in change.settings])


def on_more_gpus(job: Job, changes: Sequence[Change]) -> list[Change] | None:
    """The fewest GPUs, in powers of two, on which the job fits with some of these changes."""
    devices = job.options.devices if job.options.parallel != "fsdp" else 2 * job.options.devices
    devices = max(devices, 2)
    while devices <= _MAX_GPUS:
        trial = [*changes, more_gpus(devices)]
        fits = _fits(job, trial)
        if fits:
            return _without_redundant(job, trial)
        if fits is None or _min_state_bytes(job, trial) < job.budget / 8:  # it is the activations that don't fit
            break
        devices *= 2
    return None


def _with(chosen: Sequence[Change], change: Change) -> list[Change]:
    """A change replaces an earlier one of the same setting. LoRA leaves too little state for a leaner optimizer."""
    replaced = {*change.settings, *(("optimizer",) if "lora" in change.settings else ())}
    return [*(each for each in chosen if replaced.isdisjoint(each.settings)), change]


def _without_redundant(job: Job, changes: list[Change]) -> list[Change]:
    for change in changes[-2::-1]:
        if _fits(job, fewer := [each for each in changes if each is not change]):
            changes = fewer
    return changes


def _fits(job: Job, changes: Sequence[Change]) -> bool | None:
    """None if the model can't take these changes. The cheap checks come first, since a simulation can take seconds."""
    try:
        changed = applied(job, *changes)
        if _min_state_bytes(job, changes) > job.budget:
            return False
        report_progress(f"Trying {', '.join(change.words for change in changes)}")
        if changed.failed:
            return None
        if changed.demand.without_workspaces > changed.budget:
            return False
        if changed.capabilities.is_traced and not changed.simulation.leak:  # one run is enough unless it is close
            need = with_margin(changed, own_replays(changed)).total
            if not _NEAR_LIMIT * changed.memory < need <= changed.memory:
                return need <= changed.memory
        return has_room(changed)
    except MemestError:
        return None


def _is_applicable(job: Job, change: Change) -> bool:
    try:
        return applied(job, change) is not None
    except MemestError:
        return False


def _min_state_bytes(job: Job, changes: Sequence[Change]) -> float:
    """A lower bound on the weights, their gradients and the optimizer's state, which are all alive at once."""
    state = job.simulation.optimizer_state
    weights = min(sum(row.weights for row in job.simulation.layers), job.demand.state)
    gradients = min(weights, state // 2)  # no optimizer keeps more than two copies of what it trains
    sharded = job.options.devices if job.options.parallel == "fsdp" else 1
    regrouped = sharded if any("devices" in change.settings for change in changes) else 1
    parts = enumerate((weights, gradients, state))
    return regrouped * sum(size * prod(change.remaining_share[part] for change in changes) for part, size in parts)
