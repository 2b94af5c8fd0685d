"""Makes a large batch from a few of its samples, since a search tries batches of gigabytes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch

from memest.from_torch.gpu.device.device import active_dispatch
from memest.from_torch.gpu.private import collate, default_collate_fn_map
from memest.from_torch.gpu.values.storages import untouched_zeros
from memest.from_torch.loops.sizes import sizes_in

_ELEMENTS_LOADED = 1 << 22  # for one batch
_ELEMENTS_STACKED = 1 << 26  # a larger batch is filled only if the CPU reads it


class FewSamples:
    """Stands for a data set whose samples all have one shape, as they must for the default collation."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        samples = read_samples(self._dataset, indices[:1])
        enough = _ELEMENTS_LOADED // max(1, sum(sizes_in(samples[0]))) + 1
        samples += read_samples(self._dataset, indices[1:enough])
        return list(islice(cycle(samples), len(indices))) if len(indices) > enough else samples


def read_samples(dataset: Any, indices: Sequence[Any]) -> list[Any]:
    if indices and getattr(dataset, "__getitems__", None):
        return list(dataset.__getitems__(indices))
    return [dataset[index] for index in indices]


def collate_lazily(samples: list[Any]) -> Any:
    return collate(samples, collate_fn_map={**default_collate_fn_map, torch.Tensor: _stack})


def _stack(tensors: list[torch.Tensor], **_: Any) -> Any:
    first, dispatch = tensors[0], active_dispatch()
    is_plain = type(first) is torch.Tensor and first.is_cpu and first.layout == torch.strided
    is_large = len(tensors) * first.numel() > _ELEMENTS_STACKED
    if not (dispatch and is_plain and is_large and all(each.shape == first.shape for each in tensors)):
        return torch.stack(tensors)
    shape = (len(tensors), *first.shape)
    batch = untouched_zeros((len(tensors) * first.numel(),), (1,), first.dtype).view(shape)
    dispatch.host.unfilled.add(batch, partial(torch.stack, tensors))
    return batch
