"""Fourier transforms through cuFFT, after ATen/native/cuda/SpectralOps.cpp."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import isqrt, prod
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operators.kernel import Kernel
from memest.from_torch.gpu.operators.layouts import dense_like, layout_of
from memest.from_torch.gpu.operators.rules.registry import rule
from memest.from_torch.gpu.tensors import dtype_name
from memest.kernels.layout import dense, is_contiguous, permuted, viewed
from memest.kernels.memory import briefly, holding

# By whether the values are real, and whether the length is a power of two.
_LONGEST_ON_CHIP = {(False, False): 4096, (False, True): 16384, (True, False): 1024, (True, True): 8192}
_MAX_RADIX, _MAX_BLUESTEIN_ON_CHIP = 127, 2048


def _without(factors: Iterable[int], length: int) -> int:
    for factor in factors:
        while length > 1 and length % factor == 0:
            length //= factor
    return length


def _passes(length: int, is_real: bool, rows: int = 1) -> float:
    """cuFFT's workspace for one axis, as a multiple of the whole spectrum. It is closed source, so this is as recorded.

    A short axis with small factors stays on the chip. An even number of real values is half as many complex ones.
    For a large prime factor, Bluestein's method convolves two sequences of twice the length, on the chip if they fit.
    Real rows of an odd length take it in pairs, so without a partner they need twice as much.
    """
    most = _LONGEST_ON_CHIP[is_real, length & (length - 1) == 0]
    if length <= most and _without((2, 3, 5, 7), length) == 1 and length % 343:
        return 0
    has_large_factor = _without(range(2, _MAX_RADIX + 1), length) > 1
    if has_large_factor and length > _MAX_BLUESTEIN_ON_CHIP * (1 + (is_real and length % 2 == 0)):
        return 2.53 * (1 + length * rows % 2) if is_real else 4.03
    if not is_real and (has_large_factor or _without(range(2, isqrt(length) + 1), length) == length):
        return 0
    return 1 if not is_real else 0.5 if length % 2 == 0 else 1 + (length > _LONGEST_ON_CHIP[False, False])


@rule("_fft_r2c", "_fft_c2c", "_fft_c2r")
def fourier_transform(kernel: Kernel, x: Tensor, dims: Sequence[int], *_: Any) -> Any:
    """The other axes are flattened into one batch, which may copy. A transform to real values overwrites its input."""
    if x.dtype == torch.bfloat16:
        raise RuntimeError("Unsupported dtype BFloat16: cuFFT needs float32, float64 or float16")
    y = kernel.run()
    if not dims:
        return y
    batch_axes = sorted((axis for axis in range(x.dim()) if axis not in dims), key=lambda axis: -x.stride()[axis])
    order = (*batch_axes, *dims)
    result = kernel.empty(dense(tuple(y.shape), dtype_name(y.dtype), order[::-1]))
    to_real, is_real = not y.is_complex(), x.is_complex() != y.is_complex()
    source, signal = dense_like(x) if to_real else layout_of(x), y if to_real else x
    batched = viewed(permuted(source, order), (prod(x.shape[at] for at in batch_axes), *(x.shape[at] for at in dims)))
    is_strided = batched is not None and batched.strides[-1] != 1
    length = signal.shape[dims[-1]]
    spectrum = signal.nbytes * (1 + is_real)
    kept = spectrum // length * (length // 2 + 1) if is_real else spectrum  # the other axes see only this half
    others = (_passes(signal.shape[axis], False) * kept for axis in dims[:-1])
    workspace = int(max([_passes(length, is_real, signal.numel() // length) * spectrum, *others]))
    is_half = x.dtype in (torch.float16, torch.complex32)
    if is_half and (is_strided or len(dims) > 1):  # it takes no strides
        workspace += signal.nbytes * (1 + to_real)
    elif is_real and (is_strided or (is_half and batched is not None and not is_contiguous(batched))):
        workspace = max(workspace, signal.nbytes)
    if x.dtype == torch.float16 and y.shape == x.shape:  # half of each row is written, so the result has gaps
        workspace = max(workspace, spectrum + signal.nbytes * is_strided)  # the most recorded; usually it is half
    is_copied = batched is None or any(size > 1 and not step for size, step in zip(batched.shape, batched.strides))
    # A real transform of more than three axes, or of the first two, is done in two steps with a buffer between.
    in_steps = len(dims) > 3 or (is_real and tuple(dims[:2]) == (0, 1))
    with holding(kernel, x.nbytes * to_real, y.nbytes * (in_steps and not to_real)):
        briefly(kernel, x.nbytes * is_copied, workspace)
    return result
