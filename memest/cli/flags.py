"""Makes the flags of a command from the table of options. Values stay text: the table's parsers read them."""

from __future__ import annotations

from argparse import ArgumentParser, BooleanOptionalAction
from dataclasses import replace
from typing import Any

from memest.options import TABLE
from memest.options.option import Group, Option
from memest.options.parsing import OneOf
from memest.options.table import DIFF_FORMATS, FORMAT

SNAPSHOT = "snapshot"  # for pytorch.org/memory_viz; the only format that is no text
EVERY_FORMAT = OneOf((*FORMAT.choices, SNAPSHOT), {**FORMAT.aliases, "pickle": SNAPSHOT, "pkl": SNAPSHOT})
_FORMATS = {
    **dict.fromkeys(("estimate", "fit"), EVERY_FORMAT.choices),
    "diff": DIFF_FORMATS,
    "gpus": ("table", "json"),
}


def options_of(command: str) -> dict[str, Option]:
    options = {name: option for name, option in TABLE.items() if command in option.commands}
    choices = _FORMATS.get(command, FORMAT.choices)
    options["format"] = replace(options["format"], parser=replace(EVERY_FORMAT, choices=choices))
    return options


def add_flags(parser: ArgumentParser, command: str) -> None:
    if command == "diff":
        parser.add_argument("before", metavar="BEFORE.json", help="the earlier report")
        parser.add_argument("after", metavar="AFTER.json", help="the later one")
    elif command != "gpus":
        kinds = "an ONNX file, a script, hf:ORG/NAME or package.module:factory"
        parser.add_argument("model", metavar="MODEL", nargs="?", help=kinds)
    groups = {group: parser.add_argument_group(group.value) for group in Group}  # argparse hides the empty ones
    for option in options_of(command).values():
        flags, text = filter(None, (option.short, option.flag)), option.explained(keywords=False).replace("%", "%%")
        groups[option.group].add_argument(*flags, dest=option.name, default=None, help=text, **_how_to_read(option))
    groups[Group.OUTPUT].add_argument("-h", "--help", action="help", help="show this help")
    groups[Group.OUTPUT].add_argument("-V", "--version", action="store_true", help="show the version")


def _how_to_read(option: Option) -> dict[str, Any]:
    if option.metavar:
        return {"action": "append" if option.repeats else "store", "metavar": option.metavar}
    return {"action": BooleanOptionalAction if option.negatable else "store_true"}
