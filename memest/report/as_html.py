"""One self-contained page that works offline."""

from __future__ import annotations

from collections.abc import Iterable
from importlib.resources import files

from memest.hardware.catalogue import match_card
from memest.report import outline, page, sections
from memest.report.markup import escape, section_html
from memest.report.page.layers import layer_table
from memest.report.page.plots import batch_plot, step_plot
from memest.report.text import share_text
from memest.report.view import View
from memest.result import KINDS, Estimate, Fit, Verification
from memest.units import format_size

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"  # the page loads nothing


def write(view: View) -> str:
    result = view.result
    above = [sections.incomplete(result), sections.warnings(result), *outline.findings(view)]
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(result.model)}: GPU memory</title>
<style>{_asset("page.css")}</style>
</head>
<body><main>
{_masthead(result)}
{_figures(result)}
{"".join(map(section_html, above))}
{_plots(result)}
{section_html(sections.advice(result))}
{layer_table(view)}
{section_html(sections.assumptions(result))}
</main>
<div id="tip" hidden></div>
<script>{_asset("page.js")}</script>
</body></html>
"""


def _asset(name: str) -> str:
    return files(page).joinpath(name).read_text(encoding="utf-8")


def _masthead(result: Estimate) -> str:
    answer = outline.headline(result)
    badge = f'<p class="answer {"good" if _is_good(result) else "bad"}">{escape(answer)}</p>' if answer else ""
    about = f"{escape(sections.step_text(result))}<br>{escape(sections.inputs_text(result))}"
    return f'<header><div><h1>{escape(result.model)}</h1><p class="note">{about}</p></div>{badge}</header>'


def _is_good(result: Estimate) -> bool:
    if isinstance(result, Verification):
        return result.passed
    if isinstance(result, Fit):
        return result.batch > 0 and result.confirmed is not False
    return result.verdict is not None and result.verdict.fits and not result.verdict.tight


def _figures(result: Estimate) -> str:
    tiles = (
        f'<div><dt>{name}</dt><dd class="figure">{format_size(size)}</dd><dd class="note">{meaning}</dd></div>'
        for name, size, meaning in sections.figures(result)
    )
    return f'<dl class="figures">{"".join(tiles)}</dl>'


def _plots(result: Estimate) -> str:
    memory, context = _limit(result)
    over_step = by_batch = ""
    if result.moments:
        kinds = [kind for index, kind in enumerate(KINDS) if any(moment.by_kind[index] for moment in result.moments)]
        over_step = _panel("Memory over the step", kinds, step_plot(result, memory and memory - context))
    if result.peak_by_batch:
        note = '<p class="note">Drawn with memory to spare. Near the limit, the process can make do with less.</p>'
        by_batch = _panel("Peak against batch size", ("process", "allocated"), batch_plot(result, memory) + note)
    return f'{over_step}<div class="pair">{by_batch}{_breakdown(result)}</div>'


def _limit(result: Estimate) -> tuple[int | None, int]:
    """The memory that is free and the context's part of it. With no verdict, it is the whole of a known card."""
    if result.verdict:
        return result.verdict.memory, result.verdict.context
    card = match_card(result.step.gpu)
    return (card.usable if card else None), result.peak.process - result.peak.reserved


def _panel(title: str, series: Iterable[str], plot: str) -> str:
    legend = "".join(f'<span class="{name}">{name}</span>' for name in series)
    return f'<section><header><h2>{title}</h2><div class="legend">{legend}</div></header>{plot}</section>'


def _breakdown(result: Estimate) -> str:
    alive, whole = sections.alive(result), result.peak.allocated
    bars = "".join(
        f'<tr class="{escape(kind)}"><td>{escape(kind)}</td><td><i style="width:{size / alive[0][1]:.1%}"></i></td>'
        f'<td class="r">{format_size(size)}</td><td class="r note">{escape(share_text(size, whole))}</td></tr>'
        for kind, size in alive
    )
    notes = [f"The peak comes {sections.place_text(result, result.peak)}."]
    notes += [sections.budget_text(result.verdict)] if result.verdict else []
    below = f'<p class="note">{escape(" ".join(notes))}</p>'
    return f'<section><h2>Alive at the peak</h2><table class="bars">{bars}</table>{below}</section>'
