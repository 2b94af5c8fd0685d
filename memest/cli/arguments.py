"""From the words of a command line to a command and its arguments."""

from __future__ import annotations

import argparse
import os
import re
import shlex
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

from memest.cli.flags import add_flags
from memest.cli.streams import deliver
from memest.errors import OptionError
from memest.front_ends import kind_of
from memest.options import TABLE
from memest.options.parsing import nearest
from memest.script import Command, Script
from memest.units import UNIT, quote

_OVERVIEW = """\
How much GPU memory a network needs, where it goes, and what fits. No GPU or weights are needed.

  memest MODEL [options]           the peak, and the memory of each layer
  memest fit MODEL [options]       the largest batch that fits
  memest compare MODEL [options]   which cards the job fits
  memest verify MODEL [options]    the estimate beside a real run on the GPU
  memest diff BEFORE AFTER         what grew between two JSON reports
  memest gpus                      this machine's GPUs and the catalogue

MODEL is one of these. All but the first need torch, and memest runs the code that they name.

  model.onnx                       an ONNX file
  -- COMMAND                       your training command, unchanged: python, torchrun, a shell script, ...
  train.py -- ARGUMENTS            a script or a notebook; in either form, `fit` fills in {batch} or {size}
  hf:ORG/NAME                      a Hugging Face model or diffusion pipeline; or its folder, or its config.json
  package.module:factory           a function that returns an nn.Module"""

# Each command with its description and an example.
_COMMANDS = {
    "estimate": (_OVERVIEW, "memest vgg16.onnx --input 4x3x512x512 --gpu rtx4090"),
    "fit": (
        "The largest batch, image side or sequence length that fits a GPU.",
        "memest fit resnet50.onnx --gpu t4 --precision amp-fp16",
    ),
    "compare": (
        "For each common card, or each --gpu, whether the job fits, its peak and the largest batch.",
        "memest compare hf:Qwen/Qwen2.5-7B --input 2x2048 --lora 16 --gpu rtx4090,l40s,a100",
    ),
    "verify": (
        "Runs the step on the GPU, and shows the estimate beside what was measured.",
        "memest verify resnet50.onnx --batch 32 --module torchvision.models:resnet50",
    ),
    "diff": (
        "How the peak and the need changed between two JSON reports, and the layers, lines and settings behind it.\n"
        "Make each with `memest MODEL --output FILE.json`, or with fit, compare or verify.",
        "memest diff main.json branch.json --max-growth 5% --format markdown",
    ),
    "gpus": (
        "This machine's GPUs with who holds their memory, and the catalogue of cards that --gpu takes.",
        "memest gpus --format json",
    ),
}
_FLAGS = frozenset(option.flag for option in TABLE.values())
_USAGE = "%(prog)s MODEL [options] [-- a script's arguments]\n       %(prog)s [options] -- COMMAND"
_STATUS = "exit status: 0 done; 1 it doesn't fit, or verify is out of tolerance; 2 bad input, or the script failed"
_USAGES = {"gpus": "%(prog)s [options]", "diff": "%(prog)s BEFORE.json AFTER.json [options]"}
_DIFF_STATUS = "exit status: 0 done; 1 the check of --max-growth failed; 2 bad input"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse quotes what follows a switch, as in -hunter2, and that may be a script's password.
        if "ignored explicit argument" in message:
            message = f"{message.partition(':')[0]}: takes no value"
        raise OptionError(f"{message}. See `{self.prog} --help`.")

    def print_help(self, file: object = None) -> None:
        deliver(self.format_help(), None)

    @property
    def flags(self) -> list[str]:
        return list(self._option_string_actions)


def split_at_dashes(words: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """memest's own words, and those after `--`, which are never its options."""
    at = words.index("--") if "--" in words else len(words)
    return words[:at], words[at + 1 :]


def parse(own: Sequence[str], after_dashes: Sequence[str]) -> tuple[str, argparse.Namespace]:
    words = _rejoin_split_values(own)
    if words[:1] == ["help"]:
        words = [*words[1:2], "--help"]
    if {"--version", "-V"} & set(words):
        return "version", argparse.Namespace()
    if not words and not after_dashes:
        raise OptionError("no model was given. Try `memest MODEL.onnx --input 4x3x224x224`, or `memest --help`.")
    command, words = (words[0], words[1:]) if words and words[0] in _COMMANDS else ("estimate", words)
    parser = _parser(command)
    if words and command == "estimate":
        _refuse_mistyped(words[0])
    if command == "diff" and after_dashes:  # a report's name may start with a dash
        words = [*words, "--", *after_dashes]
    arguments, unknown = parser.parse_known_args(words)
    if unknown:
        if not unknown[0].startswith("-"):
            _refuse_command_without_dashes(words, getattr(arguments, "model", None) or "", parser)
        from memest.running.secrets import MASK, mask_arguments

        masked = dict(zip(words, mask_arguments(words)))  # the word before a value shows whether it is a secret
        _refuse_unknown([masked.get(word, MASK) for word in unknown], getattr(arguments, "model", None) or "", parser)
    if command not in _USAGES:
        arguments.model = _model(arguments.model, after_dashes, parser)
    elif after_dashes and command == "gpus":
        parser.error("`gpus` takes nothing after `--`")
    return command, arguments


def _model(name: str | None, after_dashes: Sequence[str], parser: _Parser) -> str | Script | Command:
    if name is None:
        if not after_dashes:
            parser.error("the following arguments are required: MODEL")
        name, *after_dashes = after_dashes
        if not _names_a_model(name, after_dashes):  # `--` may also mark a name that starts with a dash
            return Command([name, *after_dashes] if after_dashes else name)
    # No model is found under such a name, and the message for a missing file would repeat the secret.
    if re.search("=|://", name) and kind_of(name) == "onnx" and not os.path.exists(os.path.expanduser(name)):
        from memest.running.secrets import mask_arguments

        if (masked := mask_arguments([name])[0]) != name:
            raise OptionError(f"{quote(masked)} is not a model. A script's own arguments go after the script and `--`.")
    if after_dashes and kind_of(name) != "script":
        raise OptionError(
            "the words after `--` are a script's own arguments, and the model is not a .py file or another script. "
            "For a command, give no model: memest -- python train.py"
        )
    return Script(name, after_dashes) if after_dashes else name


def _names_a_model(word: str, rest: Sequence[str]) -> bool:
    """Whether the first word after `--` is what could also stand before it, and not the start of a command."""
    exists, has_suffix = os.path.exists(os.path.expanduser(word)), bool(os.path.splitext(word)[1])
    if not exists and re.search(r"\s|^\w+=", word):
        return False
    if kind_of(word) == "script":
        return has_suffix  # a console script has none
    return word.startswith("-") or (not rest and (exists or has_suffix or kind_of(word) != "onnx"))


def _parser(command: str) -> _Parser:
    description, example = _COMMANDS[command]
    parser = _Parser(
        prog="memest" if command == "estimate" else f"memest {command}",
        usage=_USAGES.get(command, _USAGE),
        description=description,
        epilog=f"example: {example}\n{_DIFF_STATUS if command == 'diff' else _STATUS}",
        # A fixed width spares argparse a look at the terminal for every option that is added.
        formatter_class=partial(argparse.RawDescriptionHelpFormatter, max_help_position=30, width=100),
        add_help=False,
        allow_abbrev=False,
    )
    add_flags(parser, command)
    return parser


def _rejoin_split_values(words: Sequence[str]) -> list[str]:
    """Joins what the shell split (`6 GB`, `[4, 3, 8, 8]`), and keeps `-1x3` from being read as an option."""
    joined: list[str] = []
    for word in words:
        last = joined[-1] if joined else ""
        if re.fullmatch(r"--?[a-z][\w-]*", last) and re.match(r"-\.?\d", word):
            joined[-1] += f"={word}"
        elif _continues(last, word):
            joined[-1] += f" {word}"
        elif word.startswith("--"):
            flag, equals, value = word.partition("=")
            dashed = flag.replace("_", "-")
            joined.append(dashed + equals + value if dashed.replace("--no-", "--", 1) in _FLAGS else word)
        else:
            joined.append(word)
    return joined


def _continues(last: str, word: str) -> bool:
    if re.search(r"(^|[:=\[(])[\d., x×]*\d$", last):
        return bool(word and re.fullmatch(rf"{UNIT}|%|[x×\])]", word, re.IGNORECASE))
    return bool(re.search(r"(\d,|\d [x×]|[\[(])$", last) and re.fullmatch(r"\d+[,\])]?", word))


def _refuse_command_without_dashes(words: Sequence[str], model: str, parser: _Parser) -> None:
    """As in `memest --gpu t4 python train.py`."""
    if re.fullmatch(r"[a-z][\w-]*|python[\d.]+", model) and model not in _COMMANDS and not os.path.exists(model):
        from memest.running.secrets import mask_arguments

        at = words.index(model)
        typed = shlex.join(mask_arguments([*words[:at], "--", *words[at:]]))
        raise OptionError(f"{quote(model)} is no file. Your own command goes after `--`: `{parser.prog} {typed}`.")


def _refuse_mistyped(word: str) -> None:
    if word not in _COMMANDS and word.isalpha() and not os.path.exists(word):
        listed = " The commands are fit, compare, verify, diff and gpus."
        listed += f" Your own goes after `--`: `memest -- {word} ...`."
        hint = nearest(word.lower(), _COMMANDS) or listed
        raise OptionError(f"{quote(word)} is neither a command nor a file.{hint}")


def _refuse_unknown(unknown: Sequence[str], model: str, parser: _Parser) -> NoReturn:
    if command := next((word for word in (model, unknown[0]) if word in _COMMANDS), None):
        raise OptionError(f"the command comes first: `memest {command} ...`.")
    flag = unknown[0].partition("=")[0]
    if kind_of(model) == "script" and not any(flag in _parser(command).flags for command in _COMMANDS):
        raise OptionError(
            f"memest doesn't know {quote(flag)}. A script's own arguments go after `--`, as in "
            f"`{parser.prog} {model} -- {shlex.join(unknown)}`."
        )
    if not flag.startswith(("-", "–", "—")):
        wanted = "two reports" if parser.prog.endswith("diff") else "one model"
        parser.error(f"{quote(unknown[0])} is one word too many: give {wanted}, and each value after its own option")
    if owners := [other.prog for other in map(_parser, _COMMANDS) if flag in other.flags]:
        raise OptionError(f"{flag} is an option of `{owners[0]}`, not of `{parser.prog}`.")
    hint = nearest(f"--{flag.lstrip('-–—').lower()}", parser.flags) or f" See `{parser.prog} --help`."
    raise OptionError(f"there is no option {quote(flag)}.{hint}")
