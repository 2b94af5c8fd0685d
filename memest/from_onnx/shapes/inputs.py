"""Gives each input one concrete shape, from the options and from what the file declares."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from memest.errors import ModelError, ShapeError
from memest.from_onnx.graph import Declared, Shape, is_float
from memest.from_onnx.reading.facts import Fact, is_small, known, text
from memest.from_onnx.reading.limits import MAX_RANK, MAX_SIZE
from memest.from_onnx.shapes.batch_axes import Dim, declared_batch
from memest.from_onnx.shapes.cache_lengths import derive_lengths
from memest.from_onnx.shapes.rules import resized
from memest.notes import N, Note, Setting, Text, deciding, joined
from memest.options import Options

_DERIVED = re.compile(r"(?i)past|total|\+")  # lengths that follow from the others
_PAST = re.compile(r"(?i)past|cache")
_INPUTS, _VALUES = Setting("inputs"), Setting("values")


class Feed(NamedTuple):
    shapes: dict[str, Shape]
    batch: int
    stated_batch: int | None  # of the --input shapes, before --batch
    symbols: dict[str, int]
    assumptions: list[Text]


def given_shapes(inputs: Sequence[Declared], options: Options) -> dict[str, Shape]:
    """Shapes by position go, in order, to the inputs that no name has claimed."""
    names = [each.name for each in inputs]
    given = {_input_name(key, inputs, "inputs"): shape for key, shape in options.inputs.items() if isinstance(key, str)}
    positions = sorted(key for key in options.inputs if isinstance(key, int))
    if positions and (len(options.inputs) > len(names) or not 0 <= positions[0] <= positions[-1] < len(names)):
        raise ShapeError(Note("There are more {} shapes than inputs. The model has {}.", _INPUTS, describe(inputs)))
    free = [name for name in names if name not in given]
    collide = any(names[position] in given for position in positions)
    for order, position in enumerate(positions):
        given[free[order] if collide else names[position]] = options.inputs[position]
    return {name: tuple(map(int, shape)) for name, shape in given.items()}


def _input_name(name: str, inputs: Sequence[Declared], option: str) -> str:
    if all(each.name != name for each in inputs):
        unknown = "{} names '{}', but the model has no such input. It has {}."
        raise ShapeError(Note(unknown, Setting(option), name, describe(inputs)))
    return name


def input_setting(name: str, shape: str) -> Setting:
    return Setting("inputs", f"{name}:{shape}")


def describe(inputs: Sequence[Declared]) -> str:
    shown = [
        f"'{each.name}' of {'any shape' if each.dims is None else f'shape {text(each.dims)}'}" for each in inputs[:8]
    ]
    return ", ".join(shown) + (f" and {len(inputs) - 8} more" if len(inputs) > 8 else "") or "no inputs"


def resolve(
    inputs: Sequence[Declared], axes: Mapping[str, int | None], options: Options, open_size: int | None = None
) -> Feed:
    """`open_size` stands in for every size that neither the file nor the options give."""
    given = given_shapes(inputs, options)
    for name in options.values:
        _input_name(name, inputs, "values")
    for name, size in options.dims.items():
        _check_size(size, Setting("dims", {name: size}), may_be_empty=bool(_PAST.search(name)))
    for name, shape in options.shapes.items():
        for size in shape:
            _check_size(size, Setting("shapes", {name: shape}))
    symbols, batches = dict(options.dims), {}
    for each in inputs:
        if not each.dtype:
            raise ModelError(f"The input '{each.name}' is not a tensor. Export the model with tensors as inputs.")
        axis = axes[each.name]
        if each.name in given:
            _check_given(each, given[each.name], axis)
            _bind(each, given[each.name], axis, symbols, options)
            if axis is not None and given[each.name]:
                batches[input_setting(each.name, text(given[each.name]))] = given[each.name][axis]
        if axis is not None and each.dims and (symbol := each.dims[axis]) in options.dims:
            batches[Setting("dims", {symbol: options.dims[str(symbol)]})] = options.dims[str(symbol)]
    batch = _batch(inputs, axes, batches, options.batch)
    for each in inputs:
        if (axis := axes[each.name]) is not None and each.dims and isinstance(symbol := each.dims[axis], str):
            symbols[symbol] = batch
    if open_size:
        named = (dim for each in inputs for dim in each.dims or () if isinstance(dim, str))
        symbols = {dim: open_size for dim in named if not _DERIVED.search(dim)} | symbols
    assumptions = derive_lengths(inputs, symbols)
    shapes = {}
    for each in inputs:
        dims = given.get(each.name, each.dims)
        if each.name not in given and (twin := _twin(each, inputs, given, axes[each.name])):
            dims = given[twin]
            cure = input_setting(each.name, "SHAPE")
            assumptions.append(
                deciding(Note("'{}' is given the shape of '{}'. {} sets another.", each.name, twin, cure), "inputs")
            )
        if each.name in options.values and each.name not in given and _is_open(each.dims, symbols):
            dims = np.shape(options.values[each.name]) or (1,) * len(each.dims or ())
        if each.name not in given and 0 in (dims or ()):
            assumptions.append(
                deciding(
                    Note("A cache or list that the file declares as empty stays so. {} gives it a size.", _INPUTS),
                    "inputs",
                )
            )
        if open_size and dims:
            dims = tuple(open_size if dim is None else dim for dim in dims)
        shapes[each.name] = _filled(each, dims, axes[each.name], batch, symbols, inputs)
    return Feed(shapes, batch, next(iter(batches.values()), None), symbols, list(dict.fromkeys(assumptions)))


def with_empty_caches(
    inputs: Sequence[Declared], axes: Mapping[str, int | None], caches: Container[str]
) -> tuple[Declared, ...]:
    """Some converters store a free size as 0. It means 0 only in a cache, or in an unused list of options."""

    def settled(each: Declared) -> Declared:
        is_empty_list = each.dims == (None,) and not inputs[0].zeros
        if not each.dims or not (is_empty_list or each.name in caches or _PAST.search(each.name)):
            return each
        empty = set(each.zeros) - {axes[each.name]}
        return replace(each, dims=tuple(0 if axis in empty else dim for axis, dim in enumerate(each.dims)))

    return tuple(map(settled, inputs))


def _twin(each: Declared, inputs: Sequence[Declared], given: Mapping[str, Shape], axis: int | None) -> str | None:
    """An input that is declared just like this one, as a mask is like its tokens, and was given other sizes."""
    for other in inputs:
        if other.name in given and other.dims == each.dims and each.dims:
            sizes = enumerate(zip(each.dims, given[other.name]))
            if any(at != axis and not isinstance(dim, str) and dim != size for at, (dim, size) in sizes):
                return other.name
    return None


def _is_open(dims: Sequence[Dim] | None, symbols: Mapping[str, int]) -> bool:
    return dims is None or any(not isinstance(dim, int) and dim not in symbols for dim in dims)


def _check_size(size: int, where: Setting, may_be_empty: bool = False) -> None:
    if size < (0 if may_be_empty else 1):
        raise ShapeError(
            Note("{} has a size of {}. Give sizes of 1 or more. Only a key/value cache may be empty.", where, size)
        )
    if size > MAX_SIZE:
        raise ShapeError(Note("{} has a size past 2^63, the most that ONNX can hold. Give a smaller one.", where))


def _check_given(each: Declared, shape: Shape, batch_axis: int | None) -> None:
    dims, setting = each.dims, input_setting(each.name, text(shape))
    if len(shape) > MAX_RANK:
        raise ShapeError(f"The shape for '{each.name}' has more than {MAX_RANK} axes, which is memest's limit.")
    if dims is not None and len(shape) != len(dims):
        lacks_batch = batch_axis == 0 and len(shape) == len(dims) - 1
        cause = f"The input '{each.name}' has {len(dims)} axes, {text(dims)}, but {text(shape)} has {len(shape)}."
        if lacks_batch:
            raise ShapeError(Note("{} Put the batch first: {}.", cause, Setting("inputs", text((1, *shape)))))
        raise ShapeError(f"{cause} Give {len(dims)} sizes.")
    for axis, size in enumerate(shape):
        dim = dims[axis] if dims else None
        is_past = axis != batch_axis and not isinstance(dim, int) and bool(_PAST.search(f"{each.name} {dim}"))
        _check_size(size, setting, may_be_empty=is_past or dim == 0)
    if not dims or len(dims) < 3 or batch_axis != 0:
        return
    first, last = (shape[0], shape[-1], *shape[1:-1]), (shape[0], *shape[2:], shape[1])
    for axis, wanted, where, other in ((1, first, "first", "last"), (-1, last, "last", "first")):
        channels = dims[axis]
        if isinstance(channels, int) and shape[axis] != channels == wanted[axis] and channels <= min(shape[1:]):
            takes = f"The input '{each.name}' takes its channels {where}, as {text(dims)}"
            cure = Setting("inputs", text(wanted))
            raise ShapeError(Note("{}, but {} has them {}. Give {}.", takes, text(shape), other, cure))


def _bind(each: Declared, shape: Shape, batch_axis: int | None, symbols: dict[str, int], options: Options) -> None:
    for axis, (dim, size) in enumerate(zip(each.dims or (), shape)):
        if isinstance(dim, str) and axis != batch_axis:
            if options.dims.get(dim, size) != size:
                both = Setting("dims", {dim: options.dims[dim]}), input_setting(each.name, text(shape))
                raise ShapeError(Note("{} contradicts {}. Drop one of them.", *both))
            symbols.setdefault(dim, size)


def _batch(
    inputs: Sequence[Declared], axes: Mapping[str, int | None], stated: Mapping[Setting, int], override: int | None
) -> int:
    if override is not None:
        _check_size(override, Setting("batch", override))
        if override != 1 and all(axis is None for axis in axes.values()):
            raise ShapeError(
                Note("No input has a batch axis: the model has {}. Leave out {}.", describe(inputs), Setting("batch"))
            )
        return override
    if len(set(stated.values())) > 1:
        raise ShapeError(
            Note("The batch differs between {}. Give every input the same batch.", joined(" and ", stated))
        )
    return next(iter(stated.values()), declared_batch(inputs, axes) or 1)


def _filled(
    each: Declared,
    dims: Sequence[Dim] | None,
    batch_axis: int | None,
    batch: int,
    symbols: Mapping[str, int],
    inputs: Sequence[Declared],
) -> Shape:
    if dims is None:
        missing = "The file gives no shape for the input '{}'. Give one with {}."
        raise ShapeError(Note(missing, each.name, input_setting(each.name, "SHAPE")))
    sizes = [symbols.get(dim, dim) if isinstance(dim, str) else dim for dim in dims]
    if batch_axis is not None and sizes:
        sizes[batch_axis] = batch
    if all(isinstance(size, int) for size in sizes):
        return tuple(size for size in sizes if isinstance(size, int))
    cures = [input_setting(each.name, "x".join(str(size) if isinstance(size, int) else N for size in sizes))]
    if None not in sizes:
        named = (dim for other in inputs for dim in other.dims or () if isinstance(dim, str) and dim not in symbols)
        open_dims = [dim for dim in dict.fromkeys(named) if dim in sizes or not _DERIVED.search(dim)]
        cures.insert(0, Setting("dims", dict.fromkeys(open_dims[:6], N)))
    cause = f"The input '{each.name}' has the shape {text(dims)}, so the file leaves open some of its sizes."
    raise ShapeError(Note("{} Give {}, with a number for each N.", cause, joined(", or ", cures)))


def input_fact(each: Declared, shape: Shape, options: Options) -> Fact:
    if each.name not in options.values:
        return Fact(shape, each.dtype)
    value = np.ravel(options.values[each.name])
    if not is_small(shape, each.dtype):
        raise ShapeError(
            Note("{} is for small inputs, such as a flag or a length. '{}' is {}.", _VALUES, each.name, text(shape))
        )
    if value.size not in (1, prod(shape)):
        raise ShapeError(
            Note("The input '{}' holds {} values, but {} gives {}.", each.name, prod(shape), _VALUES, value.size)
        )
    with np.errstate(invalid="ignore"):
        if not is_float(each.dtype) and np.any(value.astype(each.dtype) != value):
            raise ShapeError(
                Note("The input '{}' is {}, so {} must give a whole number in range.", each.name, each.dtype, _VALUES)
            )
    return known(np.resize(value, shape), each.dtype)


def at_batch(shapes: Mapping[str, Shape], axes: Mapping[str, int | None], batch: int) -> dict[str, Shape]:
    return {
        name: shape if (axis := axes[name]) is None or not shape else resized(shape, axis, batch)
        for name, shape in shapes.items()
    }
