"""The commands. Each calls the public API, delivers a report and returns the exit status."""

from __future__ import annotations

import os
import shutil
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import memest
from memest.cli.streams import deliver, output_path, tell
from memest.options import Options, Settings
from memest.parsing import parse_choice, parse_count
from memest.report import ALIASES, FORMATS, PAGE_WIDTH, render
from memest.result import Estimate
from memest.units import parse_share


class _Report:
    """The output options, checked before the work starts."""

    def __init__(self, arguments: Namespace, formats: tuple[str, ...] = FORMATS) -> None:
        given = vars(arguments)
        model = given.get("model")
        self.path = output_path(arguments.output, getattr(model, "path", model))
        suffix = os.path.splitext(arguments.output or "")[1][1:].lower()
        implied = suffix if suffix in (*FORMATS, *ALIASES) else "table"
        self.format = parse_choice(arguments.format or implied, "--format", formats, ALIASES)
        self.depth = _count(given.get("depth"), "--depth")
        self.top = _count(given.get("top"), "--top")
        self.width = PAGE_WIDTH if self.path else shutil.get_terminal_size((PAGE_WIDTH, 24)).columns

    def show(self, result: Estimate) -> None:
        deliver(render(result, self.format, depth=self.depth, top=self.top, width=self.width), self.path)
        for warning in result.warnings:  # last, where a long table doesn't push them off the screen
            tell(f"memest: warning: {warning}")


def _count(given: str | None, option: str) -> int | None:
    return None if given is None else parse_count(given, option)


def _settings(arguments: Namespace) -> dict[str, Any]:
    given = {name: value for name in Settings.__annotations__ if (value := getattr(arguments, name)) is not None}
    Options.of(arguments.input, **given)  # a typo is refused before anything slow is imported
    return given


def _advice(arguments: Namespace) -> dict[str, Any]:
    target = _count(arguments.target_batch, "--target-batch")
    return {"advise": arguments.advise or target is not None, "target_batch": target}


def _estimate(arguments: Namespace) -> int:
    report = _Report(arguments)
    keywords = _settings(arguments) | _advice(arguments)
    result = memest.estimate(arguments.model, arguments.input, curve=report.format == "html", **keywords)
    report.show(result)
    return int(result.verdict is not None and not result.verdict.fits)


def _fit(arguments: Namespace) -> int:
    report = _Report(arguments)
    keywords = _settings(arguments) | _advice(arguments)
    keywords["max_batch"] = _count(arguments.max_batch, "--max-batch")
    keywords["solve"] = parse_choice(arguments.solve, "--solve", ("batch", "size"))
    if arguments.preallocate is not None:
        keywords["preallocate"] = parse_share(arguments.preallocate, "--preallocate", whole=True)
    curve = report.format == "html"
    result = memest.fit(arguments.model, arguments.input, verify=arguments.verify, curve=curve, **keywords)
    report.show(result)
    pool_fails = result.preallocation is not None and result.preallocation.works is False
    return int(result.batch == 0 or pool_fails or result.confirmed is False)


def _verify(arguments: Namespace) -> int:
    report = _Report(arguments)
    keywords = _settings(arguments)
    keywords["tolerance"] = parse_share(arguments.tolerance, "--tolerance")
    result = memest.verify(arguments.model, arguments.input, module=arguments.module, progress=tell, **keywords)
    report.show(result)
    return int(not result.passed)


def _gpus(arguments: Namespace) -> int:
    from memest.hardware.nvml import read_gpus
    from memest.report.gpus import render_gpus

    report = _Report(arguments, ("table", "json"))
    deliver(render_gpus(read_gpus(), report.format, report.width), report.path)
    return 0


def _version(_: Namespace) -> int:
    from importlib.metadata import version

    deliver(f"memest {version('memest')}\n", None)
    return 0


COMMANDS: dict[str, Callable[[Namespace], int]] = {
    "estimate": _estimate,
    "fit": _fit,
    "verify": _verify,
    "gpus": _gpus,
    "version": _version,
}
