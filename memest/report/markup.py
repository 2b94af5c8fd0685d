"""Sections as HTML, for the page and for notebooks."""

from __future__ import annotations

import html
from collections.abc import Sequence

from memest.report.document import Section, Table
from memest.report.text import printable


def escape(text: str) -> str:
    return html.escape(printable(text))


def section_html(section: Section) -> str:
    parts = [f"<h2>{escape(section.title)}</h2>"] if section.title else []
    parts += [f"<p>{escape(text)}</p>" for text in section.lead]
    if section.table:
        parts.append(_table(section.table))
    parts += [f'<p class="note">{escape(text)}</p>' for text in section.notes]
    if section.items:
        parts.append(f"<ul>{''.join(f'<li>{escape(item)}</li>' for item in section.items)}</ul>")
    return f"<section>{''.join(parts)}</section>\n" if section else ""


def _table(table: Table) -> str:
    def row(cells: Sequence[str], tag: str = "td", *, peak: bool = False) -> str:
        inner = "".join(f'<{tag} class="{side}">{escape(cell)}</{tag}>' for cell, side in zip(cells, table.align))
        return f'<tr class="peak" title="The peak is reached here">{inner}</tr>' if peak else f"<tr>{inner}</tr>"

    head = f"<thead>{row(table.headers, 'th')}</thead>" if table.headers else ""
    body = "\n".join(row(cells, peak=index == table.marked) for index, cells in enumerate(table.rows))
    foot = f"<tfoot>{row(table.total)}</tfoot>" if table.total else ""
    return f'<div class="scroll"><table>{head}<tbody>{body}</tbody>{foot}</table></div>'
