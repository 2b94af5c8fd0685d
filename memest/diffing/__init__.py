"""`memest diff`: what changed between two reports, and whether that is within a limit. It needs no torch."""

from __future__ import annotations

from dataclasses import dataclass, replace

from memest.diffing import findings
from memest.diffing.findings import Change
from memest.diffing.layers import layer_changes
from memest.diffing.limit import check
from memest.diffing.lines import line_changes
from memest.diffing.reports import Report, report_from
from memest.diffing.settings import card_changes, setting_changes
from memest.diffing.wording import answer, write
from memest.options.growth import Growth
from memest.options.table import DIFF_FORMATS, FORMAT, TABLE


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Diff(findings.Findings):
    __doc__ = findings.Findings.__doc__

    def render(self, format: str = "table", *, top: int | None = None) -> str:
        """As "table", "markdown" or "json". `top` is the number of layers and of lines."""
        parsed = replace(TABLE["format"], parser=replace(FORMAT, choices=DIFF_FORMATS)).parse(format)
        return write(self, parsed, top=TABLE["top"].parse(top))

    def __str__(self) -> str:
        return self.render()

    def _repr_markdown_(self) -> str:
        return self.render("markdown")


def diff_of(earlier: object, later: object, limit: Growth | None) -> Diff:
    """Each is a result, or the path of its JSON."""
    before, after = _on_one_card(report_from(earlier), report_from(later))
    (layers, about_layers), (lines, about_lines) = layer_changes(before, after), line_changes(before, after)
    kinds, steps = {**before.parts, **after.parts}, {**before.steps, **after.steps}
    result = Diff(
        model=str(after.facts["model"]),
        peak=Change("peak allocated", before.allocated, after.allocated),
        need=Change("need", before.need, after.need),
        parts=findings.ranked(Change(kind, before.parts.get(kind, 0), after.parts.get(kind, 0)) for kind in kinds),
        steps=findings.ranked(Change(kind, before.steps.get(kind), after.steps.get(kind)) for kind in steps),
        layers=layers,
        lines=lines,
        lines_are_whole=before.by_line is not None and after.by_line is not None,
        settings=tuple(setting_changes(before, after)),
        cards=tuple(card_changes(before, after)),
        notes=tuple(filter(None, (about_layers, about_lines))),
        incomplete=bool(after.doubts),
    )
    passed, why = check(before, after, limit) if limit else (None, "")
    return replace(result, passed=passed, answer=tuple(answer(before, after, result, why)))


def _on_one_card(before: Report, after: Report) -> tuple[Report, Report]:
    """`compare` describes the smallest card that fits, and that moves as the job grows."""
    if before.card != after.card and after.card in before.cards:
        return before.on(after.card), after
    if before.card != after.card and before.card in after.cards:
        return before, after.on(before.card)
    return before, after
