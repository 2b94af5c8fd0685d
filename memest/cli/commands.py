"""The commands. Each calls the public API, delivers a report and returns the exit status."""

from __future__ import annotations

import os
import shutil
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import memest
from memest.cli.output_file import output_path
from memest.cli.status_line import status_line
from memest.cli.streams import deliver, stream_behind, tell, write_to_stderr
from memest.options import Options, Settings
from memest.options.parsing import parse_choice, parse_count, parse_gpus
from memest.report import ALIASES, FORMATS, PAGE_WIDTH, headline, render
from memest.result import Estimate
from memest.units import parse_share
from memest.version import VERSION

DONE, FAILED, BAD_INPUT = 0, 1, 2


class _Report:
    """The output options, checked before the work starts."""

    def __init__(self, arguments: Namespace, formats: tuple[str, ...] = FORMATS) -> None:
        given = vars(arguments)
        self.path = output_path(arguments.output, given.get("model"))
        self.strict = given.get("strict", False)
        suffix = os.path.splitext(arguments.output or "")[1][1:].lower()
        implied = suffix if suffix in (*FORMATS, *ALIASES) else "table"
        self.format = parse_choice(arguments.format or implied, "--format", formats, ALIASES)
        self.depth = _count(given.get("depth"), "--depth")
        self.top = _count(given.get("top"), "--top")
        self.columns = shutil.get_terminal_size((PAGE_WIDTH, 24)).columns
        self.width = PAGE_WIDTH if self.path else self.columns

    def show(self, result: Estimate, failed: bool) -> int:
        """Returns the exit status."""
        to_file = bool(self.path and not stream_behind(self.path))
        view: dict[str, Any] = {"depth": self.depth, "top": self.top, "width": self.width, "warnings": to_file}
        deliver(render(result, self.format, **view), self.path)
        for warning in result.warnings:  # last, where a long table doesn't push them off the screen
            tell(f"memest: warning: {warning}")
        for line in result.coverage.error.splitlines() if result.coverage else ():
            tell(line)
        if to_file:
            write_to_stderr(headline(result, self.columns))
            tell(f"The report is in {self.path}.")
        if result.coverage and result.coverage.error:
            return BAD_INPUT
        return FAILED if failed or (self.strict and result.incomplete) else DONE


def _count(given: str | None, option: str) -> int | None:
    return None if given is None else parse_count(given, option)


def _settings(arguments: Namespace, one_gpu: bool = True) -> dict[str, Any]:
    given = {name: value for name in Settings.__annotations__ if (value := vars(arguments).get(name)) is not None}
    if one_gpu and arguments.gpus:
        *others, given["gpu"] = arguments.gpus
        if others:
            tell(
                f"memest: warning: Only the last --gpu counts, which is {given['gpu']}. "
                "`memest compare` takes several cards, and --devices splits a job over several GPUs."
            )
    Options.of(arguments.input, **given)  # a typo is refused before anything slow is imported
    return given


def _advice(arguments: Namespace) -> dict[str, Any]:
    target = _count(arguments.target_batch, "--target-batch")
    return {"advise": arguments.advise or target is not None, "target_batch": target}


def _estimate(arguments: Namespace) -> int:
    report = _Report(arguments)
    keywords = _settings(arguments) | _advice(arguments)
    keywords |= {"curve": report.format == "html", "strict": arguments.strict}
    with status_line():
        result = memest.estimate(arguments.model, arguments.input, **keywords)
    return report.show(result, failed=result.verdict is not None and not result.verdict.fits)


def _fit(arguments: Namespace) -> int:
    report = _Report(arguments)
    keywords = _settings(arguments) | _advice(arguments)
    keywords["max_batch"] = _count(arguments.max_batch, "--max-batch")
    keywords["solve"] = parse_choice(arguments.solve, "--solve", ("batch", "size"))
    if arguments.preallocate is not None:
        keywords["preallocate"] = parse_share(arguments.preallocate, "--preallocate", whole=True)
    elif report.format != "json":  # only JSON has the fractions that nobody asked about
        keywords["preallocate"] = False
    curve = report.format == "html"
    with status_line():
        result = memest.fit(arguments.model, arguments.input, verify=arguments.verify, curve=curve, **keywords)
    pool_fails = result.preallocation is not None and result.preallocation.works is False
    return report.show(result, failed=result.batch == 0 or pool_fails or result.confirmed is False)


def _compare(arguments: Namespace) -> int:
    report = _Report(arguments)
    keywords = _settings(arguments, one_gpu=False)
    cards = [card for each in arguments.gpus or () for card in parse_gpus(each)]
    with status_line():
        result = memest.compare(arguments.model, arguments.input, gpus=cards, **keywords)
    return report.show(result, failed=not any(card.fits for card in result.cards))


def _verify(arguments: Namespace) -> int:
    report = _Report(arguments)
    keywords = _settings(arguments)
    keywords["tolerance"] = parse_share(arguments.tolerance, "--tolerance")
    result = memest.verify(arguments.model, arguments.input, module=arguments.module, progress=tell, **keywords)
    return report.show(result, failed=not result.passed)


def _gpus(arguments: Namespace) -> int:
    from memest.hardware.nvml import read_gpus
    from memest.report.gpus import render_gpus

    report = _Report(arguments, ("table", "json"))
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
