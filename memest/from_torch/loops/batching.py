"""What a DataLoader's settings say about its batches."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, TensorDataset, default_collate

from memest.from_torch.loops.large_batches import read_samples
from memest.from_torch.loops.sizes import sizes_in
from memest.from_torch.loops.sources import length_of

_STACKING = (default_collate, torch.stack, np.stack)
_SAMPLES_COMPARED = 16


def length_of_a_pass(loader: DataLoader[Any]) -> int | None:
    """A subclass may have a length of its own, and yet an iterator that goes on."""
    with suppress(TypeError, NotImplementedError):
        return DataLoader.__len__(loader)
    return None


def is_batched_plainly(loader: DataLoader[Any]) -> bool:
    return not isinstance(loader.dataset, IterableDataset) and type(loader.batch_sampler) is BatchSampler


def stacks_samples(loader: DataLoader[Any]) -> bool:
    """The default collation only stacks samples of one shape, so all full batches are alike."""
    return is_batched_plainly(loader) and loader.collate_fn is default_collate


def cannot_differ(loader: DataLoader[Any]) -> bool:
    """Whether its samples are stacked with others, or are the rows of arrays."""
    has_rows = isinstance(loader.dataset, TensorDataset | torch.Tensor | np.ndarray | range)
    return loader.collate_fn in _STACKING and (has_rows or (loader.batch_size or 0) > 1)


def spread_over(dataset: Any) -> set[int]:
    """The indices of some samples from all over a data set, with the first of each part of a ConcatDataset."""
    starts = getattr(dataset, "cumulative_sizes", [])[:-1][:_SAMPLES_COMPARED]
    return {*starts, *np.linspace(0, len(dataset) - 1, _SAMPLES_COMPARED, dtype=int).tolist()}


def rest_of(loader: DataLoader[Any]) -> int:
    """The number of samples in a last batch that is not full."""
    if not (is_batched_plainly(loader) and loader.batch_size) or loader.drop_last:
        return 0
    return (length_of(loader.sampler) or 0) % loader.batch_size


def pads(loader: DataLoader[Any]) -> bool:
    """Whether the collation takes samples of different shapes. One that refuses them shows that the data has none."""
    if isinstance(loader.dataset, IterableDataset) or not loader.batch_sampler or loader.collate_fn is default_collate:
        return False
    try:
        first, second = read_samples(loader.dataset, list(next(iter(loader.batch_sampler)))[:1] * 2)
        shorter = _shortened(second)
        loader.collate_fn([first, shorter])
    except Exception:
        return False
    return sizes_in(shorter) != sizes_in(first)


def _shortened(sample: Any) -> Any:
    if isinstance(sample, torch.Tensor | np.ndarray):
        return sample[..., 1:] if sample.ndim and sample.shape[-1] > 2 else sample
    if isinstance(sample, str) or (isinstance(sample, list) and sample and isinstance(sample[0], int | float)):
        return sample[1:]
    if isinstance(sample, Mapping):
        return {key: _shortened(value) for key, value in sample.items()}
    return tuple(map(_shortened, sample)) if isinstance(sample, tuple | list) else sample
