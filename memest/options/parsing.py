"""Shapes, counts, choices and NAME=VALUE pairs, read from text or from Python values."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypeVar

from memest.errors import OptionError
from memest.notes import Label, Note, Setting
from memest.units import LARGEST, MIB, bad_value, parse_size, quote, to_number

T = TypeVar("T")
Shape = tuple[int, ...]

OLDEST_TORCH = (2, 11)
_SEPARATOR = re.compile(r"\s*[xX×*,;]\s*|\s+")
_GPU, _INPUTS = Setting("gpu"), Setting("inputs")
_TRUTH = {"true": 1, "false": 0}


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the known words, or nothing when none is near."""
    from difflib import get_close_matches

    found = get_close_matches(word, list(known))
    return f" Did you mean {' or '.join(found)}?" if found else ""


def parse_count(given: object, option: Label, *, least: int = 1) -> int:
    number = to_number(given)
    if number is None or number != int(number) or number < least:
        raise OptionError(Note("{} must be a whole number, {} or more, and {} is not.", option, least, quote(given)))
    if number > LARGEST:
        raise bad_value(option, f"{quote(given)} is past the limit of 64-bit sizes. Give a smaller number.")
    return int(number)


@dataclass(frozen=True)
class OneOf:
    """Reads a choice. Case, spaces, dashes and underscores don't matter."""

    choices: tuple[str, ...]
    aliases: Mapping[str, str] = field(default_factory=dict)
    why_no_other: str = ""

    def __call__(self, given: object, option: Label) -> str:
        for spelling, choice in {**dict(zip(self.choices, self.choices)), **self.aliases}.items():
            if choice in self.choices and _letters(spelling) == _letters(str(given)):
                return choice
        if self.why_no_other:
            raise OptionError(Note("{} is not modelled. {}", _with_value(option, str(given)), self.why_no_other))
        hint = nearest(str(given).lower(), self.choices)
        raise bad_value(option, f"{quote(given)} is not one of {', '.join(self.choices)}.{hint}")


def _with_value(option: Label, value: object) -> Label:
    return Setting(option.name, value) if isinstance(option, Setting) else Note("{} {}", option, value)


def _letters(text: str) -> str:
    return re.sub(r"[-_\s]", "", text.lower())


def parse_switch(given: object, option: Label) -> bool:
    if not isinstance(given, bool | int) or given not in (0, 1):
        raise OptionError(Note("{} is on or off: pass True or False, not {}.", option, quote(given)))
    return bool(given)


def parse_patterns(given: object, option: Label) -> tuple[str, ...]:
    patterns = _listed(given)
    if not all(isinstance(pattern, str) and pattern.strip() for pattern in patterns):
        raise OptionError(
            Note("{} takes globs on module paths, such as 'layer?' or 'encoder.*', not {}.", option, quote(given))
        )
    return tuple(pattern.strip() for pattern in patterns)


def parse_names(given: object, option: Label) -> tuple[str, ...]:
    return tuple(name for each in parse_patterns(given, option) for name in each.replace(",", " ").split())


def parse_memory(given: object, option: Label) -> int:
    if (memory := parse_size(given, option)) < MIB:
        raise bad_value(option, f"no GPU works in {memory} bytes. Give what is free with its unit, such as 6GiB.")
    return memory


def as_given(given: object, option: Label) -> object:
    return given


def parse_version(given: object, option: Label) -> tuple[int, int]:
    text = ".".join(map(str, given)) if isinstance(given, tuple | list) else str(given)
    if not (match := re.match(r"\s*v?(\d{1,3})\.(\d{1,3})(?!\d)", text, re.IGNORECASE)):
        raise bad_value(option, f"{quote(given)} is not a version. Write it as 2.14 or 2.11.0+cu130.")
    version = (int(match[1]), int(match[2]))
    if version < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise bad_value(option, f"memest models torch from {oldest} on. Pass {oldest}, the nearest to {text}.")
    return version


def parse_gpu(given: object, option: Label = _GPU) -> str | int:
    """An index (`1`, `cuda:1`) or a name. A number of three digits or more is a name: `4090`."""
    text = str(given).strip()
    if match := re.fullmatch(r"(?:(?:cuda|gpu)[: ]?)?(\d{1,2})|cuda", text, re.IGNORECASE):
        return int(match[1] or 0)
    if not text or text.startswith("-") or isinstance(given, bool) or not isinstance(given, str | int):
        raise OptionError(Note("{} takes a name such as rtx4090 or an index such as 0, not {}.", option, quote(given)))
    return text


def parse_shape(given: object, option: Label) -> Shape:
    """From `4x3x512x512` in any spelling, a sequence of sizes, or an example tensor. `[]` is a scalar."""
    sizes = _split(given) if isinstance(given, str) else _listed(getattr(given, "shape", given))
    if isinstance(given, str) and not given.strip():
        raise bad_value(option, "the shape is missing. Write it as 4x3x512x512, or as [] for a scalar.")
    if any(to_number(size) is None for size in sizes):
        raise bad_value(option, f"{quote(given)} is not a shape. Give each size as a number: 4x3x512x512.")
    if any(float(size) < 0 for size in sizes):
        raise bad_value(option, f"{quote(given)} has a negative size. Put the size that you will run in its place.")
    return tuple(parse_count(size, Note("{}: each size in {}", option, quote(given)), least=0) for size in sizes)


def _split(text: str) -> list[str]:
    inner = " ".join(text.split()).removeprefix("torch.Size").lstrip("[({ ").rstrip("])}, ")
    return _SEPARATOR.split(inner) if inner else []


def parse_inputs(given: object, option: Label = _INPUTS) -> dict[str | int, Shape]:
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
            raise bad_value(
                option,
                f"{'x'.join(map(str, shape))} has a size of 0. Give sizes of 1 or more; "
                "only the length of a named key/value cache may be 0.",
            )
    return shapes


def _named(item: object, position: int) -> tuple[str | int, object]:
    if not isinstance(item, str):
        return position, item
    name, _, shape = item.rpartition(":" if ":" in item else "=")
    return name.strip() or position, shape


def parse_value(given: object, option: Label) -> float | tuple[float, ...]:
    """A number, true or false, or a list of them."""
    given = given.tolist() if hasattr(given, "tolist") else given
    items = _split(given) if isinstance(given, str) else _listed(given)
    numbers = [_TRUTH.get(str(item).lower(), to_number(item)) for item in items]
    values = tuple(number for number in numbers if number is not None)
    if not values or len(values) < len(numbers):
        raise bad_value(option, f"{quote(given)} is not a value. Write a number, true, false, or 0.5,1,0.8.")
    return values[0] if len(values) == 1 else values


def parse_pairs(given: object, option: Label, parse: Callable[[object, Label], T], example: object) -> dict[str, T]:
    """From a mapping or from `NAME=VALUE` strings; the name ends at the last equals sign."""
    if isinstance(given, Mapping):
        return {str(name): parse(value, Note("{} {}", option, name)) for name, value in given.items()}
    pairs = []
    for item in _listed(given):
        name, _, value = str(item).rpartition("=" if "=" in str(item) else ":")
        if not (name := name.strip()):
            raise bad_value(
                option, Note("{} needs a name and a value, as in {}.", quote(item), _with_value(option, example))
            )
        pairs.append((name, parse(value, Note("{} {}", option, name))))
    return _unique(pairs, option)


def _unique(pairs: Sequence[tuple[Any, T]], option: Label) -> dict[Any, T]:
    found: dict[Any, T] = {}
    for name, value in pairs:
        if found.setdefault(name, value) != value:
            raise bad_value(option, f"{quote(name)} is given twice, as {found[name]} and {value}. Keep one.")
    return found


def _listed(given: object) -> list[Any]:
    single = isinstance(given, str | bytes) or hasattr(given, "shape")
    return list(given) if isinstance(given, Iterable) and not single else [given]


def parse_gpus(given: object) -> list[str | int]:
    """One card, or several separated by commas."""
    return [parse_gpu(each) for each in (given.strip(" ,").split(",") if isinstance(given, str) else [given])]
