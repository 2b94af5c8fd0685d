"""What memest tells the user, kept apart from its wording until it is known whether they use flags or keywords."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

_REPEATED = frozenset(("inputs", "dims", "values", "shapes", "allow_hosts"))  # each use of the flag gives one


def flag_of(option: str) -> str:
    """The command line's name for an option."""
    return "--" + (option.removesuffix("s") if option in _REPEATED else option).replace("_", "-")


class Placeholder(str):
    """Stands for a value that the user chooses, such as SECONDS."""


@dataclass(frozen=True)
class Setting:
    """An option that a note names, by its keyword. Without a value it is only the name."""

    name: str
    value: object = None

    def worded(self, keywords: bool) -> str:
        return self._as_keyword() if keywords else self._as_flag()

    def _as_flag(self) -> str:
        flag, value = flag_of(self.name), self.value
        if isinstance(value, Mapping):
            return " ".join(f"{flag} {key}={each}" for key, each in value.items())
        if value is None or isinstance(value, bool):
            return f"--no-{flag[2:]}" if value is False else flag
        return f"{flag} '{value}'" if any(sign in str(value) for sign in "*?[ ") else f"{flag} {value}"

    def _as_keyword(self) -> str:
        def literal(value: object) -> str:
            if isinstance(value, Mapping):
                return "{" + ", ".join(f"{literal(key)}: {literal(each)}" for key, each in value.items()) + "}"
            return json.dumps(value, ensure_ascii=False) if type(value) is str else str(value)

        return f"{self.name}={'' if self.value is None else literal(self.value)}"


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

    def __str__(self) -> str:
        return self.worded(keywords=False)


class Worded(str):
    """A note in a result, where it must be a string. It keeps the note, so a report can still word it either way."""

    note: Note

    def worded(self, keywords: bool) -> str:
        return self.note.worded(keywords)


Text = str | Note  # a sentence that names no option needs no wording


def worded(text: Text, keywords: bool) -> str:
    return text.worded(keywords) if isinstance(text, Note | Worded) else text


def as_string(text: Text, keywords: bool = False) -> str:
    """For a field of a result, such as `Coverage.summary`. Unlike `str`, it keeps the note."""
    note = text.note if isinstance(text, Worded) else text
    if isinstance(note, str):
        return note
    string = Worded(note.worded(keywords))
    string.note = note
    return string


def joined(separator: str, parts: Iterable[Text | Setting]) -> Note:
    """Like `str.join`."""
    facts = tuple(parts)
    return Note(separator.join(["{}"] * len(facts)), *facts)
