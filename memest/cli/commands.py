"""The commands. Each calls the public API, delivers a report and returns the exit status."""

from __future__ import annotations

import inspect
import os
import shutil
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import memest
from memest.cli.flags import options_of
from memest.cli.output_file import output_path
from memest.cli.status_line import status_line
from memest.cli.streams import deliver, stream_behind, tell, tell_lines, write_to_stderr
from memest.options import SETTINGS, TABLE, Options
from memest.options.option import Group
from memest.options.parsing import parse_gpus
from memest.options.table import FORMAT
from memest.python_caller import Result
from memest.report import PAGE_WIDTH, headline, render
from memest.result import Estimate
from memest.version import VERSION

DONE, FAILED, BAD_INPUT = 0, 1, 2


class _Report:
    """The output options, checked before the work starts."""

    def __init__(self, arguments: Namespace, command: str) -> None:
        given = vars(arguments)
        self.path = output_path(arguments.output, given.get("model"))
        suffix = os.path.splitext(arguments.output or "")[1][1:].lower()
        implied = suffix if suffix in (*FORMAT.choices, *FORMAT.aliases) else "table"
        self.format = options_of(command)["format"].parse(arguments.format or implied)
        self.depth, self.top = (TABLE[name].parse(given.get(name)) for name in ("depth", "top"))
        self.full = bool(given.get("full"))
        self.columns = shutil.get_terminal_size((PAGE_WIDTH, 24)).columns
        self.width = PAGE_WIDTH if self.path else self.columns

    def show(self, result: Estimate, failed: bool) -> int:
        """Returns the exit status."""
        to_file = bool(self.path and not stream_behind(self.path))
        view: dict[str, Any] = {"depth": self.depth, "top": self.top, "width": self.width, "warnings": to_file}
        deliver(render(result, self.format, full=self.full or to_file, **view), self.path)
        shows_answer = to_file or self.format in ("table", "simplenn")
        for warning in result.warnings:  # last, where a long table doesn't push them off the screen
            if not (shows_answer and warning in result.doubts):
                tell(f"memest: warning: {warning}")
        tell_lines(result.coverage.error if result.coverage else "")
        if to_file:
            write_to_stderr(headline(result, self.columns))
            tell(f"The report is in {self.path}.")
        if (run := result.coverage) and run.error and not (run.memest_failed and result.verdict):
            return BAD_INPUT
        return FAILED if failed else DONE


def _keywords(arguments: Namespace, command: str) -> dict[str, Any]:
    """What was given for the API's function. A typo is refused here, before anything slow is imported."""
    names = [name for name, option in options_of(command).items() if option.group is not Group.OUTPUT]
    given = {name: value for name in names if (value := vars(arguments)[name]) is not None}
    cards = given.pop("gpu", [])
    if command != "compare" and cards:
        given["gpu"] = cards[-1]
        if len(cards) > 1:
            tell(
                f"memest: warning: Only the last --gpu counts, which is {cards[-1]}. "
                "`memest compare` takes several cards, and --devices splits a job over several GPUs."
            )
    settings = {name: given.pop(name) for name in SETTINGS if name in given}
    Options.of(given.pop("inputs", None), **settings)
    return settings | {name: TABLE[name].parse(value) for name, value in given.items()}


def _call(function: Callable[..., Result], arguments: Namespace, **keywords: Any) -> Result:
    """Leaves out the wrapper for Python callers, so that messages name flags and not keywords."""
    result: Result = inspect.unwrap(function)(arguments.model, arguments.inputs, **keywords)
    return result


def _estimate(arguments: Namespace) -> int:
    report = _Report(arguments, "estimate")
    keywords = _keywords(arguments, "estimate")
    keywords.update(curve=report.format == "html", strict=bool(arguments.strict))
    with status_line():
        result = _call(memest.estimate, arguments, **keywords)
    return report.show(result, failed=result.verdict is not None and not result.verdict.fits)


def _fit(arguments: Namespace) -> int:
    report = _Report(arguments, "fit")
    keywords = _keywords(arguments, "fit") | {"curve": report.format == "html"}
    if report.format != "json":  # only JSON has the fractions that nobody asked about
        keywords.setdefault("preallocate", False)
    with status_line():
        result = _call(memest.fit, arguments, **keywords)
    pool_fails = result.preallocation is not None and result.preallocation.works is False
    return report.show(result, failed=result.batch == 0 or result.incomplete or pool_fails or result.confirmed is False)


def _compare(arguments: Namespace) -> int:
    report, keywords = _Report(arguments, "compare"), _keywords(arguments, "compare")
    cards = [card for each in arguments.gpu or () for card in parse_gpus(each)]
    with status_line():
        result = _call(memest.compare, arguments, gpus=cards, **keywords)
    return report.show(result, failed=not any(card.fits for card in result.cards))


def _verify(arguments: Namespace) -> int:
    report, keywords = _Report(arguments, "verify"), _keywords(arguments, "verify")
    result = _call(memest.verify, arguments, progress=tell, **keywords)
    return report.show(result, failed=not result.passed)


def _gpus(arguments: Namespace) -> int:
    from memest.hardware.nvml import read_gpus
    from memest.report.gpus import render_gpus

    report = _Report(arguments, "gpus")
    deliver(render_gpus(read_gpus(), report.format, report.width), report.path)
    return DONE


def _version(_: Namespace) -> int:
    deliver(f"memest {VERSION}\n", None)
    return DONE


COMMANDS: dict[str, Callable[[Namespace], int]] = {
    "estimate": _estimate,
    "fit": _fit,
    "compare": _compare,
    "verify": _verify,
    "gpus": _gpus,
    "version": _version,
}
