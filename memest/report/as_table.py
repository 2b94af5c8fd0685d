"""Plain text for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, compress, zip_longest

from tabulate import DataRow, TableFormat, tabulate

from memest.report import outline
from memest.report.answer import answer
from memest.report.document import PROSE_COLUMNS, Section, Table
from memest.report.sections.memory import LONGEST_NAME
from memest.report.shortening import MOST_LINES, lines_for, shortened
from memest.report.text import elide, elide_path
from memest.report.view import View

_NARROWEST = 40  # below this, wrapping helps nobody
_INDENT = "  "
_SCREEN = 32  # lines that a terminal can be expected to show


def write(view: View) -> str:
    if view.full or not view.result.is_traced:
        return _write_whole(view)
    has_few_rows = len(view.rows) < MOST_LINES or not outline.is_plain_estimate(view.result)
    if has_few_rows and (whole := _write_whole(view)).count("\n") <= lines_for(view):
        return whole
    view.has_short_names = True
    return shortened(view, partial(write_sections, width=view.width))


def _write_whole(view: View) -> str:
    layers = outline.layers(view)
    view.has_short_names = not layers.table or layers.table.shortens_names(_layout(layers.table, view.width)[1][0])
    return write_around(view, write_sections([layers], view.width))


def write_around(view: View, layers: str) -> str:
    """The report around a table of layers. A terminal shows the end of a long output, so that repeats the answer."""
    alerts = outline.alerts(view.result) if view.warnings else []
    sections = [*outline.findings(view), outline.assumptions(view.result), *alerts, *outline.next_steps(view)]
    rest = write_sections(sections, view.width)
    text = "\n".join(filter(None, (write_sections(outline.opening(view), view.width), layers, rest)))
    if text.count("\n") <= _SCREEN:
        return text
    return f"{text}\nIn short\n{write_answer(view)}"


def write_answer(view: View) -> str:
    return write_sections([Section(lead=answer(view).sentences)], view.width)


def write_sections(sections: Iterable[Section], width: int) -> str:
    return "\n".join("\n".join(_lines(section, max(width, _NARROWEST))) + "\n" for section in sections if section)


def columns(rows: Sequence[Sequence[str]], align: str, gap: int = 2) -> list[str]:
    """tabulate is slow for each cell, and layers repeat all but their names, so the rest of a row is set only once."""
    rests = list(dict.fromkeys(tuple(row[1:]) for row in rows))
    # tabulate strips each line, so a mark stands in for the other part.
    firsts = _tabulated([(row[0], "|") for row in rows], f"{align[0]}l", 0)
    set_rests = dict(zip(rests, _tabulated([("|", *rest) for rest in rests], f"l{align[1:]}", gap)))
    return [(first[:-1] + set_rests[tuple(row[1:])][1:]).rstrip() for first, row in zip(firsts, rows)]


def _tabulated(rows: Sequence[Sequence[str]], align: str, gap: int) -> list[str]:
    """Headers go in as a plain row, because tabulate pads real ones. Its slow parsing of numbers is off."""
    row = DataRow("", " " * gap, "")
    layout = TableFormat(None, None, None, None, row, row, 0, None)
    sides = ["right" if side == "r" else "left" for side in align]
    return tabulate(rows, tablefmt=layout, colalign=sides, disable_numparse=True).split("\n")


def _lines(section: Section, width: int) -> list[str]:
    lines = _wrap([section.title], width) + _wrap(section.lead, width)
    if section.table:
        lines += _table(section.table, width)
    lines += [_INDENT + line for line in section.code]
    return lines + _wrap(section.notes, width) + _wrap(section.items, width, "  - ")


def _wrap(paragraphs: Iterable[str], width: int, bullet: str = "") -> list[str]:
    # Options and settings are there to be copied, so they are never split.
    wrapper = textwrap.TextWrapper(width, bullet, " " * len(bullet), break_on_hyphens=False, break_long_words=False)
    return [line for paragraph in paragraphs for line in wrapper.wrap(paragraph)]


def _layout(table: Table, width: int) -> tuple[int, list[int]]:
    """The gap between the columns, and the width of each."""
    gap = 1 if table.short_names and len(table.align) > 5 and width < 120 else 2
    return gap, _share_width(table, max(width, _NARROWEST) - len(_INDENT) - gap * (len(table.align) - 1))


def _table(table: Table, width: int) -> list[str]:
    table, below = _without_prose(table, width - len(_INDENT), 2)
    gap, widths = _layout(table, width)
    rows = [row for row in (table.headers, *table.rows_within(widths[0]), table.total) if row]
    wrapped = [[list(map(elide, row, widths))] if table.short_names else _wrap_row(row, widths) for row in rows]
    aligned = iter(columns(list(chain.from_iterable(wrapped)), table.align, gap))
    blocks = [[_INDENT + next(aligned) for _ in row] for row in wrapped]  # the lines of each row
    rule = _INDENT + "-" * (max(len(line) for block in blocks for line in block) - len(_INDENT))
    for block, text in zip(blocks[1:], below):
        block += _wrap([text], width, 3 * _INDENT)
    if table.headers:
        blocks[0].append(rule)
    if table.total:
        blocks[-1].insert(0, rule)
    if table.marked >= 0:
        blocks[table.marked + 1][0] = "*" + blocks[table.marked + 1][0][1:]
        name = table.short_names[table.marked]
        whole = f": {elide_path(name, LONGEST_NAME)}" if len(name) > widths[0] else ""
        blocks.append(_wrap([f"* The peak is reached in this row{whole}."], width))
    return list(chain.from_iterable(blocks))


def _without_prose(table: Table, room: int, gap: int) -> tuple[Table, list[str]]:
    """If the table is too wide, its columns of prose go under each row instead, as code does in a traceback."""
    is_prose = [header in PROSE_COLUMNS for header in table.headers]
    if not any(is_prose) or sum(max(map(len, cells)) + gap for cells in zip(table.headers, *table.rows)) - gap <= room:
        return table, []
    below = [": ".join(filter(None, compress(row, is_prose))) for row in table.rows]
    return table.with_columns([not each for each in is_prose]), below


def _share_width(table: Table, room: int) -> list[int]:
    """Narrows the text columns until the table fits. Figures are never cut, and names keep the largest share."""
    cells = list(zip(*filter(None, (table.headers, *table.rows, table.total))))
    widths = [min(max(map(len, column)), room) for column in cells]
    claims = {index: 1.0 for index, side in enumerate(table.align) if side == "l"}
    if table.short_names:
        claims |= {0: 2.4} | ({2: 1.6} if 2 in claims else {})  # the name, and the output's shape
    least = {index: 6 * claim if table.short_names else _longest_word(cells[index]) for index, claim in claims.items()}
    while sum(widths) > room and (narrowable := [index for index in claims if widths[index] > least[index]]):
        widths[max(narrowable, key=lambda index: widths[index] / claims[index])] -= 1
    return widths


def _longest_word(column: Sequence[str]) -> int:
    return max((len(word) for cell in column for word in cell.split()), default=0)


def _wrap_row(row: Sequence[str], widths: Sequence[int]) -> list[Sequence[str]]:
    cells = [_wrap([cell], width) if len(cell) > width else [cell] for cell, width in zip(row, widths)]
    return list(zip_longest(*cells, fillvalue=""))
