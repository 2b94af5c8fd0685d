"""The settings that differ between two reports, and the cards of `compare` whose answer does."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from memest.diffing.findings import SettingChange
from memest.diffing.reports import Card, Report
from memest.options import TABLE
from memest.report.text import elide, shape_text
from memest.result import TensorInfo
from memest.units import format_size

_LONGEST = 60  # characters of a value


def setting_changes(before: Report, after: Report) -> Iterator[SettingChange]:
    old, new = ({"batch": each.batch, "card": each.card, **each.facts} for each in (before, after))
    for name in {**old, **new}:
        if name == "arguments" and old[name] != new[name]:
            yield SettingChange(name, *_differing_words(old[name], new[name]))
        elif old.get(name) != new.get(name):
            yield SettingChange(name.replace("_", "-"), _text(name, old.get(name)), _text(name, new.get(name)))
    if _without_batch(before) != _without_batch(after):
        yield SettingChange("inputs", _inputs(before.inputs, after.inputs), _inputs(after.inputs, before.inputs))


def card_changes(before: Report, after: Report) -> Iterator[SettingChange]:
    """Every card's largest batch moves with the job, so only a card whose verdict has turned is worth a row."""
    for name, card in after.cards.items():
        if name in before.cards and before.cards[name].verdict != card.verdict:
            yield SettingChange(name, _card_text(before.cards[name]), _card_text(card))


def _card_text(card: Card) -> str:
    return card.verdict + (f", largest batch {card.largest_batch}" if card.largest_batch else "")


def _text(name: str, value: Any) -> str:
    if value is None or isinstance(value, bool):
        return "default" if value is None else "on" if value else "off"
    if isinstance(value, int) and name in TABLE and TABLE[name].metavar == "SIZE":
        return format_size(value)
    if isinstance(value, dict):
        value = [f"{key}={each}" for key, each in value.items()]
    if isinstance(value, list):
        value = ("." if name == "torch_version" else ", ").join(map(str, value)) or "none"
    return elide(str(value), _LONGEST)


def _differing_words(old: Sequence[str], new: Sequence[str]) -> tuple[str, str]:
    """A long command would hide its one changed word. The flag before a changed value stays with it."""
    start = next((at for at, (a, b) in enumerate(zip(old, new)) if a != b), min(len(old), len(new)))
    ends = zip(reversed(old[start:]), reversed(new[start:]))
    same_end = next((at for at, (a, b) in enumerate(ends) if a != b), min(len(old), len(new)) - start)
    is_value = not all(word.startswith("-") for word in (*old[start : start + 1], *new[start : start + 1]))
    start -= bool(start and is_value and old[start - 1].startswith("-"))
    was, now = (elide(shlex.join(words[start : len(words) - same_end]), _LONGEST) or "-" for words in (old, new))
    return was, now


def _without_batch(report: Report) -> list[object]:
    return [(x.shape[1:] if x.shape[:1] == (report.batch,) else x.shape, x.dtype) for x in report.inputs]


def _inputs(own: Sequence[TensorInfo], others: Sequence[TensorInfo]) -> str:
    return elide(", ".join(f"{shape_text(x.shape)} {x.dtype}" for x in own if x not in others), _LONGEST) or "-"
