"""What a DataLoader's settings say about its batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, TensorDataset, default_collate

from memest.from_torch.loops.large_batches import read_samples
from memest.from_torch.loops.sizes import sizes_in
from memest.from_torch.loops.sources import length_of

_STACKING = (default_collate, torch.stack, np.stack)
_SAMPLES_COMPARED = 16
_CUTS = (np.s_[1:], np.s_[..., 1:])  # sequences are padded along their first axis or their last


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


def spread_over(dataset: Any) -> set[int]:
    """The indices of some samples from all over a data set, with the first of each part of a ConcatDataset."""
    starts = getattr(dataset, "cumulative_sizes", [])[:-1][:_SAMPLES_COMPARED]
    return {*starts, *np.linspace(0, len(dataset) - 1, _SAMPLES_COMPARED, dtype=int).tolist()}


def rest_of(loader: DataLoader[Any]) -> int:
    """The number of samples in a last batch that is not full."""
    if not (is_batched_plainly(loader) and loader.batch_size) or loader.drop_last:
        return 0
    return (length_of(loader.sampler) or 0) % loader.batch_size


def refuses_other_shapes(loader: DataLoader[Any]) -> bool | None:
    """Whether a sample of another shape would fail the job, or can't exist. None if the collation doesn't tell."""
    has_rows = isinstance(loader.dataset, TensorDataset | torch.Tensor | np.ndarray | range)
    if loader.collate_fn in _STACKING:
        return True if has_rows or (loader.batch_size or 0) > 1 else None
    if isinstance(loader.dataset, IterableDataset) or not loader.batch_sampler or loader.batch_size == 1:
        return None
    try:
        index = next(iter(next(iter(loader.batch_sampler))))
        if not _collates(loader, index, lambda sample: sample):
            return None
        (sample,) = read_samples(loader.dataset, [index])
    except Exception:  # it may load only in a worker
        return None
    cuts = [cut for cut in _CUTS if sizes_in(_shortened(cut, sample)) != sizes_in(sample)]
    return not any(_collates(loader, index, partial(_shortened, cut)) for cut in cuts) if cuts else None


def _collates(loader: DataLoader[Any], index: Any, change: Callable[[Any], Any]) -> bool:
    first, second = read_samples(loader.dataset, [index, index])
    try:
        loader.collate_fn([first, change(second)])
    except Exception:
        return False
    return True


def _shortened(cut: Any, sample: Any) -> Any:
    if isinstance(sample, torch.Tensor | np.ndarray):
        return sample[cut] if sample.ndim and math.prod(sample[cut].shape) > 1 else sample
    if isinstance(sample, str) or (isinstance(sample, list) and sample and isinstance(sample[0], int | float)):
        return sample[1:]
    if isinstance(sample, Mapping):
        return {key: _shortened(cut, value) for key, value in sample.items()}
    return tuple(_shortened(cut, each) for each in sample) if isinstance(sample, tuple | list) else sample
