"""GitHub-flavoured Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterable

from memest.report.document import Section, Table
from memest.report.outline import for_document
from memest.report.view import View

_MARKUP = re.compile(
    r"[\\`*\[\]|~$#@]"
    r"|(?<![^\W_])_|_(?![^\W_])"  # an underscore between letters is no markup
    r"|^[-+](?=\s|-[-\s])|(?<=\d)[.)](?=\s)"  # what would start a list or a rule
    r"|:(?=//)|(?<=www)\."  # what would make a link
)
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def write(view: View) -> str:
    blocks = [
        block for index, section in enumerate(for_document(view)) for block in _blocks(section, 2 if index else 1)
    ]
    return "\n\n".join(blocks) + "\n"


def write_sections(sections: Iterable[Section], level: int) -> str:
    return "\n\n".join(block for section in sections for block in _blocks(section, level)) + "\n"


def _escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text.strip()).translate(_ENTITIES)


def _blocks(section: Section, level: int) -> list[str]:
    blocks = [f"{'#' * level} {_escape(section.title)}"] if section.title else []
    blocks += map(_escape, section.lead)
    if section.table:
        blocks.append(_table(section.table))
    if section.code:  # indented, because no text can end such a block as it could a fenced one
        blocks.append("\n".join(f"    {line}" for line in section.code))
    blocks += map(_escape, section.notes)
    if section.items:
        blocks.append("\n".join(f"- {_escape(item)}" for item in section.items))
    return blocks


def _table(table: Table) -> str:
    rule = ("---:" if side == "r" else "---" for side in table.align)
    rows = [map(_escape, row) for row in table.marked_rows(" (peak)")]
    return "\n".join(map(_row, [table.headers or [""] * len(table.align), rule, *rows]))


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
