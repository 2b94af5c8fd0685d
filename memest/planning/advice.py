"""Advice: each change is estimated afresh, and those with which the wanted batch fits are marked."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from memest.errors import MemestError
from memest.notes import Setting, Together, as_string, listed
from memest.optional_libraries import how_to_install
from memest.planning.causes import Cause, causes_in_the_code, fragmentation, logits_explained, memory_fraction
from memest.planning.changes import (
    Change,
    Price,
    applied,
    can_shard,
    combinable_changes,
    compiling,
    lacking_library,
    other_changes,
)
from memest.planning.combination import least_costly, on_more_gpus
from memest.planning.job import Job
from memest.planning.script_advice import changes_to_the_code, stopping_the_leak
from memest.planning.search import at_smallest_batch, largest_batch, largest_fitting
from memest.planning.verdict import has_doubts_at, has_room, verdict_of
from memest.progress import report_progress
from memest.result import Advice
from memest.units import format_size

_MAX_PEAK_RATIO = 0.99  # a change must save a hundredth of the peak, or raise the batch
_MAX_ROWS_TO_COMPILE = 500  # the search for its batch compiles a model about four times


def advice_for(job: Job, goal: int | None, every_change: bool) -> tuple[Advice, ...]:
    """`goal` is the batch that should fit. Without `every_change`, it gives only what it recommends for that.

    Memory that the job has no use for comes first, since giving that up costs nothing.
    """
    if job.failed:
        return ()
    verdict, leak = verdict_of(job), job.simulation.leak
    causes = causes_in_the_code(job, -verdict.headroom) if job.capabilities.runs_own_loop else []
    causes += memory_fraction(job, verdict)
    is_cured = verdict.headroom < 0 <= verdict.headroom + sum(cause.size for cause in causes)
    cures = tuple(_cure(cause, recommended=is_cured) for cause in causes)
    if leak and leak.is_serious:  # any other change only puts the crash off
        piles_up = any(cause.grows for cause in causes)
        return cures if piles_up else (*stopping_the_leak(job), *cures)
    if is_cured and not every_change:
        return cures
    rows = [replace(row, recommended=row.recommended and not is_cured) for row in _changes(job, goal, every_change)]
    if cause := fragmentation(job, verdict):
        cured = next((row for row in rows if row.recommended and "expandable" in row.flags), None)
        rows = [replace(row, cause=cause.finding) if row is cured else row for row in rows]
        rows += [] if cured or not cause.cure else [_cure(cause, recommended=False)]
    return (*cures, *rows)


def _cure(cause: Cause, recommended: bool) -> Advice:
    return Advice(cause.cure, "", 0, 0, cause.how, estimated=False, recommended=recommended, cause=cause.finding)


def _changes(job: Job, goal: int | None, every_change: bool) -> tuple[Advice, ...]:
    fitting = largest_fitting(job) if job.has_batch else job.batch * has_room(job)
    goal = goal if goal and goal > fitting else None
    offered = combinable_changes(job)
    changes = [change for change in offered if not lacking_library(job, change)]
    plans = [[change] for change in (*changes, *other_changes(job)) if change.has_own_row] if every_change else []
    compilable = [*compiling(job)] if every_change else []
    compiled = [[change] for change in compilable if not _compiles_for_minutes(job) and _lowers_the_peak(job, change)]
    plans += compiled
    best = _best_plan(job, changes, goal, fitting, every_change) if goal else None
    if goal and compiled and _price(best) > Price.START_UP:
        best = least_costly(_at(job, goal), compiled[0], False) or best
    alters_training = best and any(change.price == Price.RESULT for change in best)
    others = _keeping_the_result(_at(job, goal), changes) if goal and every_change and alters_training else ()
    for plan in (best, *others):
        plans += [plan] if plan and plan not in plans else []
    accumulation = list(_accumulation(job, goal, fitting)) if goal else []
    prefers_accumulation = bool(accumulation) and _price(best) >= Price.OFFLOADING

    rows, peak = [], job.usage().allocated
    for plan in plans:
        row = _estimated(job, plan, goal)
        if row and (row.batch > fitting or row.reaches_goal or plan == best or row.allocated < _MAX_PEAK_RATIO * peak):
            rows.append(replace(row, recommended=plan == best and not prefers_accumulation))
    rows.sort(key=lambda row: (-row.batch, row.allocated))
    rows += (replace(row, recommended=prefers_accumulation) for row in accumulation)
    rows += (_left_to_the_user(change) for change in compilable if _compiles_for_minutes(job))
    if goal or every_change:
        to_beat = Price.HARDWARE + 1 if every_change else Price.SPEED if prefers_accumulation else _price(best)
        rows += _not_installed(job, [change for change in offered if change.price < to_beat], every_change)
    return (*rows, *(changes_to_the_code(job, fitting) if job.capabilities.runs_own_loop else ()))


def _compiles_for_minutes(job: Job) -> bool:
    """A script has no option with which the user could try it instead."""
    return not job.capabilities.runs_own_loop and len(job.simulation.layers) > _MAX_ROWS_TO_COMPILE


def _left_to_the_user(change: Change) -> Advice:
    note = f"for a model this large that takes minutes, so add {_flags(change.settings)} to estimate it"
    return Advice(_capitalised(change.words), "", 0, 0, note, estimated=False)


def _price(plan: Sequence[Change] | None) -> Price:
    return max(change.price for change in plan) if plan else Price.HARDWARE


def _at(job: Job, batch: int) -> Job:
    return job.at_batch(batch) if job.has_batch else job


def _keeping_the_result(job: Job, changes: Sequence[Change]) -> Iterator[list[Change] | None]:
    """The ways to train just what was asked for: by offloading, and on more GPUs."""
    if can_shard(job):
        same = [change for change in changes if change.price != Price.RESULT]
        yield least_costly(job, same, False)
        yield on_more_gpus(job, same)


def _not_installed(job: Job, changes: Sequence[Change], every_change: bool) -> Iterator[Advice]:
    """Names the first change that each missing library would allow. Only a large loss makes Liger worth a word."""
    lacking = {library: change for change in reversed(changes) if (library := lacking_library(job, change))}
    for library, change in reversed(lacking.items()):
        cause = logits_explained(job) if "liger" in change.settings else ""
        if cause or every_change or "liger" not in change.settings:
            note = f"to try {_flags(change.settings)}, memest needs {library}. {how_to_install(library)}"
            yield Advice(_capitalised(change.words), "", 0, 0, note, estimated=False, cause=cause)


def _lowers_the_peak(job: Job, change: Change) -> bool:
    """One run, to spare a slow change the search for its batch."""
    report_progress(f"Estimating with {change.words}")
    try:
        changed = applied(job, change)
        return not changed.failed and changed.usage().allocated < _MAX_PEAK_RATIO * job.usage().allocated
    except MemestError:
        return False


def _best_plan(job: Job, changes: Sequence[Change], goal: int, fitting: int, thorough: bool) -> list[Change] | None:
    """Failing the goal, it makes the smallest batch fit."""
    if fitting and not thorough:  # a smaller batch is the lesser change
        return least_costly(job.at_batch(goal), [each for each in changes if each.price < Price.OFFLOADING], False)
    plan = least_costly(_at(job, goal), changes, can_shard(job))
    if plan or fitting or not job.has_batch:
        return plan
    smallest = at_smallest_batch(job)
    plan = least_costly(smallest, changes, can_shard(job)) if goal > smallest.batch else None
    return plan or least_costly(smallest, [*changes, *other_changes(smallest)], False)


def _estimated(job: Job, plan: Sequence[Change], goal: int | None) -> Advice | None:
    words = str(listed([change.words for change in plan]))
    report_progress(f"Estimating with {words}")
    try:
        if (changed := applied(job, *plan)).failed:
            return None
        batch = largest_fitting(changed) if job.has_batch else 0
        enough = goal is not None and (batch >= goal if job.has_batch else has_room(changed))
        if goal and enough and job.has_batch and (changed.is_compiled or goal == changed.batch):
            enough = _smaller_batch_fits(changed.at_batch(goal))
    except MemestError:  # the model has nothing for this change to act on, or a library is missing
        return None
    typed = {name: value for change in plan for name, value in (change.typed or change.settings).items()}
    if job.capabilities.runs_own_loop:  # the others are changes to its code
        typed = {name: value for name, value in typed.items() if name == "allocator"}
    note = "; ".join(change.note for change in plan)
    if host := changed.simulation.host:
        words += f", with {format_size(host.per_machine)} of RAM"
    row = Advice(_capitalised(words), _flags(typed), changed.usage().allocated, batch, note, enough)
    return _with_doubts(row, job, changed)


def _smaller_batch_fits(job: Job) -> bool:
    """For a batch below one that fits. Compiled code may need more there, and any job's own replay may fail."""
    return has_room(job) if job.is_compiled else job.working_cap is not None


def _with_doubts(row: Advice, job: Job, changed: Job) -> Advice:
    """What the first run didn't see, a changed one doesn't see either, though it may not raise the same doubt."""
    if job.simulation.incomplete or has_doubts_at(changed, row.batch):
        return replace(row, reaches_goal=False, incomplete=True)
    return row


def _accumulation(job: Job, wanted: int, fitting: int) -> Iterator[Advice]:
    """Even passes that add up to the wanted batch. Gradients then stay through every forward pass."""
    if not job.trains or not fitting or "accumulate" not in job.capabilities.honours:
        return
    accumulating = job.changed(accumulate=True)
    if most := largest_batch(accumulating, wanted).pick:
        passes = -(-wanted // most)
        each = -(-wanted // passes)
        each = each if _smaller_batch_fits(accumulating.at_batch(each)) else most
        words = f"Accumulate {passes} passes of {each} for a batch of {passes * each}"
        allocated = accumulating.at_batch(each).usage().allocated
        has_batch_norm = any("BatchNorm" in row.type for row in job.simulation.layers)
        note = "BatchNorm sees one pass at a time" if has_batch_norm else "step the optimizer after the last pass"
        row = Advice(words, _flags({"accumulate": True, "batch": each}), allocated, most, note, reaches_goal=True)
        yield _with_doubts(row, job, accumulating.at_batch(each))


def _capitalised(words: str) -> str:
    return words[0].upper() + words[1:]


def _flags(settings: Mapping[str, object]) -> str:
    return as_string(Together(Setting(name, value) for name, value in settings.items()))
