"""The fragment that Jupyter shows for a result."""

from __future__ import annotations

from memest.report.markup import section_html
from memest.report.outline import for_document, is_plain_estimate
from memest.report.view import View
from memest.result import Estimate

_MOST_ROWS = 300  # a notebook saves its outputs, so a larger model shows only its largest layers

# Colours are left to the notebook, so that its dark theme works.
_STYLE = """
.memest h2 { font-size: 1.05em; font-weight: 600; margin: 1em 0 .3em }
.memest p, .memest ul { margin: .2em 0 }
.memest > section:first-of-type > p:first-of-type { font-weight: 600 }
.memest .note { opacity: .7 }
.memest .scroll { max-height: 28em; overflow: auto }
.memest table { margin: .3em 0; font-variant-numeric: tabular-nums }
.memest td.l, .memest th.l { text-align: left }
.memest td.r, .memest th.r { text-align: right; white-space: nowrap }
.memest tfoot td, .memest tr.peak td { font-weight: 600 }
.memest tr.peak td { background: rgba(235, 104, 52, .2) }
"""


def write(result: Estimate) -> str:
    long = is_plain_estimate(result) and len(result.layers) > _MOST_ROWS
    body = "".join(map(section_html, for_document(View(result, top=_MOST_ROWS if long else None, keywords=True))))
    # Without these classes, MathJax would set a name between two dollar signs as a formula.
    return f'<div class="memest tex2jax_ignore mathjax_ignore"><style>{_STYLE}</style>\n{body}</div>'
