"""Plain text for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from tabulate import DataRow, TableFormat, tabulate

from memest.report.document import Section, Table
from memest.report.outline import outline
from memest.report.text import elide
from memest.report.view import View

_NARROWEST = 40  # below this, wrapping helps nobody
_INDENT = "  "


def write(view: View) -> str:
    return write_sections(outline(view, warnings=False), view.width)


def write_sections(sections: Iterable[Section], width: int) -> str:
    return "\n\n".join("\n".join(_lines(section, max(width, _NARROWEST))) for section in sections) + "\n"


def columns(rows: Sequence[Sequence[str]], align: str, gap: int = 2) -> list[str]:
    """Headers go in as a row, since tabulate pads real ones. Number parsing would take most of its time."""
    row = DataRow("", " " * gap, "")
    layout = TableFormat(None, None, None, None, row, row, 0, None)
    sides = ["right" if side == "r" else "left" for side in align]
    return tabulate(rows, tablefmt=layout, colalign=sides, disable_numparse=True).split("\n")


def _lines(section: Section, width: int) -> list[str]:
    lines = _wrap([section.title], width) + _wrap(section.lead, width)
    if section.table:
        lines += _table(section.table, width)
    return lines + _wrap(section.notes, width) + _wrap(section.items, width, "  - ")


def _wrap(paragraphs: Iterable[str], width: int, bullet: str = "") -> list[str]:
    # Options and settings are there to be copied, so they are never split.
    wrapper = textwrap.TextWrapper(width, bullet, " " * len(bullet), break_on_hyphens=False, break_long_words=False)
    return [line for paragraph in paragraphs for line in wrapper.wrap(paragraph)]


def _table(table: Table, width: int) -> list[str]:
    gap = 1 if len(table.align) > 6 and width < 120 else 2
    widths = _share_width(table, width - len(_INDENT) - gap * (len(table.align) - 1))
    rows = [row for row in (table.headers, *table.rows_within(widths[0]), table.total) if row]
    if table.short_names:
        rows = [list(map(elide, row, widths)) for row in rows]
    else:
        rows = [line for row in rows for line in _wrap_row(row, widths)]
    lines = [_INDENT + line for line in columns(rows, table.align, gap)]
    rule = _INDENT + "-" * (max(map(len, lines)) - len(_INDENT))
    if table.headers:
        lines.insert(1, rule)
    if table.total:
        lines.insert(-1, rule)
    if table.marked >= 0:
        lines[table.marked + 2] = "*" + lines[table.marked + 2][1:]
        lines.append("* The peak is reached in this row.")
    return lines


def _share_width(table: Table, room: int) -> list[int]:
    """Narrows the text columns until the table fits. Figures are never cut, and names keep the largest share."""
    rows = filter(None, (table.headers, *table.rows, table.total))
    widths = [min(max(map(len, column)), 200) for column in zip(*rows)]
    claims = {index: 1.0 for index, side in enumerate(table.align) if side == "l"}
    if table.short_names:
        claims |= {0: 2.4} | ({2: 1.6} if 2 in claims else {})  # the name, and the output's shape
    while sum(widths) > room:
        widest = max(claims, key=lambda index: widths[index] / claims[index])
        if widths[widest] / claims[widest] <= 6:
            break
        widths[widest] -= 1
    return widths


def _wrap_row(row: Sequence[str], widths: Sequence[int]) -> list[Sequence[str]]:
    cells = [_wrap([cell], width) if len(cell) > width else [cell] for cell, width in zip(row, widths)]
    return list(zip_longest(*cells, fillvalue=""))
