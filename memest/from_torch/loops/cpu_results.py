"""Results that a loop joins into one tensor or array on the CPU. They may go to the GPU after it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch

from memest.from_torch.loops.dry.variables import Variable
from memest.from_torch.loops.tally import padded

_MAX_BYTES = 1 << 31  # of host memory, for one of them


class CpuResults:
    def __init__(self) -> None:
        self.is_undecided = False  # one got longer for the first time, which a batch may do by chance
        self._shapes: dict[Hashable, tuple[int, ...]] = {}
        self._steps: dict[Hashable, tuple[int, ...] | None] = {}  # what an iteration adds; None if that varies

    def review(self, arrays: Mapping[Hashable, Variable]) -> None:
        shapes = {key: tuple(each.read().shape) for key, each in arrays.items()}
        self.is_undecided = False
        for key in shapes.keys() & self._shapes.keys():
            step = tuple(now - before for now, before in zip(shapes[key], self._shapes[key]))
            is_longer = sum(each > 0 for each in step) == 1 and min(step) >= 0
            self.is_undecided |= is_longer and key not in self._steps
            self._steps[key] = step if is_longer and self._steps.get(key, step) == step else None
        self._shapes = shapes

    def lengthen(self, arrays: Mapping[Hashable, Variable], count: int) -> bool:
        """Returns whether each has its true size now."""
        for key, variable in arrays.items():
            if step := self._steps.get(key):
                array: Any = variable.read()
                self._shapes[key] = shape = tuple(length + count * more for length, more in zip(array.shape, step))
                if np.prod(shape, dtype=float) * array.itemsize > _MAX_BYTES:
                    return False
                widths = [(0, count * more) for more in step]
                variable.write(
                    padded(array, shape) if isinstance(array, torch.Tensor) else np.pad(array, widths, "edge")
                )
        return True
