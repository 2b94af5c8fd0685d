"""Scratch memory of batch norm, as recorded on an H100 with torch 2.11 and cuDNN 9.19.

"stat" is an fp32 vector with a value per channel. The output and dx keep the input's layout. cuDNN's reserve was empty
in every recorded case, so only the input and two stats are saved.

Forward: y, two stats (cuDNN makes none in eval mode), the scratch in order, the scratch freed in reverse.

Backward, channels first or cuDNN in training: dx, dw, db, the scratch, the scratch freed.

Backward otherwise (channels last, rank 2, or 1x1 images): two stats (three after a cuDNN forward in eval mode), dw, db,
the scratch, the scratch freed in reverse, dx, the stats freed in reverse.
"""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class BatchNorm:
    shape: tuple[int, ...]  # batch, channels, ...
    dtype: str
    weight_dtype: str | None = "float32"  # None without weight and bias
    channels_last: bool = False
    training: bool = True

    @property
    def channels(self) -> int:
        return self.shape[1]

    @property
    def rows(self) -> int:
        return self.shape[0] * math.prod(self.shape[2:])


def uses_cudnn_batch_norm(norm: BatchNorm) -> bool:
    return len(norm.shape) >= 3 and norm.dtype != "bfloat16" and norm.weight_dtype == "float32"


def batch_norm_forward_scratch(norm: BatchNorm) -> tuple[int, ...]:
    if not norm.training:
        return ()
    if uses_cudnn_batch_norm(norm):
        return _cudnn_partial_sums(norm, 64 if norm.dtype == "float32" else 160, tile_bytes=516, header=1072)
    if norm.channels_last and len(norm.shape) == 5 and norm.rows > norm.shape[0]:
        # No kernel takes this layout, so var_mean runs, on an fp32 copy of bf16. Its own scratch is not modelled.
        return (4 * math.prod(norm.shape),) if norm.dtype == "bfloat16" else ()
    return _native_partial_sums(norm, values=4)


def batch_norm_backward_scratch(norm: BatchNorm) -> tuple[int, ...]:
    if norm.training and uses_cudnn_batch_norm(norm):
        return _cudnn_partial_sums(norm, 96, tile_bytes=512, header=1056)
    return _native_partial_sums(norm, values=2)


def _cudnn_partial_sums(norm: BatchNorm, tile_rows: int, tile_bytes: int, header: int) -> tuple[int, ...]:
    if not norm.channels_last:
        return ()
    return (header + math.ceil(norm.channels / 64) * (4 + tile_bytes * math.ceil(norm.rows / tile_rows)),)


def _native_partial_sums(norm: BatchNorm, values: int) -> tuple[int, ...]:
    """Staging buffer and semaphores of the channels-last kernels (flexible_launch_configs in Normalization.cuh)."""
    if not norm.channels_last and norm.rows > norm.shape[0]:
        return ()
    widest = _power_of_two_within(norm.channels)
    height = min(_power_of_two_within(math.ceil(norm.rows / 16)), 512 // min(widest, 32))
    blocks = min(math.ceil(norm.rows / (16 * height)), 128)
    if blocks < 8:
        return ()
    return 4 * values * norm.channels * blocks, 4 * math.ceil(norm.channels / min(widest, 512 // height))


def _power_of_two_within(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)
