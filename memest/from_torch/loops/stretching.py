"""Tries whether the code gives its samples their shape. In a fork, it gets larger images of another aspect ratio."""

from __future__ import annotations

import math
import mmap
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from memest.from_torch.loops.forks import Forks, abandon
from memest.patching.patches import Patches
from memest.running.child import CAN_FORK

ITEMS_TRIED = 64  # a generator may hand out a sample long after it has loaded it
_SAMPLES_STRETCHED = 12  # so that an image and its masks are stretched alike
_DECODERS = {
    "PIL.Image": ("open",),
    "cv2": ("imread", "imdecode"),
    "numpy": ("load",),
    "torchvision.io": ("decode_image",),
    "torchvision.io.image": ("decode_image",),
}
_MAKERS = {"PIL.Image": ("new", "fromarray")}
_MAX_CHANNELS = 4
_LEAST_ELEMENTS = 1 << 20  # of a stretched sample, since the code may pad small ones to one size


class Samples:
    """Passes each image or array that the code decodes through a function."""

    def __init__(self, change: Callable[[Any], Any]) -> None:
        self._change, self._is_inside, self._decodes = change, False, False

    def install(self, patches: Patches) -> None:
        for functions, decodes in ((_DECODERS, True), (_MAKERS, False)):
            for module in functions.keys() & sys.modules.keys():
                for name in functions[module]:
                    patches.wrap(sys.modules[module], name, partial(self._load, decodes))

    def _load(self, decodes: bool, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """An image that is made after one was decoded is a step of its transforms, and no sample."""
        if self._is_inside or (self._decodes and not decodes):
            return call(*args, **kwargs)
        self._is_inside = True
        try:
            sample = call(*args, **kwargs)
            self._decodes |= decodes
            return self._change(sample) if sides_of(sample) else sample
        finally:
            self._is_inside = False


def sides_of(sample: Any) -> list[int]:
    """The lengths of its axes, but for the channels."""
    return [each for each in _shape_of(sample) if each > _MAX_CHANNELS]


def try_stretched(forks: Forks, keeps_its_sizes: Callable[[], bool | None], most_samples: float) -> bool | None:
    """What the function says of the next items. None if they fail to load, or hold no sample that was stretched.

    An item of over `most_samples` is a sequence, as of a video's frames, and its length may follow the data.
    """
    answer = forks.fork(abandon) if CAN_FORK else b""
    if answer is None:
        forks.answer(partial(_outcome, forks, keeps_its_sizes, most_samples))
    return bool(answer[0]) if answer else None


def _outcome(forks: Forks, keeps_its_sizes: Callable[[], bool | None], most_samples: float) -> bytes:
    loaded = mmap.mmap(-1, 1)  # a DataLoader's worker is a fork, which shares this

    def stretch(sample: Any) -> Any:
        if loaded[0] == _SAMPLES_STRETCHED:
            return sample
        loaded[0] += 1
        return _stretched(sample)

    forks.leave_other_processes()
    Samples(stretch).install(Patches())
    keeps = keeps_its_sizes()
    return b"" if keeps is None or not loaded[0] else bytes([keeps and loaded[0] <= most_samples])


def _shape_of(sample: Any) -> Sequence[int]:
    if isinstance(sample, torch.Tensor | np.ndarray):
        return sample.shape
    return sample.size if hasattr(sample, "getbands") else ()


def _stretched(sample: Any) -> Any:
    """The first side doubles, the second gains a half, and the third a third."""
    sides, shape = sides_of(sample), _shape_of(sample)
    scale = max(1, _LEAST_ELEMENTS / math.prod(sides)) ** (1 / len(sides))
    factors = (scale * (1 + 1 / at) for at in range(1, len(sides) + 1))
    larger = [round(each * next(factors)) if each > _MAX_CHANNELS else each for each in shape]
    if not isinstance(sample, torch.Tensor | np.ndarray):
        return sample.crop((0, 0, *larger))
    whole: Any = sample.new_zeros(larger) if isinstance(sample, torch.Tensor) else np.zeros(larger, sample.dtype)
    if not isinstance(sample, np.memmap):  # it may be larger than the memory
        whole[tuple(map(slice, shape))] = sample
    return whole
