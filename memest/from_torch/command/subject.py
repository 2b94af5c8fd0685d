"""What the user gave, a script file or a function, and how a batch or a size is passed to it."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from memest.errors import ModelError, OptionError
from memest.from_torch.command.messages import File, Function
from memest.options import Options
from memest.script import Script

_BATCH_ARGUMENT = re.compile(r"(?:^|\s)(?:-b|--bs|-*(?:per.device.)?(?:train.)?batch(?:.?size)?)[= ](\d+)(?:\s|$)")
_PARAMETERS = {"batch": ("batch", "batch_size"), "size": ("size",)}


class ScriptFile:
    def __init__(self, script: Script) -> None:
        if not os.path.isfile(script.path):
            problem = "is a folder" if os.path.isdir(script.path) else "doesn't exist"
            raise ModelError(f"The script {script.path} {problem}. Give the path of a Python file.")
        if not os.access(script.path, os.R_OK):
            raise ModelError(f"The script {script.path} can't be read: permission is denied.")
        self._script, self.name = script, os.path.basename(script.path)
        self.takes_batch, self.takes_size = (any(f"{{{x}}}" in each for each in script.args) for x in _PARAMETERS)
        example = f"memest fit {self.name} -- --batch-size {{batch}}"
        self.if_batch_is_fixed = f"Write {{batch}} where the script takes its batch size: {example}"

    def arguments(self, options: Options) -> tuple[str, ...]:
        batch, size = str(options.batch), str(options.script_size)
        return tuple(each.replace("{batch}", batch).replace("{size}", size) for each in self._script.args)

    def program(self, options: Options) -> File:
        return File(self._script.path, self.arguments(options))

    def default(self, what: str) -> int | None:
        return None

    def stated_batch(self) -> int | None:
        found = _BATCH_ARGUMENT.search(" ".join(self._script.args))
        return int(found[1]) if found else None

    def how_to_take(self, what: str) -> str:
        flag = "--batch-size" if what == "batch" else "--image-size"
        return f"Put {{{what}}} in the script's arguments, as in: {self.name} -- {flag} {{{what}}}"


class NotebookFunction:
    """Its parameter `batch` or `batch_size` stands for {batch}, and `size` for {size}."""

    if_batch_is_fixed = "Give the function a parameter named batch or batch_size."

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        named = function.func if isinstance(function, partial) else function
        self.name = f"{getattr(named, '__name__', type(named).__name__)}()"
        if inspect.iscoroutinefunction(named) or inspect.isgeneratorfunction(named):
            raise ModelError(f"{self.name} does nothing until it is iterated or awaited. Give a plain function.")
        parameters = inspect.signature(function).parameters.values()
        self._takes = {what: each for what, names in _PARAMETERS.items() for each in parameters if each.name in names}
        self.takes_batch, self.takes_size = (what in self._takes for what in _PARAMETERS)
        for each in parameters:
            is_required = each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            if is_required and each not in self._takes.values():
                raise OptionError(
                    f"{self.name} needs the argument {each.name!r}, and memest only passes `batch` and `size`. "
                    "Give it a default, or use functools.partial."
                )

    @cached_property
    def _packed(self) -> Function:
        from memest.from_torch.command.functions import pack

        return pack(self._function, self.name)

    def arguments(self, options: Options) -> tuple[str, ...]:
        return tuple(f"{name}={value}" for name, value in self._keywords(options).items())

    def program(self, options: Options) -> Function:
        return self._packed._replace(keywords=self._keywords(options))

    def default(self, what: str) -> int | None:
        default = self._takes[what].default
        return default if type(default) is int else None

    def stated_batch(self) -> int | None:
        return None

    def how_to_take(self, what: str) -> str:
        return f"Give {self.name} a parameter named `{what}`."

    def _keywords(self, options: Options) -> dict[str, int]:
        values = {"batch": options.batch, "size": options.script_size}
        return {each.name: value for what, each in self._takes.items() if (value := values[what])}


Subject = ScriptFile | NotebookFunction


def subject_of(model: Any) -> Subject:
    return ScriptFile(model) if isinstance(model, Script) else NotebookFunction(model)
