"""Rewrites the flags in a message as the keywords that a caller in Python would pass."""

from __future__ import annotations

import re

from memest import options
from memest.notes import flag_of
from memest.options import Settings

_KEYWORDS = {flag_of(name): name for name in Settings.__annotations__} | {
    "--input": "inputs",
    **{flag_of(name): name for name in ("advise", "target_batch", "max_batch", "solve", "preallocate", "verify")},
    **{flag_of(name): name for name in ("module", "tolerance")},
}
_SWITCHES = {"advise", "verify"} | {name for name, kind in Settings.__annotations__.items() if "bool" in str(kind)}
_CHOICES = {name: option.choices for name, option in options.TABLE.items()} | {"checkpoint": ("auto",)}
_MAPPINGS = ("dims", "values", "shapes")
_FLAG = re.compile(r"(?<![\w-])--(no-)?([a-z][a-z0-9]*(?:-[a-z0-9]+)*)( '[^']*'| (?!--)\S*[^\s.,;:)`])?( (?=--))?")
# A word after a flag is its value, not the rest of the sentence, if it has a digit or a sign, or is a placeholder.
_VALUE = re.compile(r"'.*'|.*[\d=:*?\[_].*|[A-Z]+")


def as_keywords(text: str) -> str:
    """Turns "--lora 16 --no-inplace" into "lora=16, inplace=False". A script's own flags stay as they are."""
    ours, dashes, scripts = text.partition(" -- ")
    return _FLAG.sub(_as_keyword, ours) + dashes + scripts


def _as_keyword(match: re.Match[str]) -> str:
    negated, flag, after, joint = (group or "" for group in match.groups())
    name, word = _KEYWORDS.get(f"--{flag}"), after.strip()
    if name is None:
        return match.group()
    if name in _SWITCHES:
        keyword, rest = f"{name}={not negated}", after
    elif word in _CHOICES.get(name, ()) or _VALUE.fullmatch(word):
        keyword, rest = f"{name}={_literal(name, word.strip(chr(39)))}", ""
    else:
        keyword, rest = f"{name}=", after
    return keyword + rest + (joint if rest or not joint else ", ")


def _literal(name: str, word: str) -> str:
    if name in _MAPPINGS and "=" in word:
        key, _, value = word.rpartition("=")
        return f'{{"{key}": {_literal("", value)}}}'
    return word if re.fullmatch(r"\d+|N", word) else f'"{word}"'
