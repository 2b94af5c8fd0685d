"""Reads only the header of an image whose size has come before, where that size has decided the sample's shape."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from memest.from_torch.loops.sizes import sizes_in
from memest.patching.patches import Patches

SKIMMED = object()  # stands for a sample that has the shape of an earlier one
_REPEATS_TO_TRUST = 64


class _KnownSize(BaseException):
    """It ends the loading of a sample, and the data set's own handlers must not catch it."""


class Headers:
    def __init__(self) -> None:
        self._sizes: dict[Hashable, list[int]] = {}  # of the sample, by the size and mode of its first image
        self._opened: list[tuple[tuple[int, int], str]] = []
        self._repeats, self._decide_the_shape = 0, True

    def skim(self, samples: Iterator[Any]) -> Iterator[Any]:
        """The iterator must go on after an exception, as that of a DataLoader does."""
        while True:
            self._opened = []
            try:
                with Patches() as patches:
                    if "PIL.Image" in sys.modules and self._decide_the_shape:
                        patches.wrap(sys.modules["PIL.Image"], "open", self._open)
                    sample = next(samples)
            except StopIteration:
                return
            except _KnownSize:
                yield SKIMMED
            else:
                self._learn(sizes_in(sample))
                yield sample

    def _open(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        image = original(*args, **kwargs)
        self._opened.append(header := (image.size, image.mode))
        self._decide_the_shape &= not getattr(image, "is_animated", False)
        is_trusted = self._decide_the_shape and self._repeats >= _REPEATS_TO_TRUST
        if is_trusted and len(self._opened) == 1 and header in self._sizes:
            image.close()
            raise _KnownSize
        return image

    def _learn(self, sizes: list[int]) -> None:
        """A sample may open an image and its mask, which has the same size. More of them may be a clip's frames."""
        if len(self._opened) > 2 or len({size for size, _ in self._opened}) != 1:
            self._decide_the_shape = False
        else:
            self._repeats += self._opened[0] in self._sizes
            self._decide_the_shape &= self._sizes.setdefault(self._opened[0], sizes) == sizes
