"""A LaTeX fragment, to be read with \\input."""

from __future__ import annotations

from collections.abc import Sequence

from memest.report.document import Section, Table
from memest.report.outline import for_document
from memest.report.view import View

_ROWS_ON_A_PAGE = 40
_LONGEST_NAME = 24
_WIDE_COLUMN = 32  # a column of prose wraps if it has more characters than this
_LINE = 65  # characters that a table can have in the larger type
_ESCAPES = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    # Braces keep these from being read as an argument of the \\ or \item before them, or as a ligature.
    | {char: f"{{{char}}}" for char in "[]*`"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "…": r"\ldots{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def write(view: View) -> str:
    view.has_short_names = any(len(name.full) > _LONGEST_NAME for name in view.row_names)
    blocks = [block for section in for_document(view) for block in _blocks(section)]
    note = "% Needs \\usepackage{longtable}.\n" if any(r"\begin{longtable}" in block for block in blocks) else ""
    return note + "\n\n".join(blocks) + "\n"


def _escape(text: str) -> str:
    return text.translate(_ESCAPES).replace("--", "-{}-")


def _blocks(section: Section) -> list[str]:
    blocks = [rf"\subsection*{{{_escape(section.title)}}}"] if section.title else []
    blocks += [rf"\noindent {_escape(text)}" for text in section.lead]
    if section.table:
        blocks.append(_table(section.table))
    blocks += [rf"\noindent\texttt{{{_escape(line)}}}" for line in section.code]
    blocks += [rf"\noindent {_escape(text)}" for text in section.notes]
    if section.items:
        items = [rf"\item {_escape(item)}" for item in section.items]
        blocks.append("\n".join([r"\begin{itemize}", *items, r"\end{itemize}"]))
    return blocks


def _table(table: Table) -> str:
    rows = table.marked_rows(" (peak)", _LONGEST_NAME)
    long = len(rows) > _ROWS_ON_A_PAGE
    lines = [_row(row) for row in rows]
    if table.total:
        lines.insert(-1, r"\hline")
    if table.headers:
        lines = [_row(table.headers), r"\hline\endhead" if long else r"\hline", *lines]
    widths = [max(map(len, column)) for column in zip(*rows)]
    spec = "".join(r"p{0.3\linewidth}" if width > _WIDE_COLUMN else side for side, width in zip(table.align, widths))
    kind = "longtable" if long else "tabular"
    crowded = table.short_names or sum(min(width, _WIDE_COLUMN) for width in widths) > _LINE
    size = r"\scriptsize\setlength{\tabcolsep}{3pt}\noindent" if crowded else r"\small\noindent"
    return "\n".join([f"{{{size}", rf"\begin{{{kind}}}{{{spec}}}", r"\hline", *lines, r"\hline", rf"\end{{{kind}}}}}"])


def _row(cells: Sequence[str]) -> str:
    return " & ".join(map(_escape, cells)) + r" \\"
