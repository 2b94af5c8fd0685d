"""The page's table of layers. Module rows stand hidden among them, for the script to fold by."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from memest.report.markup import escape
from memest.report.sections.memory import COLUMN_MEANINGS, SUMS_NOTE, layers_title, left_out_text
from memest.report.text import mib_writer, output_text
from memest.report.view import COLUMNS, Branch, View, tree


def layer_table(view: View) -> str:
    if not view.rows:
        return ""
    totals = [getattr(view.result.totals, column) for column in COLUMNS]
    mib = mib_writer(max(totals))
    largest = [max(getattr(row, column) for row in view.rows) for column in COLUMNS]
    head = "".join(
        f'<th class="{"r" if name in COLUMNS else "l"}"><button>{name}</button></th>'
        for name in ("layer", "type", "output", *COLUMNS)
    )
    body = "\n".join(_row(branch, view, largest, mib) for branch in _branches(view))
    foot = "".join(f'<td class="r">{mib(total)}</td>' for total in totals)
    meanings = "".join(f"<div><dt>{name}</dt><dd>{meaning}</dd></div>" for name, meaning in COLUMN_MEANINGS.items())
    return f"""<section id="layers"><header><h2>{layers_title(view)}</h2>
<label class="controls" hidden><input type="checkbox" id="fold" autocomplete="off"> Fold by module</label></header>
<dl class="meanings">{meanings}</dl>
<p class="note">{SUMS_NOTE}{left_out_text(view)} <span class="controls" hidden>Choose a heading to sort.</span></p>
<table><thead><tr>{head}</tr></thead>
<tbody>{body}</tbody>
<tfoot><tr><td class="name" colspan="3">total</td>{foot}</tr></tfoot></table>
</section>"""


def _branches(view: View) -> list[Branch]:
    """Rows that were chosen or folded already stay as they are: a module made of them would be a partial sum."""
    if view.depth or view.top:
        return [Branch(row, name, [index]) for index, (row, name) in enumerate(zip(view.rows, view.row_names))]
    return tree(view.rows, view.row_names)


def _row(branch: Branch, view: View, largest: Sequence[int], mib: Callable[[int], str]) -> str:
    row, is_module = branch.row, len(branch.members) > 1
    name = f"<button>{escape(branch.name.full)}</button>" if is_module else escape(branch.name.full)
    cells = f'<td class="name">{name}</td><td>{escape(row.type)}</td><td>{output_text(row.outputs)}</td>'
    for column, most in zip(COLUMNS, largest):
        size = getattr(row, column)
        bar = f' style="--bar:{size / most:.0%}"' if size > most / 200 and not is_module else ""
        cells += f'<td class="r" data-bytes="{size}"{bar}>{escape(mib(size))}</td>'
    peak = view.peak_row in branch.members
    starts_open = is_module and (peak or 2 * len(branch.members) > len(view.rows))
    classes = ("module" if is_module else "layer") + " peak" * peak + " open" * starts_open
    place = f'data-parent="{branch.parent}" data-order="{branch.members[0]}"'
    return f'<tr class="{classes}" {place}{" hidden" if is_module else ""}>{cells}</tr>'
