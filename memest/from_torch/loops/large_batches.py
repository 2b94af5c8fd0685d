"""Makes a large batch from a few of its samples. Only its shapes matter, and a search tries batches of gigabytes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

import torch

from memest.from_torch.gpu.private import collate, default_collate_fn_map
from memest.from_torch.gpu.values.storages import untouched_zeros
from memest.from_torch.loops.sources import sizes_in

_LARGE = 1 << 22  # elements in a batch


class FewSamples:
    """Stands for a data set whose samples all have one shape, as they must for the default collation."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        samples = self._read(indices[:1])
        enough = _LARGE // max(1, sum(sizes_in(samples[0]))) + 1
        samples += self._read(indices[1:enough])
        return list(islice(cycle(samples), len(indices))) if len(indices) > enough else samples

    def _read(self, indices: Sequence[Any]) -> list[Any]:
        if indices and getattr(self._dataset, "__getitems__", None):
            return list(self._dataset.__getitems__(indices))
        return [self._dataset[index] for index in indices]


def collate_without_copying(samples: list[Any]) -> Any:
    return collate(samples, collate_fn_map={**default_collate_fn_map, torch.Tensor: _stack})


def _stack(tensors: list[torch.Tensor], **_: Any) -> Any:
    first = tensors[0]
    is_plain = type(first) is torch.Tensor and first.is_cpu and first.layout == torch.strided
    # Integers, such as the classes in a mask, may decide a size, so they are kept up to a higher limit.
    is_large = len(tensors) * first.numel() > (_LARGE if first.is_floating_point() else 4 * _LARGE)
    if not (is_plain and is_large and all(each.shape == first.shape for each in tensors)):
        return torch.stack(tensors)
    shape = (len(tensors), *first.shape)
    return untouched_zeros((len(tensors) * first.numel(),), (1,), first.dtype).view(shape)
