"""Tells whether the code gives its data one shape. Data that is too long to read whole then holds nothing larger."""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch

from memest.from_torch.loops.forks import Forks
from memest.from_torch.loops.settings import is_a_setting, is_a_shape_from_settings
from memest.from_torch.loops.stretching import Samples, sides_of, try_stretched
from memest.patching.patches import Patches

_IMAGES_OF_A_SAMPLE = 4  # as a stereo pair with its masks


class _Seen(IntEnum):
    SHAPED = 0  # the elements of the largest stack of samples, or block of tokens
    EMPTY_PADDING = 1
    TRUE_PADDING = 2
    ASPECT_RATIOS = 3  # how many the decoded samples have had
    ROOM = 4  # the elements of an array that was made for the samples to be copied into


class Shaping:
    """Watches how the items are made. `batch_size` is known for those of a DataLoader."""

    def __init__(self, forks: Forks, batch_size: int | None = None) -> None:
        self._forks, self._batch_size, self._are_samples = forks, batch_size, batch_size == 1
        self._seen = memoryview(mmap.mmap(-1, 8 * len(_Seen))).cast("q")  # shared with a DataLoader's worker
        self._aspect_ratios: set[float] = set()
        self._are_settings: dict[int, bool] = {}  # for each number of parts that was stacked
        self._holds: bool | None = None

    def holds(self, largest_part: int, keeps_its_sizes: Callable[[], bool | None]) -> bool:
        """`keeps_its_sizes` loads more items, in a fork, and says whether their sizes are those of the others."""
        if self._holds is None and self._seen[_Seen.ASPECT_RATIOS]:
            most_samples = _IMAGES_OF_A_SAMPLE if self._are_samples else math.inf
            self._holds = try_stretched(self._forks, keeps_its_sizes, most_samples)
        if self._holds is None:
            # Padding that has never added anything may be to the longest sample of a batch.
            may_pad = self._seen[_Seen.EMPTY_PADDING] and not self._seen[_Seen.TRUE_PADDING]
            is_stacked = max(self._seen[_Seen.SHAPED], self._seen[_Seen.ROOM]) >= max(1, largest_part) and not may_pad
            self._holds = is_stacked or self._seen[_Seen.ASPECT_RATIOS] > _IMAGES_OF_A_SAMPLE
        return self._holds

    def watch(self) -> Patches:
        patches = Patches()
        Samples(self._note_sample).install(patches)
        for library in () if self._are_samples else (torch, np):
            patches.wrap(library, "stack", partial(self._shape, self._stacks_a_batch))
        for library, name in () if self._are_samples else product((torch, np), ("zeros", "empty")):
            patches.wrap(library, name, self._make_room)
        for name in ("view", "reshape"):
            patches.wrap(torch.Tensor, name, partial(self._shape, _cuts_tokens_into_rows))
        for library, name in ((torch, "cat"), (np, "concatenate")):
            patches.wrap(library, name, self._join)
        for library in (torch.nn.functional, np):
            patches.wrap(library, "pad", self._pad)
        return patches

    def _stacks_a_batch(self, parts: Any = (), *_: Any) -> bool:
        """The same part several times is one sample, as when a gray image gets three channels.

        So are the frames of a clip, whose number the data sets. The number of a batch's samples is a setting.
        """
        if not isinstance(parts, list | tuple) or len(set(map(id, parts))) < 2:
            return False
        if len(parts) not in self._are_settings:
            self._are_settings[len(parts)] = len(parts) == self._batch_size or is_a_setting(len(parts))
        return self._are_settings[len(parts)]

    def _make_room(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """As `np.zeros((batch_size, length))` does. The latest call decides, since one may match by chance."""
        result = call(*args, **kwargs)
        if result.ndim > 1 and (size := _elements_in(result)) >= self._seen[_Seen.ROOM]:
            self._seen[_Seen.ROOM] = size * is_a_shape_from_settings(result.shape)
        return result

    def _note_sample(self, sample: Any) -> Any:
        sides = sides_of(sample)
        if len(self._aspect_ratios) <= _IMAGES_OF_A_SAMPLE:
            self._aspect_ratios.add(round(sides[0] / sides[-1], 1))
            self._seen[_Seen.ASPECT_RATIOS] = len(self._aspect_ratios)
        return sample

    def _shape(self, sets_it: Callable[..., bool], call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if sets_it(*args):
            self._seen[_Seen.SHAPED] = max(self._seen[_Seen.SHAPED], _elements_in(result))
        return result

    def _pad(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if args and (size := _elements_in(result)):
            self._seen[_Seen.EMPTY_PADDING if size == _elements_in(args[0]) else _Seen.TRUE_PADDING] = True
        return result

    def _join(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if args and isinstance(args[0], list | tuple) and len(args[0]) > 1 and (size := _elements_in(result)):
            self._seen[_Seen.EMPTY_PADDING] |= size in map(_elements_in, args[0])
        return result


def _elements_in(array: Any) -> int:
    """A model's result in a preview has none."""
    if isinstance(array, torch.Tensor):
        return array.numel()
    return array.size if isinstance(array, np.ndarray) else 0


def _cuts_tokens_into_rows(tensor: torch.Tensor, *shape: Any) -> bool:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
    return tensor.dim() == 1 and tensor.dtype in (torch.int32, torch.int64) and len(sizes) == 2 and -1 not in sizes
