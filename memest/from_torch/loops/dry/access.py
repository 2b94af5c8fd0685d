"""Reads the attributes and items that a loop's body takes from objects."""

from __future__ import annotations

import ast
import inspect
import math
from collections.abc import Hashable, Mapping, Sized
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from types import FunctionType
from typing import Any, TypeGuard

import numpy as np
import torch

from memest.from_torch.loops.dry.conditions import Conditions
from memest.from_torch.loops.dry.expressions import holds_tensors, in_class
from memest.from_torch.loops.dry.functions import ABOUT_SHAPES, is_worth_reading
from memest.from_torch.loops.dry.values import (
    CONTAINERS,
    NUMBERS,
    Cause,
    Computed,
    Constant,
    Group,
    Number,
    Unknown,
    Value,
    is_computable,
    sequence,
    unknown_from,
)
from memest.from_torch.loops.dry.variables import Item, attribute_of

_MAX_TABLE, _MAX_COLUMNS = 1 << 22, 4
_MANY, _LONG_NAME = 64, 40  # items, and characters


class Access(Conditions):
    def read_Attribute(self, node: ast.Attribute) -> Value:
        return self.attribute(node, self.value(node.value), node.attr)

    def attribute(self, node: ast.expr, owner: Value, name: str) -> Value:
        if isinstance(owner, Computed) and owner.is_plain and name in ("name", "value", "start", "stop"):
            return self.apply(f"{{}}.{name}", [owner])
        if name == "shape" and (shape := self.shape_of(owner)) is not None:
            return Constant(shape)
        if not isinstance(owner, Constant) or holds_tensors(owner):
            if name in ABOUT_SHAPES and not (isinstance(owner, Computed) and not owner.is_plain):
                return about_the_shape_of(owner)
            return unknown_from([owner], Cause.TENSOR if holds_tensors(owner) else Cause.SHAPE)
        if isinstance(owner.value, super):
            return self.value_of(getattr(owner.value, name, None))
        found = in_class(type(owner.value), name)
        if isinstance(found, property) and isinstance(found.fget, FunctionType) and is_worth_reading(found.fget):
            return self.call(node, Constant(found.fget), [owner], {})
        variable = attribute_of(owner.value, name)
        if variable.key not in (self.knowledge or ()) and inspect.isroutine(routine := variable.read()):
            return Constant(routine)  # a bound method is a new object each time
        return self.read(variable)

    def shape_of(self, value: Value) -> tuple[int, ...] | None:
        """For a tensor that is the same in each iteration. Its length may be the loop's bound."""
        real = value.value if isinstance(value, Constant) and not self.is_in_library else None
        return tuple(real.shape) if type(real) is torch.Tensor and not real.is_nested else None

    def read_Subscript(self, node: ast.Subscript) -> Value:
        return self.item(node, self.value(node.value), self.value(node.slice))

    def item(self, node: ast.expr, owner: Value, index: Value) -> Value:
        if isinstance(owner, Constant) and isinstance(owner.value, NUMBERS):  # a tensor with one element
            return owner
        if isinstance(owner, Group) and owner.kind is list and len(self.loops) > 1:
            owner.lookups.add(self.identity(node))
            if self.identity(node) in self.findings.outdated_lookups:  # as in `starts.append(starts[-1] + n)`
                return unknown_from([owner, index], Cause.TENSOR)
        if isinstance(owner, Group) and isinstance(index, Constant) and not is_computable(owner):
            return _member(owner, index.value)
        is_slice = isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice | ast.Tuple)
        has_items = isinstance(owner, Constant) and isinstance(owner.value, Mapping | list | torch.nn.Module)
        has_items |= is_row(owner) and isinstance(index, Constant) and type(index.value) is int
        if isinstance(owner, Constant) and isinstance(index, Constant) and has_items and not is_slice and is_key(index):
            return self.read(Item(owner.value, index.value))
        if not has_slices(node) and (element := self._element(owner, index)) is not None:
            return element
        if is_computable(index) and (table := self._as_table(owner, is_slice)) is not None:
            facts = {"is_plain": is_computable(table)}
            if isinstance(table, Computed) and table.filling:
                if not (is_slice or table.is_plain):
                    return Unknown(Cause.TENSOR if table.filling.kind is dict else Cause.HIDDEN)
                facts |= {"filling": table.filling} if is_slice else {}  # type: ignore[dict-item]
            template = "pick({}, {})" if isinstance(table, Computed) and not table.filling else "{}[{}]"
            return self.apply(template, [table, index], 10 if is_slice else 1, **facts)
        if isinstance(owner, Unknown) and owner.cause != Cause.TENSOR and isinstance(index, Constant):
            return replace(owner, of_list=None)
        is_element = isinstance(owner, Unknown) and owner.is_array and not has_slices(node) and _may_load(owner, index)
        is_letter = isinstance(owner, Constant) and isinstance(owner.value, str) and not is_slice
        if not (self.is_in_library or is_element or is_letter) and _may_load(owner, index):
            self.sightings.takes_data, self.sightings.samples = True, max(self.sightings.samples, _samples_in(owner))
        self.sightings.looks_up_samples |= (
            not self.is_in_library and isinstance(index, Unknown) and _holds_samples(owner)
        )
        if not is_slice and _is_vocabulary(owner):
            return unknown_from([replace(unknown_from([index]), number=Number.NO)], Cause.HIDDEN)
        self.work(self.identity(node), [owner, index], takes_sizes=bool(unknown_from([index]).number))
        known = unknown_from([owner], Cause.TENSOR)
        if not is_slice and _is_list_of_sizes(owner):
            return Unknown(known.cause, draws=frozenset([self.site(node)]))
        is_selection = not has_slices(node) and unknown_from([index]).cause == Cause.CONTENTS
        is_selection |= isinstance(owner, Unknown) and owner.has_hidden_length
        is_data = known.is_data and isinstance(index, Constant)
        return Unknown(known.cause, is_data=is_data, has_hidden_length=is_selection, is_element=is_element)

    def _element(self, owner: Value, index: Value) -> Value | None:
        """A number or a short row of a table with two dimensions."""
        real = owner.value if isinstance(owner, Constant) else None
        if not (is_array(real) and real.ndim == 2 and is_computable(index) and unknown_from([index]).inputs):
            return None
        is_number = isinstance(index, Group) and len(index.members) == 2
        if not (is_number or real.shape[1] <= _MAX_COLUMNS):
            return None
        table = real.detach().numpy() if isinstance(real, torch.Tensor) else real
        return self.apply("{}[{}]", [Constant(table), index], 10)

    def _as_table(self, owner: Value, is_slice: bool) -> Value | None:
        """The container in a form that the dry loop may index."""
        if isinstance(owner, Computed):
            return owner if owner.is_plain or owner.filling else None
        if isinstance(owner, Group):
            return (
                owner
                if all(isinstance(each, Constant) or is_computable(each) for each in owner.members.values())
                else None
            )
        if not isinstance(owner, Constant):
            return None
        value = owner.value
        if isinstance(value, np.ndarray | torch.Tensor):
            is_list = value.ndim == 1 and len(value) <= _MAX_TABLE and not is_slice
            if isinstance(value, torch.Tensor):
                return Constant(value.detach().numpy()) if is_list and _is_numpy_like(value) else None
            return owner if is_list else None
        is_builtin = isinstance(value, (*CONTAINERS, tuple, str, range)) and not hasattr(value, "__missing__")
        return owner if is_builtin or isinstance(value, torch.nn.ModuleList | torch.nn.ModuleDict) else None


def about_the_shape_of(value: Value) -> Unknown:
    return Unknown(Cause.HIDDEN if isinstance(value, Unknown) and value.has_hidden_length else Cause.SHAPE)


def is_row(value: Value) -> bool:
    """An array of one dimension on the CPU, which may hold counters or a schedule."""
    return isinstance(value, Constant) and is_array(value.value) and value.value.ndim == 1


def is_array(value: Any) -> TypeGuard[np.ndarray | torch.Tensor]:
    return type(value) is np.ndarray or (type(value) is torch.Tensor and _is_numpy_like(value))


def _may_load(owner: Value, index: Value) -> bool:
    """As `dataset[i]`. What an array gives has a size that follows from the index alone."""
    if not isinstance(owner, Constant):
        return isinstance(owner, Unknown) and owner.cause != Cause.TENSOR and bool(unknown_from([index]).inputs)
    holds_numbers = isinstance(owner.value, torch.Tensor | np.ndarray) and owner.value.dtype != object
    is_launch = type(owner.value).__module__.startswith("triton.")  # as kernel[grid]
    return not (holds_numbers or is_launch or isinstance(index, Constant))


def _samples_in(value: Value) -> float:
    with suppress(Exception):  # SciPy's sparse arrays refuse to have a length
        return len(value.value) if isinstance(value, Constant) else math.inf
    return math.inf


def _holds_samples(value: Value) -> bool:
    """Whether it is a data set, or a long list or dict of tensors, records or long texts."""
    real = value.value if isinstance(value, Constant) else None
    if not isinstance(real, dict | list | tuple):
        return isinstance(real, torch.utils.data.Dataset)
    first = islice(real.values() if isinstance(real, dict) else real, _MAX_COLUMNS)
    return len(real) > _MANY and any(len(x) > _LONG_NAME if isinstance(x, str) else isinstance(x, Sized) for x in first)


def _is_vocabulary(value: Value) -> bool:
    """A table of letters, of words or of the names of classes. The number that picks one is no size."""
    if not (isinstance(value, Constant) and isinstance(value.value, dict | list | tuple | str) and value.value):
        return False
    items = value.value.values() if isinstance(value.value, dict) else value.value
    return all(isinstance(each, str) for each in islice(items, _MAX_COLUMNS))


def _is_list_of_sizes(value: Value) -> bool:
    real = value.value if isinstance(value, Constant) else None
    return isinstance(real, list | tuple) and all(type(each) is int for each in real) and len(set(real)) > 1


def has_slices(node: ast.expr) -> bool:
    return isinstance(node, ast.Subscript) and any(isinstance(each, ast.Slice) for each in ast.walk(node.slice))


def _is_numpy_like(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and tensor.dtype != torch.bfloat16


def _member(group: Group, index: Any) -> Value:
    if group.kind is not dict and isinstance(index, slice):
        return sequence(list(group.members.values())[index], group.kind)
    if group.kind is not dict and isinstance(index, int) and index < 0:
        index += len(group.members)
    return group.members.get(index, Unknown(Cause.TENSOR)) if isinstance(index, Hashable) else Unknown(Cause.TENSOR)


def is_key(index: Value) -> bool:
    return isinstance(index, Constant) and isinstance(index.value, Hashable) and not isinstance(index.value, slice)
