"""One table of bytes: the layers of an estimate, the pick of a fit, the cards, or what was measured."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Sequence

from memest.report.text import printable, shape_text
from memest.report.view import COLUMNS, PEAKS, View
from memest.result import Comparison, Fit, Verification

Row = Sequence[str | int | None]

# A spreadsheet runs a cell that starts like a formula. In many locales it also splits cells at a semicolon.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[-+=@＝＋－＠])""")


def write(view: View) -> str:
    result = view.result
    if isinstance(result, Fit):
        rows = _pick(result)
    elif isinstance(result, Verification):
        rows = _measured(result, view.top)
    elif isinstance(result, Comparison):
        rows = _cards(result)
    else:
        rows = _layers(view)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _inert(cell: str | int | None) -> str | int | None:
    return _FORMULA.sub(r"\1'", printable(cell)) if isinstance(cell, str) else cell


def _layers(view: View) -> Iterator[Row]:
    yield ("name", "type", "output", *COLUMNS, "peak", "module")
    for index, row in enumerate(view.rows):
        shapes = " ".join(shape_text(output.shape) for output in row.outputs)
        sizes = (getattr(row, column) for column in COLUMNS)
        yield (row.name, row.type, shapes, *sizes, int(index == view.peak_row), row.module)


def _pick(fit: Fit) -> Iterator[Row]:
    first = ("model", "gpu", "batch", "size", "multiple_of_8", "headroom")
    yield (*first, *PEAKS, "per_sample", "gpu_mem_limit", "incomplete")
    pick = (fit.batch, fit.size, fit.batch_multiple_of_8, fit.verdict.headroom if fit.verdict else None)
    peaks = (getattr(fit.peak, name) for name in PEAKS)
    yield (fit.model, fit.step.gpu, *pick, *peaks, fit.per_sample, fit.gpu_mem_limit, int(fit.incomplete))


def _cards(comparison: Comparison) -> Iterator[Row]:
    yield ("gpu", "memory", "fits", "allocated", "process", "needed", "largest_batch", "unsure")
    for card in comparison.cards:
        figures = (card.allocated, card.process, card.needed, card.largest_batch)
        yield (card.gpu, card.memory, int(card.fits), *figures, int(card.unsure))


def _measured(check: Verification, top: int | None) -> Iterator[Row]:
    yield ("name", "phase", "estimated", "measured")
    for name in PEAKS:
        yield (name, "peak", getattr(check.peak, name), getattr(check.measured, name))
    for row in check.layer_checks[:top]:
        yield (row.name, row.phase, row.estimated, row.measured)
