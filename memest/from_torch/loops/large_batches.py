"""Makes a large batch from a few of its samples, since a search tries batches of gigabytes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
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


class FewIndices:
    """Does the same for a loader whose worker or collation must get the data set and the samples as they are."""

    def __init__(self, batches: Any, batch_size: int, elements: int, rest: int) -> None:
        """`elements` are those of a full batch, and `rest` is the length of a last one that is not full."""
        self._batches, self._batch_size = batches, batch_size
        enough = _ELEMENTS_LOADED * batch_size // max(1, elements) + 1
        self._loaded = min(batch_size, enough + (enough == rest))

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Sequence[Any]]:
        return (each[: self._loaded] if len(each) == self._batch_size else each for each in self._batches)

    def filling(self, collation: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
        return partial(_collate_repeated, collation, self._loaded, self._batch_size)


def _collate_repeated(collation: Callable[[list[Any]], Any], loaded: int, batch_size: int, samples: Any) -> Any:
    return collation(list(islice(cycle(samples), batch_size)) if len(samples) == loaded else samples)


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
