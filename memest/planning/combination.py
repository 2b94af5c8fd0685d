"""Finds the least costly changes that together make a job fit."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from math import inf, prod

from memest.errors import MemestError
from memest.planning.changes import Change, applied, more_gpus
from memest.planning.job import Job
from memest.planning.need import own_replays, with_margin
from memest.planning.verdict import has_room
from memest.progress import report_progress

_MAX_GPUS = 1024
_NEAR_LIMIT = 0.95  # of the memory
_MOST_OVER_MIN_STATE = 1.5  # the bound leaves out adapters, an optimizer's temporary copies and what isn't quantized
# memest can't know the host that the job will run on. Offloading is recommended only if it takes at most this many
# times the GPU's memory, which desktops and rented machines commonly have for each GPU.
_HOST_PER_GPU = 2


def least_costly(job: Job, changes: Sequence[Change], may_shard: bool) -> list[Change] | None:
    """Adds `changes` in their order until the job fits, then takes out each one that it can do without.

    So the most costly change that it returns is as cheap as it can be. More GPUs are the last resort.
    """
    chosen: list[Change] = []
    for change in changes:
        if _is_spent(change, chosen):
            continue
        trial = _with(chosen, change)
        fits = _fits(job, trial)
        if fits:
            return _without_redundant(job, trial, changes)
        if fits is not None:
            chosen = trial
    return on_more_gpus(job, changes) if may_shard else None


def on_more_gpus(job: Job, changes: Sequence[Change]) -> list[Change] | None:
    """The fewest GPUs, in powers of two, on which the job fits with some of these changes."""
    others = (change for change in changes if change.settings.keys().isdisjoint(("optimizer", "offload", "parallel")))
    usable = [change for change in others if _is_applicable(job, change)]
    chosen: list[Change] = reduce(_with, usable, [])
    devices, unsharded = job.options.devices, 0.0  # the second is what no number of GPUs takes from the peak
    while (devices := 2 * devices) <= _MAX_GPUS and unsharded < job.budget:
        trial = [*chosen, more_gpus(job, devices)]
        if unsharded + (state := _min_state_bytes(job, trial)) > job.budget:
            continue
        fits = _fits(job, trial)
        if fits:
            return _without_redundant(job, trial, usable)
        if fits is None:  # the model may take neither Liger's kernels nor 4-bit weights
            plain = [change for change in usable if change.settings.keys().isdisjoint(("liger", "quantize"))]
            return on_more_gpus(job, plain) if plain != usable else None
        if state < job.budget / 32:  # it is the activations that don't fit
            break
        unsharded = max(applied(job, *trial).demand.without_workspaces - _MOST_OVER_MIN_STATE * state, 0)
    return None


def _with(chosen: Sequence[Change], change: Change) -> list[Change]:
    """A change replaces an earlier one of the same setting.

    LoRA and offloading leave too little state on the GPU for a leaner optimizer.
    """
    replaced = {*change.settings, *(("optimizer",) if {"lora", "offload"} & change.settings.keys() else ())}
    return [*(each for each in chosen if replaced.isdisjoint(each.settings)), change]


def _is_spent(change: Change, chosen: Sequence[Change]) -> bool:
    """Whether it acts only on the gradients and the optimizer's state, after LoRA has done away with them."""
    return change.remaining_share[0] == 1 > min(change.remaining_share) and any("lora" in x.settings for x in chosen)


def _without_redundant(job: Job, plan: list[Change], changes: Sequence[Change]) -> list[Change]:
    """A change that must stay may give way to a part of itself, as LoRA on 4-bit weights does to LoRA."""
    for change in plan[-2::-1]:
        parts = [each for each in changes if each.settings.items() < change.settings.items()]
        at = plan.index(change)
        trials = ([*plan[:at], *lesser, *plan[at + 1 :]] for lesser in ([], *([each] for each in parts)))
        plan = next((trial for trial in trials if _fits(job, trial)), plan)
    return plan


def _fits(job: Job, changes: Sequence[Change]) -> bool | None:
    """None if the model can't take these changes. The cheap checks come first, since a simulation can take seconds."""
    try:
        changed = applied(job, *changes)
        if _min_state_bytes(job, changes) > job.budget:
            return False
        staying = [change for change in changes if "offload" not in change.settings]
        # A pipeline is loaded on the host whether it is offloaded or not.
        is_limited = len(staying) < len(changes) and not job.capabilities.is_pipeline
        most_on_host = _HOST_PER_GPU * job.memory if is_limited else inf
        if _min_state_bytes(job, staying) - _min_state_bytes(job, changes) > most_on_host:
            return None
        report_progress(f"Trying {', '.join(change.words for change in changes)}")
        if changed.failed or (changed.simulation.incomplete and not job.simulation.incomplete):
            return None
        if (host := changed.simulation.host) and host.per_process > most_on_host:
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
    parts = enumerate((weights, gradients, state))
    return sum(size * prod(change.remaining_share[part] for change in changes) for part, size in parts)
