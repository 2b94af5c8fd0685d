"""One self-contained page that works offline."""

from __future__ import annotations

from importlib.resources import files

from memest.hardware.catalogue import match_card
from memest.report import outline, page
from memest.report.answer import answer
from memest.report.markup import escape, prose, section_html
from memest.report.page import bars
from memest.report.page.axes import Limit
from memest.report.page.batch_chart import batch_chart
from memest.report.page.layers import layer_table
from memest.report.page.run_chart import run_chart
from memest.report.page.step_chart import step_chart
from memest.report.sections import heading, memory, run, verification
from memest.report.view import View
from memest.result import Comparison, Estimate, Verification
from memest.units import format_size
from memest.version import VERSION

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"  # the page loads nothing


def write(view: View) -> str:
    body = "\n".join(filter(None, _parts(view)))
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(view.result.model)}: GPU memory</title>
<style>{_asset("page.css")}{_asset("phone.css")}{_asset("print.css")}</style>
</head>
<body><main>
{body}
<footer class="note">Estimated by memest {VERSION}.</footer>
</main>
<script>{_asset("page.js")}</script>
</body></html>
"""


def _parts(view: View) -> list[str]:
    result, limit = view.result, _limit(view.result)
    urgent = [*outline.alerts(result), *outline.next_steps(view)]
    if isinstance(result, Verification):
        urgent += [verification.peaks(view, result), verification.layer_checks(view, result)]
    lines = "".join(map(section_html, (run.step_peaks(view), run.largest_tensors(result))))
    charts = f'{step_chart(view, limit)}<div class="pair">{batch_chart(result)}{bars.breakdown(view)}</div>'
    return [
        _masthead(view),
        _answer(view),
        bars.cards(result) if isinstance(result, Comparison) else "",
        *map(section_html, urgent),
        _figures(result),
        run_chart(result, limit),
        lines + charts if result.runs_own_loop else charts + lines,  # in a script, the lines are the reader's own
        *map(section_html, (run.coverage(view), outline.assumptions(result))),
        layer_table(view),
    ]


def _asset(name: str) -> str:
    return files(page).joinpath(name).read_text(encoding="utf-8")


def _masthead(view: View) -> str:
    facts = "".join(f"<div><dt>{label}</dt><dd>{escape(text)}</dd></div>" for label, text in heading.facts(view))
    return f'<header><h1>{escape(view.result.model)}</h1><dl class="facts">{facts}</dl></header>'


def _answer(view: View) -> str:
    tone, verdict, details = answer(view)
    lines = "".join(f"<p>{prose(line)}</p>" for line in details)
    return f'<section id="answer" class="{tone}"><h2>{prose(verdict)}</h2>{lines}</section>'


def _figures(result: Estimate) -> str:
    tiles = (
        f'<div><dt>{name}</dt><dd class="figure">{format_size(size)}</dd><dd class="note">{meaning}</dd></div>'
        for name, size, meaning in memory.figures(result)
    )
    return f'<dl class="figures">{"".join(tiles)}</dl>'


def _limit(result: Estimate) -> Limit:
    """The memory that the CUDA context leaves. With no verdict, that is of the whole card, if it is a known one."""
    if verdict := result.verdict:
        # A job that fails whatever the memory has no need, and a line under the limit would say that it fits.
        has_need = not verdict.reason or verdict.headroom < 0
        return Limit(verdict.memory - verdict.context, verdict.needed - verdict.context if has_need else None)
    card = match_card(result.step.gpu)
    return Limit(card.usable - (result.peak.process - result.peak.reserved) if card else None)
