"""Bounds how many places of a mask can be true, whatever the weights are, by following how a sampler builds it.

A sampler takes at most so many places where the labels meet one condition, and so many where they meet another. Which
places is unknown, but a later test of the sampled labels can only hold in the groups whose condition allows it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch

from memest.from_torch.gpu.values.values import Call, Grade, Value, View

_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_OR, _AND = {"bitwise_or", "logical_or"}, {"bitwise_and", "logical_and"}
_MASKS, _INDICES = (torch.bool, torch.uint8), (torch.int64, torch.int32)
_MAX_GROUPS = 256


class Condition(NamedTuple):
    """It holds for the element of `subject` at each place of a group."""

    subject: View
    compare: Callable[[float, float], bool]
    number: float


class Group(NamedTuple):
    most: int
    conditions: tuple[Condition, ...] = ()


class Selection(NamedTuple):
    """What is known about the elements of one storage. Each element is in one of the groups."""

    # "mask": they are its true places. "indices": they are the places that it lists. "labels": they are its own
    # elements, gathered from the subjects of the conditions.
    of: str
    groups: tuple[Group, ...]


def most_true_places(mask: View) -> int:
    return min(sum(group.most for group in groups_of(mask, "mask")), prod(mask.shape))


def places_of(mask: View) -> Selection | None:
    """For the result of `nonzero`."""
    return Selection("indices", groups_of(mask, "mask")) if len(mask.shape) == 1 else None


def follow_selection(value: Value, name: str, call: Call) -> None:
    """For the result of a call that has no true values."""
    if (rule := _RULES.get(name)) and (found := rule(name, call)) and len(found.groups) <= _MAX_GROUPS:
        value.selection = found
        if name == "index_put":  # the stand-ins of its indices may repeat, and would then set too few places
            value.grade = Grade.GUESSED


def groups_of(view: View, of: str) -> tuple[Group, ...]:
    count, value = prod(view.shape), view.value
    if of == "mask" and value and value.grade == Grade.KNOWN:
        known = int(view.read().count_nonzero())  # the grade falls if the CPU can't compute them
        return (Group(known if view.grade == Grade.KNOWN else count),)
    selection = value.selection if value and 0 not in view.strides else None
    if selection is None or selection.of != of:
        return (Group(count),)
    # A mask's conditions are about the same places of another tensor, which a part of the mask has at other indices.
    keeps_places = of != "mask" or count * view.dtype.itemsize == view.storage_bytes
    return tuple(Group(min(each.most, count), each.conditions * keeps_places) for each in selection.groups)


def _knows(view: Any, of: str) -> bool:
    return isinstance(view, View) and bool(view.value and view.value.selection and view.value.selection.of == of)


def _narrowed(group: Group) -> Group:
    """No more places meet the conditions on some labels than there are in those of their groups that can."""
    most = group.most
    for labels in {each.subject for each in group.conditions if _knows(each.subject, "labels")}:
        asked = [each for each in group.conditions if each.subject == labels]
        possible = (each for each in groups_of(labels, "labels") if _can_hold([*each.conditions, *asked]))
        most = min(most, sum(each.most for each in possible))
    return group._replace(most=most)


def _can_hold(conditions: Sequence[Condition]) -> bool:
    """If a number meets them all, one does that is a threshold, or lies between or beyond the thresholds."""
    numbers = sorted({each.number for each in conditions})
    between = [(low + high) / 2 for low, high in zip(numbers, numbers[1:])]
    candidates = [numbers[0] - 1, *numbers, *between, numbers[-1] + 1]
    if not conditions[0].subject.dtype.is_floating_point:
        candidates = [int(each) + step for each in candidates for step in (-1, 0, 1)]
    return any(all(each.compare(x, each.number) for each in conditions) for x in candidates)


def _compared(name: str, call: Call) -> Selection | None:
    subject, number = call.args[:2]
    if not (isinstance(subject, View) and subject.value and isinstance(number, int | float)):
        return None
    if subject.dtype in _MASKS and _knows(subject, "mask") and not _COMPARISONS[name](0, number):
        return Selection("mask", groups_of(subject, "mask"))  # it is false wherever the mask is
    if len(subject.shape) != 1:
        return None
    return Selection("mask", (_narrowed(Group(subject.shape[0], (Condition(subject, _COMPARISONS[name], number),))),))


def _combined(name: str, call: Call) -> Selection | None:
    if len(call.views) != 2 or call.views[0].shape != call.views[1].shape or call.views[0].dtype not in _MASKS:
        return None
    first, second = (groups_of(view, "mask") for view in call.views)
    if name in _OR:
        return Selection("mask", first + second)
    if len(first) > 1 and len(second) > 1:
        return Selection("mask", min(first, second, key=lambda groups: sum(each.most for each in groups)))
    both = [_narrowed(Group(min(a.most, b.most), a.conditions + b.conditions)) for a in first for b in second]
    return Selection("mask", tuple(both))


def _copied(name: str, call: Call) -> Selection | None:
    source, dtype = call.args[0], call.kwargs.get("dtype")
    if not (isinstance(source, View) and source.value and (selection := source.value.selection)):
        return None
    is_exact = dtype in (None, source.dtype, torch.int64) or (selection.of == "mask" and dtype in _MASKS)
    return Selection(selection.of, groups_of(source, selection.of)) if is_exact else None


def _joined(name: str, call: Call) -> Selection | None:
    parts = call.args[0]
    if len(call.views) != len(parts):
        return None
    if all(part.dtype in _MASKS for part in parts):  # the places move, so only their number stays known
        return Selection("mask", tuple(Group(most_true_places(part)) for part in parts))
    of = next((of for of in ("indices", "labels") if any(_knows(part, of) for part in parts)), None)
    return Selection(of, tuple(group for part in parts for group in groups_of(part, of))) if of else None


def _gathered(name: str, call: Call) -> Selection | None:
    source, indices = call.args[0], call.args[1] if name == "index" else call.args[2:3]
    index = indices[0] if len(indices) == 1 else None
    if not (isinstance(source, View) and len(source.shape) == 1 and isinstance(index, View)):
        return None
    count = prod(index.shape)
    if _knows(source, "indices"):  # `candidates[permutation[:n]]`; any of them may be taken again and again
        groups = groups_of(source, "indices")
        return Selection("indices", tuple(Group(count, each.conditions) for each in groups))
    if not _knows(index, "indices"):
        return None
    about_it = (
        Group(each.most, tuple(c for c in each.conditions if c.subject == source))
        for each in groups_of(index, "indices")
    )
    return Selection("labels", tuple(about_it))


def _set_places(name: str, call: Call) -> Selection | None:
    mask, (index, *others) = call.args[:2]
    if others or len(mask.shape) != 1 or mask.dtype not in _MASKS or index.dtype not in _INDICES:
        return None
    new = groups_of(index, "indices") if isinstance(index, View) else (Group(index.numel()),)
    return Selection("mask", groups_of(mask, "mask") + new)


_RULES: dict[str, Callable[[str, Call], Selection | None]] = {
    **dict.fromkeys(_COMPARISONS, _compared),
    **dict.fromkeys(_OR | _AND, _combined),
    **dict.fromkeys(("_to_copy", "clone"), _copied),
    **dict.fromkeys(("index", "index_select"), _gathered),
    "cat": _joined,
    "index_put": _set_places,
}
