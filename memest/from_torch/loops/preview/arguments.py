"""Measures what a model is given in a preview, where it doesn't run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch

from memest.from_torch.gpu.private import tree_leaves
from memest.from_torch.loops.preview.placeholder import PLACEHOLDER
from memest.from_torch.loops.sizes import extremes_in, sizes_in

_NUMBERS = {int, float, bool}


def sizes_of_arguments(arguments: Any, by_values: bool) -> Iterator[float]:
    """`by_values` adds the numbers that the model may take as sizes from its tensors."""
    for each in tree_leaves(arguments, is_leaf=lambda part: bool(_levels_of(part))):
        if levels := _levels_of(each):
            yield from _sizes_of_levels(levels)
        elif each is not PLACEHOLDER:
            yield from sizes_in(each)
        if by_values and isinstance(each, torch.Tensor) and (each.dim() < 2 or not each.is_floating_point()):
            yield from extremes_in(each.cpu())


def _levels_of(value: Any) -> list[Sequence[Any]]:
    """For a list of texts or of tokens, nested to any depth, the sequences at each depth. Anything else has none."""
    levels: list[Sequence[Any]] = []
    parts, types = [value], {type(value)}
    while types <= {list, tuple} and types and type(value) is list:
        levels.append(parts)
        parts = list(chain.from_iterable(parts))
        types = set(map(type, parts))
    if types == {str} and levels:
        return [*levels, parts]
    return levels if types <= _NUMBERS else []


def _sizes_of_levels(levels: list[Sequence[Any]]) -> Iterator[int]:
    """The model may join the sequences of a level, or pad them to the longest."""
    for sequences in levels:
        lengths = list(map(len, sequences))
        yield from (max(lengths) * len(lengths), max(lengths), sum(lengths))
