"""The answer of `verify`, which says what was checked and what was not."""

from __future__ import annotations

from math import inf

from memest.notes import N, Note, Setting, Text
from memest.report.answer.phrases import NOT_SURE, Answer, Tone, peak_text, search_text
from memest.report.sections.memory import place_text
from memest.report.sections.verification import error_text
from memest.report.view import View
from memest.result import Verification
from memest.units import format_size

_WHAT_WAS_CHECKED: dict[str, Text] = {
    "graph": Note(
        "This checks a pass rebuilt from the file, not your own model: the pass shares the estimate's guesses about "
        "what the export hides. To check those too, add {}.",
        Setting("module"),
    ),
    "module": "This checks a step of your own module, on made-up inputs.",
    "config": "This checks a step of the model that transformers builds, with random weights.",
    "pipeline": "This checks the pipeline that diffusers builds, with random weights.",
    "script": "This checks the steps of your script that ran on the GPU.",
    "onnxruntime": "This checks the file in ONNX Runtime itself.",
}
_MAY_HAVE_MISSED_THE_PEAK = Note(
    "The real run skips most of a long loop and forces no branch, so it may have missed the peak. Go by the estimate, "
    "or run more steps with {}.",
    Setting("steps", N),
)
_NO_NCCL = (
    "The real run was one rank with no NCCL, so its process figure lacks NCCL's buffers. The estimate includes them, "
    "as a job on several GPUs does, so the two figures for process can't be compared."
)


def of_verification(view: View, check: Verification) -> Answer:
    estimated = peak_text(view, "The estimated peak")
    if failure := check.out_of_memory:
        place = f" {place_text(view, failure)}" if failure.phase else ""
        asked = f", asking for {format_size(failure.requested)}" if failure.requested else ""
        verdict = f"The real run ran out of memory{place}{asked}."
        return Answer("bad", verdict, [estimated, "The measured figures end where the run did."])
    is_within = check.passed or (check.incomplete and abs(check.errors.get("allocated", inf)) <= check.tolerance)
    side, error = "Within" if is_within else "Outside", error_text(check.errors.get("allocated"))
    verdict = f"{side} the tolerance of {check.tolerance * 100:.3g}%: the error of allocated is {error}."
    if is_within and check.incomplete:
        verdict = f"{NOT_SURE} {verdict}"
    process = check.errors.get("process", 0)
    lacks_nccl = check.step.devices > 1 or "parallel" in check.settings
    if far_off := check.passed and abs(process) > check.tolerance and not (lacks_nccl and process > 0):
        off = f"{abs(process):.1%} too {'low' if process < 0 else 'high'}"
        verdict += f" But the estimate of process is {off}: only allocated decides whether the check passes."
    details = [
        f"The measured peak is {format_size(check.measured.allocated)} allocated.",
        estimated,
        *search_text(check),
    ]
    if check.source == "script" and check.errors.get("allocated", 0) > check.tolerance:
        details.append(view.worded(_MAY_HAVE_MISSED_THE_PEAK))
    if not check.measured.process:
        details.append("The memory of the whole process could not be read, so it was not checked.")
    elif lacks_nccl:
        details.append(_NO_NCCL)
    tone: Tone = "bad" if not is_within else "doubtful" if far_off or check.source == "graph" else "good"
    return Answer(tone, f"{verdict} {view.worded(_WHAT_WAS_CHECKED[check.source])}", details)
