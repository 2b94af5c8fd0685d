"""The public functions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from typing import TYPE_CHECKING, Any, Unpack

from memest.errors import OptionError
from memest.front_ends import open_model
from memest.hardware.select import DEFAULT_CARD
from memest.notes import Note, Setting
from memest.options import TABLE, Inputs, Settings, ignored_options
from memest.options.parsing import parse_gpus
from memest.planning.estimate import estimate_of
from memest.planning.extras import Result, with_extras
from memest.planning.inference import inference_peak
from memest.planning.job import Job
from memest.printable import Comparison, Estimate, Fit, Verification
from memest.python_caller import errors_naming_keywords, public

if TYPE_CHECKING:
    from memest.diffing import Diff


@public
def estimate(
    model: Any,
    inputs: Inputs = None,
    *,
    advise: bool = False,
    target_batch: int | None = None,
    curve: bool = False,
    snapshot: bool = False,
    strict: bool = False,
    **settings: Unpack[Settings],
) -> Estimate:
    """Returns the memory that a job needs, layer by layer and at its peak.

    model: The path of an ONNX file, a script, a notebook, a config or a diffusion pipeline; "hf:ORG/NAME";
        "package.module:factory"; an nn.Module; an onnx.ModelProto; a `memest.Script` or `memest.Command`; or a
        function that trains a model.
    inputs: A shape such as "4x3x224x224", example tensors, or a list or mapping of either.
    advise: Rank the changes that save memory. Without it, a job that doesn't fit gets one recommendation.
    target_batch: The batch that the advice should reach.
    curve: Add the memory at other batches, for a plot.
    snapshot: Add the timeline as a PyTorch memory snapshot: the bytes of a file for pytorch.org/memory_viz.
    strict: Give a verdict even when neither `gpu` nor `memory` is given, for the card that memest assumes.
    """
    target = TABLE["target_batch"].parse(target_batch)
    with _job(model, inputs, settings) as job:
        inference = inference_peak(job)  # first, so that its timeline is freed before the other takes its memory
        result = estimate_of(job, judged=strict or job.options.gpu is not None or job.options.memory is not None)
        result = replace(result, inference=inference)
        result = _with_snapshot(result, job) if snapshot else result
        return Estimate(**vars(with_extras(result, job, advise, target, curve)))


@public
def fit(
    model: Any,
    inputs: Inputs = None,
    *,
    max_batch: int | None = None,
    solve: str = "batch",
    preallocate: float | str | None = None,
    verify: bool = False,
    advise: bool = False,
    target_batch: int | None = None,
    curve: bool = False,
    snapshot: bool = False,
    **settings: Unpack[Settings],
) -> Fit:
    """Returns the largest batch that fits, with the estimate at that batch.

    model, inputs, advise, target_batch, curve, snapshot: As for `estimate`. A script's batch is "{batch}" among its
        arguments, or else that of its DataLoader.
    max_batch: Pick no batch above this.
    solve: "size" searches for the image side or the sequence length instead.
    preallocate: Say whether a framework can take this share of the card's total memory up front. False leaves out
        `preallocation`, which saves an estimate at batch 1.
    verify: Run the pick on this machine's GPU.
    """
    from memest.planning.fit import pick
    from memest.planning.last_resort import with_some_advice

    solve, most = TABLE["solve"].parse(solve) or "batch", TABLE["max_batch"].parse(max_batch)
    target = TABLE["target_batch"].parse(target_batch)
    fraction = None if preallocate is False else TABLE["preallocate"].parse(preallocate)
    with _job(model, inputs, settings, solve) as given:
        result, job = pick(given, solve, most, fraction, pools=preallocate is not False)
        if verify and result.batch:
            from memest.measure import confirm

            result = confirm(result, job, model)
        result = with_extras(_with_snapshot(result, job) if snapshot else result, job, advise, target, curve)
        return Fit(**vars(result if result.batch else with_some_advice(result, job)))


@public
def compare(
    model: Any, inputs: Inputs = None, *, gpus: str | Iterable[str | int] | None = None, **settings: Unpack[Settings]
) -> Comparison:
    """Returns a row for each card, smallest first: whether the job fits, its peak, and the largest batch.

    model, inputs: As for `estimate`.
    gpus: The cards, as a list or separated by commas. By default, the common ones.
    """
    from memest.planning.compare import compare_cards

    if settings.get("memory") is not None:
        raise OptionError(
            Note("{} describes one card, and `compare` takes each card to be empty. Leave it out.", Setting("memory"))
        )
    named = [*([gpus] if isinstance(gpus, str | int) else gpus or ()), settings.get("gpu")]
    cards = [card for each in named if each is not None for card in parse_gpus(each)]
    settings["gpu"] = cards[0] if cards else DEFAULT_CARD
    with _job(model, inputs, settings) as job:
        return Comparison(**vars(compare_cards(job, cards or None)))


@public
def verify(
    model: Any,
    inputs: Inputs = None,
    *,
    module: Any = None,
    tolerance: float | str = 0.05,
    progress: Callable[[str], None] | None = None,
    **settings: Unpack[Settings],
) -> Verification:
    """Runs the first steps on this machine's GPU, and returns the estimate beside what was measured.

    model, inputs: As for `estimate`.
    module: For an ONNX file, the nn.Module or "package.module:factory" to run in place of the rebuilt graph.
    tolerance: The largest error of `allocated` that passes.
    progress: Called with each line of progress.
    """
    from memest import measure

    share = TABLE["tolerance"].parser(tolerance, Setting("tolerance"))
    with _job(model, inputs, settings) as job:
        return Verification(**vars(measure.verify(job, model, module, share, progress)))


def diff(
    before: Estimate | str | PathLike[str],
    after: Estimate | str | PathLike[str],
    *,
    max_growth: float | str | None = None,
) -> Diff:
    """Returns the change of the peak and of the need, with the layers, lines and settings that changed.

    before, after: Results of `estimate`, `fit`, `compare` or `verify`, or the paths of their JSON reports.
    max_growth: A share such as "5%" or 0.05, or a size such as "200MiB". `passed` is then False if the peak or the
        need grew by more, or if `after` is incomplete.
    """
    from memest.diffing import diff_of

    with errors_naming_keywords():
        return diff_of(before, after, TABLE["max_growth"].parse(max_growth))


def _with_snapshot(result: Result, job: Job) -> Result:
    from memest.snapshot import snapshot_of

    return replace(result, snapshot=snapshot_of(job.simulation, job.allocator_as_reported(result.verdict is not None)))


@contextmanager
def _job(model: Any, inputs: Inputs, settings: Settings, solve: str | None = None) -> Iterator[Job]:
    front_end, options = open_model(model, inputs, settings, varies_batch=solve == "batch")
    try:
        if solve == "size":
            from memest.planning.search import at_a_working_size

            options = at_a_working_size(front_end, options)
        job = Job.of(front_end, options)
        yield replace(job, warnings=(*ignored_options(job.options), *job.warnings))
    finally:
        front_end.close()
