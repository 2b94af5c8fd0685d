"""The safety margin: memory that is held back for what the replays can't foresee.

calibration/margin.py derives these figures from the limits that were recorded on a GPU. Its README has the method.
"""

from __future__ import annotations

from dataclasses import replace
from math import ceil
from typing import NamedTuple

from memest.options import Options
from memest.planning.job import Job
from memest.timeline.allocator_settings import UNLIMITED


class Margin(NamedTuple):
    """`of_largest` and `least_lost` are multiples of the largest tensor: what one badly placed block can cost."""

    share: float  # of the allocator's memory
    of_largest: float = 0  # added to what the replays need
    least_lost: float = 0  # the least that is taken to be lost between blocks, whatever the replays find
    most_lost: int = UNLIMITED  # in one block, where the allocator's settings bound that
    share_of_kept: float = 0  # takes the place of `share` for what a script makes once and keeps

    def added_to(self, cap: int, tensors: int, largest: int, kept: int = 0) -> int:
        """`cap` is what the replays need, and `tensors` is the most that the tensors take at once."""
        least = max(cap + self.of_largest * largest, tensors + self.least_lost * min(largest, self.most_lost))
        return ceil((least - kept) / (1 - self.share) + kept / (1 - self.share_of_kept))


# By what memest was given, and by the mode. Without module names, nothing bounds what variables keep alive.
CALIBRATED = {
    ("code", "train"): Margin(0.02, 0.1, 0),
    ("code", "infer"): Margin(0.02, 0, 1),
    ("file", "train"): Margin(0.035, 0, 0),
    ("file", "infer"): Margin(0.06, 0, 0.75),
    ("file without modules", "infer"): Margin(0.525, 0.1, 0),
    ("onnxruntime", "infer"): Margin(0.095, 0, 0),
    ("onnxruntime with Einsum", "infer"): Margin(0.165, 0, 0),  # the order of its temporary tensors is only guessed
}
KEEP_ALL = Margin(0.04)  # chosen: it is a sum of sizes, which nothing can be measured against
UNMEASURED_CARD = 0.01  # chosen: the workspaces were measured on one kind of card

# For each thing that an export hides, the setting that takes more memory.
_WORST_CASE_SETTINGS: dict[str, dict[str, bool]] = {
    "dropout": {"dropout": True},
    "batch norm": {"folded_batch_norm": True},
    "inplace": {"inplace": False},
    "tied embeddings": {"tied_embeddings": False},
    "variables": {"hold_variables": True},
}


def kind_of(job: Job) -> tuple[str, str]:
    mode = "train" if job.trains else "infer"
    if job.options.runtime == "onnxruntime":
        return "onnxruntime with Einsum" if "Einsum" in job.guesses else "onnxruntime", mode
    if job.capabilities.is_traced:
        return "code", mode
    return "file without modules" if "modules" in job.guesses else "file", mode


def margin_for(job: Job) -> Margin:
    if job.options.margin is not None:
        return Margin(job.options.margin, share_of_kept=job.options.margin)
    margin = KEEP_ALL if job.options.runtime == "keep-all" else CALIBRATED[kind_of(job)]
    if job.capabilities.is_traced:  # for a file, the same term also covers tensors that it doesn't show
        settings = job.allocator_settings
        margin = margin._replace(most_lost=settings.large_segment if settings.maps_pages else settings.max_split)
    if job.gpu.is_measured:
        return margin
    return margin._replace(share=margin.share + UNMEASURED_CARD, share_of_kept=UNMEASURED_CARD)


def with_worst_case_guesses(options: Options, guesses: frozenset[str]) -> Options:
    settings = {name: value for guess in guesses for name, value in _WORST_CASE_SETTINGS.get(guess, {}).items()}
    return replace(options, **settings)  # type: ignore[arg-type]
