"""Strides against torch's own, over seeded random views."""

import random

import pytest
import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false

from memest.hardware.context import resident_threads
from memest.hardware.select import select_gpu
from memest.kernels import layout
from memest.kernels.reduction import staging_buffers


def random_view(choose, shape):
    order = choose.sample(range(len(shape)), len(shape))
    padded = [shape[axis] + choose.choice((0, 0, 0, 2)) for axis in order]
    whole = torch.empty(padded).permute([order.index(axis) for axis in range(len(shape))])
    return whole[tuple(slice(size) for size in shape)]


def layout_of(x):
    return layout.Layout(tuple(x.shape), x.stride(), "float32")


@pytest.mark.parametrize("seed", range(4))
def test_agrees_with_torch(seed):
    choose = random.Random(seed)
    for _ in range(150):
        shape = tuple(choose.choice((2, 3, 4, 6)) for _ in range(choose.choice((2, 3, 4, 4, 5))))
        x, y = random_view(choose, shape), random_view(choose, shape)[..., : choose.choice((1, 9))]
        ours = layout_of(x)
        assert layout.is_contiguous(ours) == x.is_contiguous()
        assert layout.is_dense(ours) == is_non_overlapping_and_dense_or_false(x)
        assert layout.elementwise(shape, "float32", layout_of(y), ours).strides == (y + x).stride()
        if len(shape) == 4:
            padded = torch.nn.functional.pad(x, (1, 1))  # which follows suggest_memory_format
            assert layout.is_channels_last(ours) == (padded.stride(1) == 1)
        start = choose.randrange(len(shape) - 1)
        merged = x.flatten(start, start + 1)
        viewed = layout.viewed(ours, tuple(merged.shape))
        assert (viewed and viewed.strides) == (merged.stride() if merged.data_ptr() == x.data_ptr() else None)


@pytest.mark.parametrize(
    ("shape", "dtype", "axes", "recorded"),
    [
        ((4096, 768), "float32", (0,), 24 << 20),
        ((6304, 3072), "float32", (0,), 132 << 20),
        ((2048, 2304), "bfloat16", (0,), 36 << 20),
        ((4, 32, 512, 512), "float32", (0, 2, 3), 2176),
        ((4, 3, 512, 512), "float32", (0, 1, 2, 3), 1536),
        ((128, 1000), "float32", (0,), 0),
    ],
)
def test_reductions_take_the_staging_buffer_recorded_on_an_h100(shape, dtype, axes, recorded):
    assert sum(staging_buffers(layout.dense(shape, dtype), axes, resident_threads(select_gpu("h100")))[:1]) == recorded
