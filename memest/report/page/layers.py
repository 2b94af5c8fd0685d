"""The page's table of layers. Module rows stand hidden among them, for the script to fold by."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from memest.report.markup import escape
from memest.report.sections import mib_writer
from memest.report.text import counted, display_name, output_text
from memest.report.view import COLUMNS, Branch, View, tree


def layer_table(view: View) -> str:
    totals = [getattr(view.result.totals, column) for column in COLUMNS]
    mib = mib_writer(max(totals))
    branches = tree(view.rows)
    largest = [max((getattr(row, column) for row in view.rows), default=0) for column in COLUMNS]
    head = "".join(
        f'<th class="{"r" if name in COLUMNS else "l"}"><button>{name}</button></th>'
        for name in ("layer", "type", "output", *COLUMNS)
    )
    body = "\n".join(_row(branch, view, largest, mib) for branch in branches)
    foot = "".join(f'<td class="r">{mib(total)}</td>' for total in totals)
    left_out = f" The totals count the {counted(view.hidden, 'smaller row')} left out." if view.hidden else ""
    return f"""<section id="layers"><header><h2>Layers, in MiB</h2>
<div class="controls" hidden><label><input type="checkbox" id="fold"> Fold by module</label></div></header>
<div class="scroll"><table><thead><tr>{head}</tr></thead>
<tbody>{body}</tbody>
<tfoot><tr><td colspan="3">total</td>{foot}</tr></tfoot></table></div>
<p class="note">Click a heading to sort. The workspace of a module, and its total, is the largest.{left_out}</p>
</section>"""


def _row(branch: Branch, view: View, largest: Sequence[int], mib: Callable[[int], str]) -> str:
    row, is_module = branch.row, len(branch.members) > 1
    name = f"<button>{escape(display_name(row))}</button>" if is_module else escape(display_name(row))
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
