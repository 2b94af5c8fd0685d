"""Decides whether a job fits in its memory."""

from __future__ import annotations

from functools import cached_property

from memest.planning.job import Job
from memest.planning.margin import fixed_margins, on_the_safe_side
from memest.result import Verdict
from memest.timeline.replay import Usage


class Judge:
    def __init__(self, job: Job) -> None:
        self.job = job

    @property
    def least_margin(self) -> float:
        given = self.job.options.margin
        return round(sum(fixed_margins(self.job.options, self.job.gpu).values()), 2) if given is None else given

    @cached_property
    def margin(self) -> float:
        """Wider by what the step takes if every guess is wrong, in whole percent."""
        if self.job.options.margin is not None:
            return self.job.options.margin
        likely, worst = (job.demand.without_workspaces for job in (self.job, self._if_guesses_are_wrong))
        return round(self.least_margin + max(0, 1 - likely / max(worst, 1)), 2)

    def cap_with(self, margin: float) -> int:
        """What the allocator may reserve once the context and the margin are set aside."""
        return self.job.budget - int(max(self.job.budget, 0) * margin)

    @cached_property
    def fits(self) -> bool:
        """A higher cap moves the blocks too, so it must also run in all of the memory, and if memest guessed wrong."""
        job = self.job
        if not job.runs_within(self.cap_with(self.margin)) or not job.runs_within(job.budget):
            return False
        if job.options.runtime != "torch" or not self.margin:
            return True
        from memest.planning.perturbed_replays import survives_surprises

        worst = self._if_guesses_are_wrong if job.options.margin is None else job
        return all(
            survives_surprises(each.simulation.timeline, job.options, job.budget, series)
            for series, each in enumerate((worst, job))
        )

    def verdict(self) -> Verdict:
        job, cap, least = self.job, self.cap_with(self.margin), self.job.demand.without_workspaces
        tight = not self.fits and (job.runs_within(job.budget) or job.runs_within(cap))
        usage = job.usage(cap) if least <= cap else Usage()
        # Where the tensors would fit but their blocks don't, it is short by what the refused request lacked.
        headroom = cap - usage.reserved if self.fits else min(cap - max(least, usage.wanted), -1)
        return Verdict(self.fits, job.memory, job.context, self.margin, headroom, tight)

    def margin_explained(self) -> str:
        parts = fixed_margins(self.job.options, self.job.gpu)
        if self.margin > self.least_margin:
            guesses = ", ".join(sorted(self.job.simulation.guesses))
            parts[f"what the export hides ({guesses})"] = self.margin - self.least_margin
        return f"The margin is {', '.join(f'{share:.0%} for {why}' for why, share in parts.items())}; --margin sets it."

    @cached_property
    def _if_guesses_are_wrong(self) -> Job:
        return self.job.with_options(on_the_safe_side(self.job.options, self.job.simulation.guesses))


def fits(job: Job) -> bool:
    return Judge(job).fits
