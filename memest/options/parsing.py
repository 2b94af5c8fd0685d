"""Shapes, counts, choices and NAME=VALUE pairs, read from text or from Python values."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeVar

from memest.errors import OptionError
from memest.units import LARGEST, quote, to_number

T = TypeVar("T")
Shape = tuple[int, ...]

OLDEST_TORCH = (2, 11)
_SEPARATOR = re.compile(r"\s*[xX×*,;]\s*|\s+")
_TRUTH = {"true": 1, "false": 0}


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the known words, or nothing when none is near."""
    from difflib import get_close_matches

    found = get_close_matches(word, list(known))
    return f" Did you mean {' or '.join(found)}?" if found else ""


def parse_count(given: object, option: str, *, least: int = 1) -> int:
    number = to_number(given)
    if number is None or number != int(number) or number < least:
        raise OptionError(f"{option} must be a whole number, {least} or more, and {quote(given)} is not.")
    if number > LARGEST:
        raise OptionError(f"{option}: {quote(given)} is past the limit of 64-bit sizes. Give a smaller number.")
    return int(number)


def parse_choice(given: object, option: str, choices: Sequence[str], aliases: Mapping[str, str] | None = None) -> str:
    """Case, spaces, dashes and underscores don't matter."""
    spellings = {**{choice: choice for choice in choices}, **(aliases or {})}
    for spelling, choice in spellings.items():
        if choice in choices and _letters(spelling) == _letters(str(given)):
            return choice
    hint = nearest(str(given).lower(), choices)
    raise OptionError(f"{option}: {quote(given)} is not one of {', '.join(choices)}.{hint}")


def _letters(text: str) -> str:
    return re.sub(r"[-_\s]", "", text.lower())


def parse_switch(given: object, option: str) -> bool:
    if not isinstance(given, bool | int) or given not in (0, 1):
        raise OptionError(f"{option} is on or off: pass True or False, not {quote(given)}.")
    return bool(given)


def parse_patterns(given: object, option: str) -> tuple[str, ...]:
    patterns = _listed(given)
    if not all(isinstance(pattern, str) and pattern.strip() for pattern in patterns):
        raise OptionError(f"{option} takes globs on module paths, such as 'layer?' or 'encoder.*', not {quote(given)}.")
    return tuple(pattern.strip() for pattern in patterns)


def parse_version(given: object, option: str) -> tuple[int, int]:
    text = ".".join(map(str, given)) if isinstance(given, tuple | list) else str(given)
    if not (match := re.match(r"\s*v?(\d{1,3})\.(\d{1,3})(?!\d)", text, re.IGNORECASE)):
        raise OptionError(f"{option}: {quote(given)} is not a version. Write it as 2.14 or 2.11.0+cu130.")
    version = (int(match[1]), int(match[2]))
    if version < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise OptionError(f"{option}: memest models torch from {oldest} on. Pass {oldest}, the nearest to {text}.")
    return version


def parse_gpu(given: object, option: str = "--gpu") -> str | int:
    """An index (`1`, `cuda:1`) or a name. A number of three digits or more is a name: `4090`."""
    text = str(given).strip()
    if match := re.fullmatch(r"(?:(?:cuda|gpu)[: ]?)?(\d{1,2})|cuda", text, re.IGNORECASE):
        return int(match[1] or 0)
    if not text or text.startswith("-") or isinstance(given, bool) or not isinstance(given, str | int):
        raise OptionError(f"{option} takes a name such as rtx4090 or an index such as 0, not {quote(given)}.")
    return text


def parse_shape(given: object, option: str) -> Shape:
    """From `4x3x512x512` in any spelling, a sequence of sizes, or an example tensor. `[]` is a scalar."""
    sizes = _split(given) if isinstance(given, str) else _listed(getattr(given, "shape", given))
    if isinstance(given, str) and not given.strip():
        raise OptionError(f"{option}: the shape is missing. Write it as 4x3x512x512, or as [] for a scalar.")
    if any(to_number(size) is None for size in sizes):
        raise OptionError(f"{option}: {quote(given)} is not a shape. Give each size as a number: 4x3x512x512.")
    if any(float(size) < 0 for size in sizes):
        raise OptionError(f"{option}: {quote(given)} has a negative size. Put the size that you will run in its place.")
    return tuple(parse_count(size, f"{option}: each size in {quote(given)}", least=0) for size in sizes)


def _split(text: str) -> list[str]:
    inner = " ".join(text.split()).removeprefix("torch.Size").lstrip("[({ ").rstrip("])}, ")
    return _SEPARATOR.split(inner) if inner else []


def parse_inputs(given: object, option: str = "--input") -> dict[str | int, Shape]:
    """Shapes by name or by position, from one shape, several, a mapping, or `NAME:SHAPE` strings."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        items = _listed(given)
        one_shape = items and all(isinstance(item, Real) or item is None for item in items)
        pairs = [_named(item, position) for position, item in enumerate([items] if one_shape else items)]
    shapes = _unique([(key, parse_shape(shape, option)) for key, shape in pairs], option)
    for key, shape in shapes.items():
        # Only a cache can be empty: it has a name, a batch, and one axis that grows.
        if 0 in shape and not (isinstance(key, str) and len(shape) > 2 and shape[0] and shape.count(0) == 1):
            raise OptionError(
                f"{option}: {'x'.join(map(str, shape))} has a size of 0. Give sizes of 1 or more; "
                "only the length of a named key/value cache may be 0."
            )
    return shapes


def _named(item: object, position: int) -> tuple[str | int, object]:
    if not isinstance(item, str):
        return position, item
    name, _, shape = item.rpartition(":" if ":" in item else "=")
    return name.strip() or position, shape


def parse_value(given: object, option: str) -> float | tuple[float, ...]:
    """A number, true or false, or a list of them."""
    given = given.tolist() if hasattr(given, "tolist") else given
    items = _split(given) if isinstance(given, str) else _listed(given)
    numbers = [_TRUTH.get(str(item).lower(), to_number(item)) for item in items]
    values = tuple(number for number in numbers if number is not None)
    if not values or len(values) < len(numbers):
        raise OptionError(f"{option}: {quote(given)} is not a value. Write a number, true, false, or 0.5,1,0.8.")
    return values[0] if len(values) == 1 else values


def parse_pairs(given: object, option: str, parse: Callable[[object, str], T], example: str) -> dict[str, T]:
    """From a mapping or from `NAME=VALUE` strings; the name ends at the last equals sign."""
    if isinstance(given, Mapping):
        return {str(name): parse(value, f"{option} {name}") for name, value in given.items()}
    pairs = []
    for item in _listed(given):
        name, _, value = str(item).rpartition("=" if "=" in str(item) else ":")
        if not (name := name.strip()):
            raise OptionError(f"{option}: {quote(item)} needs a name and a value, as in {option} {example}.")
        pairs.append((name, parse(value, f"{option} {name}")))
    return _unique(pairs, option)


def _unique(pairs: Sequence[tuple[Any, T]], option: str) -> dict[Any, T]:
    found: dict[Any, T] = {}
    for name, value in pairs:
        if found.setdefault(name, value) != value:
            raise OptionError(f"{option}: {quote(name)} is given twice, as {found[name]} and {value}. Keep one.")
    return found


def _listed(given: object) -> list[Any]:
    single = isinstance(given, str | bytes) or hasattr(given, "shape")
    return list(given) if isinstance(given, Iterable) and not single else [given]


def parse_gpus(given: object) -> list[str | int]:
    """One card, or several separated by commas."""
    return [parse_gpu(each) for each in (given.strip(" ,").split(",") if isinstance(given, str) else [given])]
