"""Results as text, JSON, CSV, LaTeX and HTML. Nothing here estimates."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from memest.options.table import FORMAT, TABLE

if TYPE_CHECKING:
    from memest.result import Estimate

PAGE_WIDTH = 100
FORMATS = FORMAT.choices


def render(
    result: Estimate,
    format: str = "table",
    *,
    depth: int | None = None,
    top: int | None = None,
    full: bool = False,
    width: int | None = None,
    keywords: bool = False,
    warnings: bool = True,
) -> str:
    """Any result in one of FORMATS.

    `depth` folds the layers into their modules, `top` keeps the largest rows, and `width` is the terminal's.
    For code, the table format has at most 80 lines, and `full` shows everything instead.
    `keywords` names options as Python keywords instead of command-line flags. Without `warnings`, the terminal's
    formats leave out the warnings and a script's traceback, for a caller that prints them elsewhere.
    """
    from memest.report.view import View

    depth, top = TABLE["depth"].parse(depth), TABLE["top"].parse(top)
    view = View(result, depth, top, width or PAGE_WIDTH, keywords, warnings, bool(TABLE["full"].parse(full)))
    # A format's module is loaded only when it is asked for: tabulate alone takes 35 ms.
    writer = import_module(f"{__name__}.as_{TABLE['format'].parse(format)}")
    return str(writer.write(view))


def headline(result: Estimate, width: int | None = None) -> str:
    """The few lines that every report starts with: the verdict, the peak, and what to change."""
    from memest.report.as_table import write_answer
    from memest.report.view import View

    return write_answer(View(result, width=width or PAGE_WIDTH, has_short_names=True))


def notebook_html(result: Estimate) -> str:
    """A fragment for Jupyter. It has no script, and its style reaches nothing outside it."""
    from memest.report.notebook import write

    return write(result)
