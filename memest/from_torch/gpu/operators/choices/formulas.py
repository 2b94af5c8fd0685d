"""Operators and derivatives that a trace would spell out otherwise than the GPU, and with less memory.

PyTorch takes a way without data-dependent sizes under a dispatch mode. And the installed release's formula may be newer
than the one that `--torch-version` asks for. After torch/csrc/autograd/FunctionsManual.cpp and ATen/native.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operators.choices.registry import CHOICES, Original, Target, choice
from memest.from_torch.gpu.operators.layouts import suggested_format
from memest.from_torch.gpu.spare_key import is_plain_autograd

aten = torch.ops.aten


class _WithDerivative(torch.autograd.Function):
    """`compute` returns the result and what to save. `derive` makes the inputs' gradients from dy and those."""

    @staticmethod
    def forward(
        ctx: Any, compute: Callable[[], Sequence[Tensor]], derive: Callable[..., Sequence[Any]], *inputs: Tensor
    ) -> Tensor:
        result, *saved = compute()
        if result is inputs[0]:
            ctx.mark_dirty(result)
        ctx.save_for_backward(*saved)
        ctx.derive = derive
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        return None, None, *ctx.derive(gradients[0], *ctx.saved_tensors)


def _is_differentiated(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled() and is_plain_autograd(x)


@choice("masked_fill.Tensor")
def masked_fill(target: Target, original: Original, x: Tensor, mask: Tensor, value: Tensor) -> Any:
    """The value's gradient is the sum of a selection, which takes an index for each axis of each true place."""
    if not _is_differentiated(value) or not is_plain_autograd(x):
        return original(x, mask, value)
    needs_dx = x.requires_grad

    def derive(dy: Tensor, mask: Tensor) -> tuple[Tensor | None, Tensor]:
        return dy.masked_fill(mask, 0) if needs_dx else None, dy.masked_select(mask).sum()

    return _WithDerivative.apply(lambda: (original(x, mask, value), mask), derive, x, value)


@choice("masked_fill_.Tensor")
def masked_fill_in_place(target: Target, original: Original, x: Tensor, mask: Tensor, value: Tensor) -> Any:
    def fill(*args: Tensor) -> Tensor:
        original(*args)
        return x

    return masked_fill(target, fill, x, mask, value)


@choice("prod.dim_int")
def product(target: Target, original: Original, x: Tensor, dim: int, *rest: Any, **options: Any) -> Any:
    """The GPU counts the zeros first, even along an axis of length 1, where the trace would pass dy on."""
    if not x.dim() or x.shape[dim] != 1 or not _is_differentiated(x):
        return original(x, dim, *rest, **options)

    def derive(dy: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor]:
        is_zero = x == 0
        _zeros = is_zero.sum(dim, keepdim=True)
        return (dy.reshape(x.shape) * (y.reshape(x.shape) / x),)

    return _WithDerivative.apply(lambda: (y := original(x, dim, *rest, **options), x, y), derive, x)


@choice("linalg_det")
def determinant(target: Target, original: Original, x: Tensor) -> Any:
    """Before torch 2.12, the gradient of a 1×1 matrix solves a system like any other."""
    if target.torch_version >= (2, 12) or x.shape[-2:] != (1, 1) or not _is_differentiated(x):
        return original(x)

    def compute() -> tuple[Tensor, ...]:
        det, factors, pivots = aten._linalg_det(x)
        return det, x, det, factors, pivots

    def derive(dy: Tensor, x: Tensor, det: Tensor, factors: Tensor, pivots: Tensor) -> tuple[Tensor]:
        scales = dy * det.conj()
        diagonal = scales.unsqueeze(-1).diag_embed()
        regular = factors + torch.where(factors[..., 0] == 0, 1.0, 0.0).diag_embed()
        return (torch.linalg.lu_solve(regular, pivots, diagonal),)

    return _WithDerivative.apply(compute, derive, x)


def _max_unpool(axes: int, target: Target, original: Original, x: Tensor, places: Tensor, *rest: Any) -> Any:
    """Before torch 2.14, the gradient gathers from a copy of dy in the format of the indices."""
    if target.torch_version >= (2, 14) or not _is_differentiated(x) or not x.numel():
        return original(x, places, *rest)

    def derive(dy: Tensor, places: Tensor) -> tuple[Tensor]:
        planes = dy.contiguous(memory_format=suggested_format(places)).flatten(-axes)
        return (planes.gather(-1, places.flatten(-axes)).view(places.shape),)

    return _WithDerivative.apply(lambda: (original(x, places, *rest), places), derive, x)


def _quantile(skips_nan: bool, target: Target, original: Original, x: Tensor, q: Any, *rest: Any, **how: Any) -> Any:
    """Before torch 2.14, it holds the sorted values while it looks for NaN. Later it looks first."""
    if target.torch_version < (2, 14) and x.numel():
        dim = rest[0] if rest else None
        ordered = (x.flatten() if dim is None else x.movedim(dim, -1)).sort().values
        (torch.sum if skips_nan else torch.any)(ordered.isnan(), -1)
        del ordered
    return original(x, q, *rest, **how)


CHOICES.update({f"max_unpool{axes}d": partial(_max_unpool, axes) for axes in (2, 3)})
CHOICES.update(dict.fromkeys(("quantile", "quantile.scalar"), partial(_quantile, False)))
CHOICES.update(dict.fromkeys(("nanquantile", "nanquantile.scalar"), partial(_quantile, True)))


@choice("combinations")
def combinations(target: Target, original: Original, x: Tensor, count: int = 2, with_replacement: bool = False) -> Any:
    """Before torch 2.14, it selects each column from a grid of all tuples. The gradient fills such a grid for each."""
    if target.torch_version >= (2, 14) or x.dim() != 1 or count < 1:
        return original(x, count, with_replacement)
    mask = _rising(torch.arange(len(x), device=x.device), count, torch.le if with_replacement else torch.lt)
    return torch.stack([grid.masked_select(mask) for grid in torch.meshgrid([x] * count, indexing="ij")], 1)


def _rising(places: Tensor, count: int, precedes: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    grids = torch.meshgrid([places] * count, indexing="ij")
    mask = places.new_ones(grids[0].shape, dtype=torch.bool)
    for earlier, later in pairwise(grids):
        mask &= precedes(earlier, later)
    return mask
