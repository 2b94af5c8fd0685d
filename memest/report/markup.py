"""Sections as HTML, for the page and for notebooks."""

from __future__ import annotations

import html
import re
from collections.abc import Sequence
from itertools import zip_longest

from memest.report.document import CODE_COLUMNS, Section, Table
from memest.report.text import printable

# A flag, or the end of a file's name with its line number. Each is short enough for a line of a phone.
_UNBREAKABLE = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]{1,30}(?![\w-])|[\w-]{1,18}\.\w{1,5}:\d{1,7}")


def escape(text: str) -> str:
    return html.escape(printable(text))


def prose(text: str) -> str:
    """A sentence whose flags and line numbers are marked as code, so that no line breaks inside one."""
    return _UNBREAKABLE.sub(r"<code>\g<0></code>", escape(text))


def panel(name: str, title: str, body: str) -> str:
    return f'<section id="{name}"><h2>{title}</h2>{body}</section>'


def section_html(section: Section) -> str:
    parts = [f"<h2>{escape(section.title)}</h2>"] if section.title else []
    parts += [f"<p>{prose(text)}</p>" for text in section.lead]
    if section.table:
        parts.append(_table(section.table))
    if section.code:
        parts.append("<pre>" + "\n".join(map(escape, section.code)) + "</pre>")
    parts += [f'<p class="note">{prose(text)}</p>' for text in section.notes]
    if section.items:
        parts.append(f"<ul>{''.join(f'<li>{prose(item)}</li>' for item in section.items)}</ul>")
    kind = ' class="alert"' if section.alert else ""
    return f"<section{kind}>{''.join(parts)}</section>\n" if section else ""


def _table(table: Table) -> str:
    # On a phone the headers are hidden, and each cell shows its own.
    attributes = [
        f'class="{side}{" code" * (header in CODE_COLUMNS)}" data-label="{header}"'
        for side, header in zip_longest(table.align, table.headers, fillvalue="")
    ]

    def row(cells: Sequence[str], tag: str = "td", *, peak: bool = False) -> str:
        inner = "".join(f"<{tag} {marks}>{prose(cell)}</{tag}>" for cell, marks in zip(cells, attributes))
        return f'<tr class="peak" title="The peak is reached here">{inner}</tr>' if peak else f"<tr>{inner}</tr>"

    head = f"<thead>{row(table.headers, 'th')}</thead>" if table.headers else ""
    body = "\n".join(row(cells, peak=index == table.marked) for index, cells in enumerate(table.rows))
    foot = f"<tfoot>{row(table.total)}</tfoot>" if table.total else ""
    return f'<div class="scroll"><table>{head}<tbody>{body}</tbody>{foot}</table></div>'
