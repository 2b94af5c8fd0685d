"""What the reader came for: whether it fits, the peak and where it falls, and what to change."""

from __future__ import annotations

from collections.abc import Iterator

from memest.report.answer.phrases import Answer, script_error
from memest.report.answer.verdicts import of_comparison, of_estimate, of_fit
from memest.report.answer.verification import of_verification
from memest.report.sections.planning import leaks
from memest.report.sections.run import code_at
from memest.report.text import counted
from memest.report.view import View
from memest.result import Comparison, Estimate, Fit, Verification


def answer(view: View) -> Answer:
    """A leak or an incomplete estimate opens the verdict, so that neither is ever read as a plain yes."""
    result = view.result
    if isinstance(result, Verification):
        tone, verdict, details = of_verification(view, result)
    elif isinstance(result, Fit):
        tone, verdict, details = of_fit(view, result)
    elif isinstance(result, Comparison):
        tone, verdict, details = of_comparison(view, result)
    else:
        tone, verdict, details = of_estimate(view)
    if result.leak and leaks(result):
        tone, verdict = "bad", f"LEAK: memory {result.leak.growth} {verdict}"
    elif result.leak:
        tone, verdict = "bad" if tone == "bad" else "doubtful", f"{verdict} But memory {result.leak.growth}"
    if result.incomplete:
        tone, verdict = "bad" if tone == "bad" else "doubtful", f"INCOMPLETE: {_incomplete_text(result)} {verdict}"
    return Answer(tone, verdict.strip(), [*_causes(result), *details])


def _incomplete_text(result: Estimate) -> str:
    if result.coverage and result.coverage.error:
        steps = result.coverage.steps
        when = f"after {counted(steps, 'step')}" if steps else "before its first step ended"
        return f"the script stopped with an error {when}, so the true peak may be higher."
    return "memest could not count everything (see the warnings), so the true peak may be higher."


def _causes(result: Estimate) -> Iterator[str]:
    if error := script_error(result):
        yield f"Its error: {error}"
    if result.leak and (source := result.leak.source):
        code = code_at(result, source)
        yield f"The tensors that pile up are made at {source}" + (f": {code}" if code else ".")
    if leaks(result) and result.advice and result.advice[0].note:
        yield f"To stop the leak, {result.advice[0].note}."
