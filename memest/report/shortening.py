"""The terminal's report on code. It gives its lines to what matters most, and counts what it leaves out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from math import ceil
from typing import NamedTuple

from memest.notes import Note, Setting, listed
from memest.report import outline
from memest.report.answer import answer
from memest.report.document import Section
from memest.report.folding import Folding
from memest.report.sections import heading, memory, planning, run, verification
from memest.report.text import WARNING_PREFIX, counted, elide
from memest.report.view import View
from memest.result import Comparison, Verification

MOST_LINES = 80
_ALL = MOST_LINES  # no more units than that can fit
_USUAL_LAYERS = 8
_LONGEST_FACT = 150  # characters; a command may have a hundred arguments

# A part gets its first units in its first turn, and more in a later one if lines are left.
_TURNS = (
    ("ending", 1), ("facts", 1), ("warnings", 4), ("error", 8), ("cards", _ALL), ("measured", 1), ("advice", _ALL),
    ("preallocation", 1), ("peak", 1), ("breakdown", 1), ("layers", _USUAL_LAYERS), ("checks", 5), ("assumptions", 2),
    ("warnings", _ALL), ("stages", 4), ("host", 1), ("tensors", 3), ("steps", 1), ("coverage", 1), ("budget", 1),
    ("assumptions", 4), ("layers", 14), ("error", _ALL), ("assumptions", _ALL), ("stages", _ALL), ("checks", 15),
    ("tensors", 5), ("facts", 2), ("layers", 20), ("tensors", _ALL), ("ending", 2), ("layers", _ALL),
)  # fmt: skip


class _Part(NamedTuple):
    section: Callable[[int], Section]  # with this many of its units, which is one or more
    units: int  # that it has, such as rows or sentences
    lacking: Callable[[int], str]  # names what is left out when this many are shown
    least: int = 1  # fewer units say nothing
    is_asked_for: bool = False  # by `depth` or `top`, so it is whole, even if that makes the report longer


def lines_for(view: View) -> int:
    """The warnings and the traceback count too where the caller prints them, and the terminal wraps them."""
    if view.warnings:
        return MOST_LINES
    warnings, error = outline.alerts(view.result)
    lines = [*(WARNING_PREFIX + each for each in warnings.items), *error.code]
    return MOST_LINES - sum(max(ceil(len(line) / view.width), 1) for line in lines)


def shortened(view: View, write: Callable[[Sequence[Section]], str]) -> str:
    """The answer is always whole, with every doubt. So are the rows that `depth` and `top` ask for."""
    parts = {name: part for name, part in _parts(view).items() if part.units}
    opening = write([Section(view.result.model, lead=answer(view).sentences)])
    block = cache(lambda name, units: write([parts[name].section(units)]))
    shown = {name: part.units * part.is_asked_for for name, part in parts.items()}
    most_lines = lines_for(view) + max(sum(shown.values()) - _USUAL_LAYERS, 0)

    def text(shown: dict[str, int]) -> str:
        lacking = [parts[name].lacking(units) for name, units in shown.items() if units < parts[name].units]
        *blocks, ending = (block(name, units) if units else "" for name, units in shown.items())
        return "\n".join(filter(None, (opening, *blocks, write([_not_shown(view, lacking)]), ending)))

    for name, wish in _TURNS:
        if part := parts.get(name):
            tries = range(min(wish, part.units), max(shown[name], min(part.least, part.units) - 1), -1)
            shown[name] = next((x for x in tries if text(shown | {name: x}).count("\n") <= most_lines), shown[name])
    return text(shown)


def _not_shown(view: View, lacking: Sequence[str]) -> Section:
    if not (lacking := [each for each in lacking if each]):
        return Section()
    how = Note("memest.report.render(result, {})" if view.keywords else "{}", Setting("full", True))
    return Section(lead=[view.worded(Note("Not shown: {}. {} shows everything.", listed(lacking), how))])


def _parts(view: View) -> dict[str, _Part]:
    """In the order in which they are printed."""
    result = view.result
    warnings, error = outline.alerts(result) if view.warnings else (Section(), Section())
    return {
        "facts": _facts(view),
        "layers": _layers(view),
        **dict(_findings(view)),
        "assumptions": _first(outline.assumptions(result), "assumption"),
        "warnings": _first(warnings, "warning"),
        "error": _Part(error.last_lines, len(error.code), _others(len(error.code), "line", " of the traceback")),
        "advice": _Part(partial(planning.advice, view), len(result.advice), _others(len(result.advice), "change")),
        "preallocation": _whole(planning.preallocation(view), "the fractions to preallocate"),
        "ending": _Part(partial(_ending, view), 2, lambda _: ""),
    }


def _findings(view: View) -> Iterator[tuple[str, _Part]]:
    result = view.result
    if isinstance(result, Verification):
        yield "measured", _whole(verification.peaks(view, result), "the measured peaks")
        count = len(result.layer_checks)
        checks = _Part(partial(verification.first_checks, view, result), count, _others(count, "measured layer"))
        yield "checks", _asked_for(verification.layer_checks(view, result)) if view.top else checks
    elif isinstance(result, Comparison):
        yield "cards", _first(planning.cards(result), "card")
    else:
        yield "peak", _whole(memory.explained_peak(view), "the figures of the peak")
        yield "breakdown", _whole(memory.breakdown_in_words(view), "what is alive at the peak")
        yield "stages", _first(memory.stages(result), "rank")
        yield "host", _whole(memory.host(result), "the host memory")
        steps, tensors = run.step_peaks(view, with_code=False), run.largest_tensors(result, with_code=False)
        yield "steps", _whole(steps, "the peak of each step")
        yield "tensors", _first(tensors, "row", " of tensors", least=2)
        has_code = bool(result.source_lines and (steps or tensors))
        yield "code", _Part(lambda _: Section(), int(has_code), lambda _: "the code of each line")  # it gets no turn
    yield "coverage", _whole(run.coverage(view), "how far it ran")
    if not isinstance(result, Verification | Comparison):
        yield "budget", _whole(planning.budget(result), "the parts of the need")


def _facts(view: View) -> _Part:
    """With one unit, the long ones are cut."""
    facts = [f"{label}: {text}" for label, text in heading.facts(view)]
    cut = [elide(fact, _LONGEST_FACT) for fact in facts]
    lacking = ("the settings", "the end of the settings")
    return _Part(lambda units: Section(lead=(cut, facts)[units - 1]), 1 + (cut != facts), lacking.__getitem__)


def _layers(view: View) -> _Part:
    result = view.result
    if view.depth or view.top:
        return _asked_for(outline.layers(view))
    count = len(result.layers) * outline.is_plain_estimate(result)
    folding = Folding(result.layers, view.layer_names, result.peak.layer_index)
    rows = cache(folding.rows)

    def lacking(units: int) -> str:
        single = sum(len(row.members) == 1 for row in rows(units)) if units else 0
        return f"{counted(count - single, 'layer')}{' one by one' * bool(units)}"

    return _Part(lambda units: memory.folded_layers(view, rows(units)), count, lacking, least=4)


def _ending(view: View, units: int) -> Section:
    """A terminal shows the end of a long output, so that repeats the verdict, or the whole answer."""
    verdict, *details = answer(view).sentences
    return Section("In short", lead=[verdict, *details]) if units > 1 else Section(lead=[f"In short: {verdict}"])


def _whole(section: Section, name: str) -> _Part:
    return _Part(lambda _: section, int(bool(section)), lambda _: name)


def _asked_for(section: Section) -> _Part:
    return _Part(lambda _: section, len(section.table.rows) if section.table else 0, lambda _: "", is_asked_for=True)


def _first(section: Section, noun: str, of_what: str = "", least: int = 1) -> _Part:
    units = len(section.table.rows if section.table else section.items)
    return _Part(section.first, units, _others(units, noun, of_what), least)


def _others(units: int, noun: str, of_what: str = "") -> Callable[[int], str]:
    return lambda shown: counted(units - shown, "more " * bool(shown) + noun) + of_what
