"""What the table says about one option."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from memest.notes import Label, Setting, Text, flag_of, worded
from memest.options.parsing import OneOf, parse_switch

MODEL_KINDS = ("onnx", "module", "config", "pipeline", "script")
MODEL_COMMANDS = ("estimate", "fit", "compare", "verify")


class Group(Enum):
    """The headings of the help, in their order."""

    SIZES = "sizes"
    SEARCH = "the search"
    REAL_PASS = "the real pass"
    STEP = "the step"
    CODE = "for PyTorch code and Hugging Face models"
    EXPORT = "what an ONNX export hides (by default, memest guesses and says so)"
    RUNTIME = "the runtime"
    GPU = "the GPU (sizes read 6GiB, 6 GB, 6g or 6144MiB, all binary)"
    ADVICE = "advice"
    CHECK = "the check"
    OUTPUT = "output"


@dataclass(frozen=True)
class Option:
    group: Group
    help: Text  # the choices of a OneOf are put before it
    parser: Callable[[Any, Label], Any] = parse_switch
    metavar: str = ""  # a switch has none
    name: str = ""  # the keyword; the table fills it in
    short: str = ""  # such as "-b"
    repeats: bool = False  # its flag may be given several times
    negatable: bool = False  # a switch that also has a flag to turn it off
    commands: tuple[str, ...] = MODEL_COMMANDS
    models: tuple[str, ...] = ("onnx", "module", "config")  # the kinds that honour it; a script's code decides most
    runtimes: tuple[str, ...] = ()  # if any are listed, the others refuse it
    runtimes_by_value: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the same, for single values
    ignored_in: tuple[str, ...] = ()  # the modes and runtimes in which it changes nothing, which gets a warning

    @property
    def flag(self) -> str:
        return flag_of(self.name)

    @property
    def choices(self) -> tuple[str, ...]:
        return self.parser.choices if isinstance(self.parser, OneOf) else ()

    def parse(self, given: object) -> Any:
        """Raises OptionError for a value that means nothing. None stands for the default, and stays None."""
        return None if given is None else self.parser(given, Setting(self.name))

    def explained(self, keywords: bool) -> str:
        choices = ", ".join(f'"{choice}"' if keywords else choice for choice in self.choices)
        text = worded(self.help, keywords)
        return f"{choices}{'' if text.startswith('(') else ':'} {text}" if choices else text


def entry(default: Any, *args: Any, **kwargs: Any) -> Any:
    """A field of Options, with its Option. A default of `dict` gives each instance an empty one."""
    metadata = {"option": Option(*args, **kwargs)}
    return (
        field(default_factory=dict, metadata=metadata) if default is dict else field(default=default, metadata=metadata)
    )
