"""The public functions. `model` is the path of an ONNX file, an onnx.ModelProto or a torch.nn.Module."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, Unpack

from memest.front_ends import open_model
from memest.options import Inputs, Settings
from memest.parsing import parse_choice, parse_count
from memest.planning.estimate import estimate_of
from memest.planning.job import Job
from memest.planning.verdict import fits
from memest.result import Estimate, Fit, Verification
from memest.units import parse_share

Result = TypeVar("Result", bound=Estimate)


def estimate(
    model: Any,
    inputs: Inputs = None,
    *,
    advise: bool = False,
    target_batch: int | None = None,
    curve: bool = False,
    **settings: Unpack[Settings],
) -> Estimate:
    """The memory of one step, layer by layer and at its peak.

    Given `gpu` or `memory`, it ends with a verdict, and with advice if not even batch 1 fits. `advise` asks
    for advice anyway, toward `target_batch` if given. `curve` adds the peak at other batches.
    """
    job = _job(model, inputs, settings)
    result = estimate_of(job, judged=job.options.gpu is not None or job.options.memory is not None)
    nothing_fits = result.verdict is not None and not result.verdict.fits and not fits(job.at_batch(1))
    return _with_extras(result, job, advise or nothing_fits, target_batch, curve)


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
    **settings: Unpack[Settings],
) -> Fit:
    """The largest batch that fits, or with `solve="size"` the largest image side or sequence length.

    `preallocate` tries a fraction of the card's total memory as the pool. `verify` runs the pick on the GPU.
    """
    from memest.planning.fit import pick

    solve = parse_choice(solve, "--solve", ("batch", "size"))
    most = None if max_batch is None else parse_count(max_batch, "--max-batch")
    fraction = None if preallocate is None else parse_share(preallocate, "--preallocate", whole=True)
    result, job = pick(_job(model, inputs, settings, any_size=solve == "size"), solve, most, fraction)
    if verify and result.batch:
        from memest.measure import confirm

        result = confirm(result, job, model)
    return _with_extras(result, job, advise or not result.batch, target_batch, curve)


def verify(
    model: Any,
    inputs: Inputs = None,
    *,
    module: Any = None,
    tolerance: float | str = 0.05,
    progress: Callable[[str], None] | None = None,
    **settings: Unpack[Settings],
) -> Verification:
    """The estimate beside a real pass on the GPU: of the graph, or of `module`, given as "package.module:factory"."""
    from memest import measure

    return measure.verify(_job(model, inputs, settings), model, module, parse_share(tolerance, "--tolerance"), progress)


def _job(model: Any, inputs: Inputs, settings: Settings, any_size: bool = False) -> Job:
    front_end, options = open_model(model, inputs, settings)
    if any_size:
        from memest.planning.search import at_a_working_size

        options = at_a_working_size(front_end, options)
    return Job.of(front_end, options)


def _with_extras(result: Result, job: Job, advise: bool, target_batch: int | None, curve: bool) -> Result:
    if advise or target_batch is not None:
        from memest.planning.advice import advice_for

        target = None if target_batch is None else parse_count(target_batch, "--target-batch")
        result = replace(result, advice=advice_for(job, target))
    if curve:
        from memest.planning.curve import peak_by_batch

        result = replace(result, peak_by_batch=peak_by_batch(job))
    return result
