"""The commands. Each calls the public API, delivers a report and returns the exit status."""

from __future__ import annotations

import inspect
import os
import shutil
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import memest
from memest.cli.flags import EVERY_FORMAT, SNAPSHOT, options_of
from memest.cli.output_file import output_path, refuse_inputs
from memest.cli.status_line import status_line
from memest.cli.streams import deliver, require_binary_output, stream_behind, tell, tell_lines, write_to_stderr
from memest.errors import OptionError
from memest.options import SETTINGS, TABLE, Options
from memest.options.option import Group
from memest.options.parsing import parse_gpus
from memest.python_caller import Result
from memest.report import PAGE_WIDTH, headline, render
from memest.report.text import WARNING_PREFIX, printable
from memest.result import Estimate
from memest.version import VERSION

DONE, FAILED, BAD_INPUT = 0, 1, 2


class _Report:
    """The output options, checked before the work starts."""

    def __init__(self, arguments: Namespace, command: str) -> None:
        given = vars(arguments)
        self.path = output_path(arguments.output, given.get("model"))
        self.format = _format(arguments, command)
        if self.format == SNAPSHOT:
            require_binary_output(self.path)
        self.depth, self.top = (TABLE[name].parse(given.get(name)) for name in ("depth", "top"))
        self.full = bool(given.get("full"))
        self.columns = shutil.get_terminal_size((PAGE_WIDTH, 24)).columns
        self.width = PAGE_WIDTH if self.path else self.columns

    def show(self, result: Estimate, failed: bool) -> int:
        """Returns the exit status."""
        is_snapshot = self.format == SNAPSHOT
        to_file = is_snapshot or bool(self.path and not stream_behind(self.path))
        view: dict[str, Any] = {"depth": self.depth, "top": self.top, "width": self.width, "warnings": to_file}
        deliver(result.snapshot or render(result, self.format, full=self.full or to_file, **view), self.path)
        shows_answer = to_file or self.format in ("table", "simplenn")
        for warning in result.warnings:  # last, where a long table doesn't push them off the screen
            if not (shows_answer and warning in result.doubts):
                tell(WARNING_PREFIX + warning)
        tell_lines(result.coverage.error if result.coverage else "")
        if to_file:
            write_to_stderr(headline(result, self.columns))
        if to_file and self.path:
            viewer = " Drop it on pytorch.org/memory_viz to see it." * is_snapshot
            tell(f"The {'snapshot' if is_snapshot else 'report'} is in {self.path}.{viewer}")
        if (run := result.coverage) and run.error and not (run.memest_failed and result.verdict):
            return BAD_INPUT
        return FAILED if failed else DONE


def _format(arguments: Namespace, command: str) -> str:
    option, suffix = options_of(command)["format"], os.path.splitext(arguments.output or "")[1][1:].lower()
    implied = EVERY_FORMAT.aliases.get(suffix, suffix)
    if arguments.format:
        return str(option.parse(arguments.format))
    if implied in EVERY_FORMAT.choices and implied not in option.choices:
        raise OptionError(f"--output: `{command}` writes no .{suffix} file. It writes {', '.join(option.choices)}.")
    return implied if implied in option.choices else "table"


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
    keywords.update(curve=report.format == "html", snapshot=report.format == SNAPSHOT, strict=bool(arguments.strict))
    with status_line():
        result = _call(memest.estimate, arguments, **keywords)
    return report.show(result, failed=result.verdict is not None and not result.verdict.fits)


def _fit(arguments: Namespace) -> int:
    report = _Report(arguments, "fit")
    keywords = _keywords(arguments, "fit") | {"curve": report.format == "html", "snapshot": report.format == SNAPSHOT}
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


def _diff(arguments: Namespace) -> int:
    from memest.diffing import diff_of
    from memest.diffing.wording import write

    report = _Report(arguments, "diff")
    refuse_inputs(report.path, (arguments.before, arguments.after))
    result = diff_of(arguments.before, arguments.after, TABLE["max_growth"].parse(arguments.max_growth))
    deliver(write(result, report.format, report.width, report.top), report.path)
    if report.path and not stream_behind(report.path):
        tell_lines("\n".join((*map(printable, result.answer), f"The report is in {report.path}.")))
    return FAILED if result.passed is False else DONE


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
    "diff": _diff,
    "gpus": _gpus,
    "version": _version,
}
