"""What memest tells the user, kept apart from its wording until it is known whether they use flags or keywords."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from shlex import quote
from typing import Literal, Self, overload

# These keywords take several values and their flags take one, so the flags are singular.
_PLURALS = frozenset(("inputs", "dims", "values", "shapes", "allow_hosts"))


def flag_of(option: str) -> str:
    """The command line's name for an option."""
    return "--" + (option.removesuffix("s") if option in _PLURALS else option).replace("_", "-")


class Placeholder(str):
    """Stands for a value that the user chooses, such as SECONDS."""


N = Placeholder("N")


@dataclass(frozen=True)
class Setting:
    """An option that a note names, by its keyword. Without a value it is only the name; a list repeats the flag."""

    name: str
    value: object = field(default=None, hash=False)  # it may be a mapping

    def worded(self, keywords: bool) -> str:
        return self._as_keyword() if keywords else self._as_flag()

    def _as_flag(self) -> str:
        flag, value = flag_of(self.name), self.value
        if value is None or isinstance(value, bool):
            return flag_of(f"no_{self.name}") if value is False else flag
        if isinstance(value, Mapping):
            separator = "x" if self.name == "shapes" else ","
            texts = (separator.join(map(str, each)) if isinstance(each, tuple) else each for each in value.values())
            value = [f"{key}={text}" for key, text in zip(value, texts)]
        words = value if isinstance(value, list | tuple) else [value]
        return " ".join(f"{flag} {word if isinstance(word, Placeholder) else quote(str(word))}" for word in words)

    def _as_keyword(self) -> str:
        value = self.value[0] if isinstance(self.value, list | tuple) and len(self.value) == 1 else self.value
        return f"{self.name}={'' if value is None else _literal(value)}"


def _literal(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return json.dumps(value, ensure_ascii=False) if type(value) is str else str(value)


@dataclass(frozen=True, init=False)
class Note:
    """A template for `str.format`, with its facts. Settings and notes among them are worded, and nothing else is.

    The template is always memest's own text. Whatever comes from the user, or from their code, is a fact.
    """

    template: str
    facts: tuple[object, ...]

    def __init__(self, template: str, *facts: object) -> None:
        object.__setattr__(self, "template", template)
        object.__setattr__(self, "facts", facts)

    def worded(self, keywords: bool) -> str:
        facts = (each.worded(keywords) if isinstance(each, Note | Setting | Worded) else each for each in self.facts)
        return self.template.format(*facts)

    def with_facts(self, facts: Iterable[object]) -> Self:
        object.__setattr__(note := copy(self), "facts", tuple(facts))
        return note

    def __str__(self) -> str:
        return self.worded(keywords=False)


# What is alive at the peak, by kind, made by the loss or sized by an upper bound; then what the need adds to that.
Part = Literal[
    "weights", "optimizer", "inputs", "activations", "gradients", "workspace", "loss", "bounded",
    "gaps", "context", "margin",
]  # fmt: skip
MODEL_STATE: tuple[Part, ...] = ("weights", "optimizer", "gradients")
BATCH: tuple[Part, ...] = ("inputs", "activations")
TENSORS = MODEL_STATE + BATCH


class Assumption(Note):
    """A note with the memory that it decides, by which a result ranks it. `deciding` makes one."""

    parts: tuple[Part, ...]
    layer_types: tuple[str, ...]  # what layers of these types have made
    size: int  # further bytes, where the front end knows them itself


class Together(Note):
    """Settings that are given at once, as they would be typed."""

    def __init__(self, settings: Iterable[Setting]) -> None:
        super().__init__("", *settings)

    def worded(self, keywords: bool) -> str:
        return joined(", " if keywords else " ", self.facts).worded(keywords)


class Worded(str):
    """A note in a result, where it must be a string. It keeps the note, so a report can still word it either way."""

    note: Note

    def worded(self, keywords: bool) -> str:
        return self.note.worded(keywords)


Text = str | Note  # a sentence that names no option needs no wording
Label = Text | Setting  # what a message calls the thing that it is about


def worded(text: Text, keywords: bool) -> str:
    return text.worded(keywords) if isinstance(text, Note | Worded) else text


def as_string(text: Text) -> str:
    """For a field of a result, such as `Coverage.summary`. Unlike `str`, it keeps the note."""
    if isinstance(text, str):
        return text
    string = Worded(text)
    string.note = text
    return string


@overload
def deciding(text: str, *parts: Part, layer_types: tuple[str, ...] = (), size: int = 0) -> str: ...
@overload
def deciding(text: Note, *parts: Part, layer_types: tuple[str, ...] = (), size: int = 0) -> Note: ...
def deciding(text: Text, *parts: Part, layer_types: tuple[str, ...] = (), size: int = 0) -> Text:
    """The same text, as an assumption that decides this memory. One that decides none needs no such mark."""
    note = Assumption(text.template, *text.facts) if type(text) is Note else Assumption("{}", text)
    vars(note).update(parts=parts, layer_types=layer_types, size=size)
    return as_string(note) if isinstance(text, str) else note


def joined(separator: str, parts: Iterable[object]) -> Note:
    """Like `str.join`."""
    facts = tuple(parts)
    return Note(separator.join(["{}"] * len(facts)), *facts)


def listed(parts: Sequence[Label]) -> Note:
    """Such as "a, b and c"."""
    return joined(" and ", [joined(", ", parts[:-1]), parts[-1]] if parts[1:] else parts)
