"""The items of a loop as its dry loop sees them: numbers and names as they are, and data by its size alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from memest.from_torch.loops.dry.values import Cause, Computed, Pattern, Unknown, is_plain
from memest.from_torch.loops.sizes import Measured, form_of, sizes_in

_MAX_PARTS = 8
_MAX_PLAIN_LENGTH = 16  # a longer list of numbers is data, such as the tokens of a text


def outline_of(item: Any, number_in: Callable[[Any], float | None]) -> Any:
    if type(item) in (int, float):
        return item
    plain = is_plain(item)
    if isinstance(item, tuple | list) and 0 < len(item) <= _MAX_PARTS and not plain:
        return tuple(outline_of(each, number_in) for each in item)
    if isinstance(item, torch.Tensor | np.ndarray):
        number = None if item.ndim else number_in(item)
        return Measured(sum(sizes_in(item))) if number is None else number
    if plain and (isinstance(item, str) or not hasattr(item, "__len__") or len(item) <= _MAX_PLAIN_LENGTH):
        return item
    sizes = sizes_in(item)
    return item if callable(item) else Measured(sum(sizes) or _settings_in(item), form_of(item))


def pattern_of(outlines: Sequence[Any]) -> Pattern:
    """The form that these outlines have in common."""
    if outlines and all(type(each) is tuple for each in outlines) and len({len(each) for each in outlines}) == 1:
        return tuple(map(pattern_of, zip(*outlines)))
    is_known = all(is_plain(each) and not any(isinstance(x, Measured) for x in leaves(each)) for each in outlines)
    return Computed("") if is_known and outlines else Unknown(Cause.TENSOR)


def leaves(outline: Any) -> Iterator[Any]:
    if type(outline) is tuple:
        for each in outline:
            yield from leaves(each)
    else:
        yield outline


def sizes_of(outline: Any) -> list[int]:
    return [each.size for each in leaves(outline) if isinstance(each, Measured)]


def without_sizes(outline: Any) -> Any:
    """The names of a batch's samples go too, or each batch would seem to be of a new kind."""
    if type(outline) is tuple and {*map(type, outline)} == {str} and len({*outline}) > 1:
        return only_counts(outline)
    if type(outline) is tuple:
        return tuple(map(without_sizes, outline))
    return Measured(0) if isinstance(outline, Measured) else outline


def only_counts(outline: Any) -> Any:
    if type(outline) is tuple:
        return tuple(map(only_counts, outline))
    return outline if type(outline) is int else Measured(0)


def with_numbers(item: Any, outline: Any) -> Any:
    """The item's data, with the numbers and names of the outline."""
    if type(outline) is tuple and isinstance(item, tuple | list) and len(item) == len(outline):
        parts = list(map(with_numbers, item, outline))
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    return item if isinstance(outline, Measured) or isinstance(item, torch.Tensor | np.ndarray) else outline


def moved_on(last: Any, before: Any, steps: int) -> Any:
    """The outline after this many more items, if its whole numbers go on as they did."""
    if type(last) is tuple and type(before) is tuple and len(last) == len(before):
        return tuple(moved_on(*pair, steps) for pair in zip(last, before))
    return last + (last - before) * steps if type(last) is int and type(before) is int else last


def _settings_in(item: Any) -> int:
    return sum(each for each in getattr(item, "__dict__", {}).values() if type(each) is int)
