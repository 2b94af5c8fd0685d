"""Says how far a script was run, and what the run may not have seen."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from memest.from_torch.gpu.record.source_lines import shown_line
from memest.from_torch.loops.loop import Loop
from memest.from_torch.loops.survey import Survey
from memest.notes import N, Note, Setting, Text, as_string, joined, listed

MORE_STEPS = Setting("steps", N)
_MAY_HAVE_MISSED = (
    "It may have missed a change that comes later and depends on the loss, the data or the clock; "
    "{} runs the loops further."
)
_MAX_LOOPS, _MAX_SOURCES = 6, 3


def summary_of(
    steps: Sequence[tuple[int, str]], loops: Sequence[Loop], surveys: Iterable[Survey], why_stopped: Text = ""
) -> str:
    """`why_stopped` is the sentence for a run that was stopped in a loop that memest can't cut."""
    kinds = Counter("training" if kind == "first step" else kind for _, kind in steps)
    counts = [f"{count:,} {kind} step{'s' * (count != 1)}" for kind, count in kinds.items()]
    ran = f"memest ran {listed(counts)}." if counts else "The script ran no model."
    cut = [loop for loop in loops if loop.was_cut or loop.skipped]
    if not cut:
        return as_string(joined(" ", [ran, why_stopped or "No loop was cut short."]))
    firsts = {(loop.place, loop.is_outer, loop.source.length): loop for loop in reversed(cut)}
    sentences: list[Text] = [
        ran,
        f"It cut loops short: {'; '.join(map(_how_far, list(reversed(firsts.values()))[:_MAX_LOOPS]))}.",
        *list(dict.fromkeys(_about_batches(cut, surveys)))[:_MAX_SOURCES],
        Note(_MAY_HAVE_MISSED, MORE_STEPS),
        why_stopped,
    ]
    return as_string(joined(" ", filter(None, sentences)))


def _how_far(loop: Loop) -> str:
    length = "" if loop.source.length is None else f" of {loop.source.length:,}"
    ran = len(loop.history.iterations)
    return f"{ran:,}{length} {'iterations' if loop.is_outer else 'steps'} at {shown_line(loop.place)}"


def _about_batches(cut: Sequence[Loop], surveys: Iterable[Survey]) -> Iterator[str]:
    explained = False
    for survey in surveys:
        explained |= survey.varies and survey.is_done
        subject = f"The batches at {shown_line(survey.place)}"
        if survey.reached_the_end and survey.varies:
            yield f"{subject} differ in shape, so memest read all {survey.batches_read:,} and ran the largest."
        elif survey.is_done and not survey.reached_the_end:
            read = f"{survey.batches_read:,}" + ("" if survey.length is None else f" of {survey.length:,}")
            found = "differ in shape, and the largest was run" if survey.varies else "have one shape"
            yield f"{subject} {found}, among the {read} that memest had time to read. A later one may be larger."
    uneven = [
        loop.place
        for loop in cut
        if loop.history.is_uneven and not (loop.is_outer or loop.growth or loop.source.sequences)
    ]
    if uneven and not explained:
        at = shown_line(uneven[0])
        yield f"The steps at {at} differ in size, and memest can't look ahead there. A later one may be larger."
