"""Losses, and the labels that go into them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operators.choices.registry import Original, Target, choice
from memest.from_torch.gpu.spare_key import is_plain_autograd

aten = torch.ops.aten


@choice("binary_cross_entropy_with_logits")
def binary_cross_entropy(target: Target, original: Original, logits: Tensor, labels: Tensor, *rest: Any) -> Any:
    if labels.requires_grad or not (logits.requires_grad and torch.is_grad_enabled()) or not is_plain_autograd(logits):
        return original(logits, labels, *rest)
    return _BinaryCrossEntropy.apply(original, logits, labels, *rest)


class _BinaryCrossEntropy(torch.autograd.Function):
    """PyTorch's derivative works in place, except under a dispatch mode, where it makes up to six such tensors."""

    @staticmethod
    def forward(ctx: Any, original: Original, logits: Tensor, labels: Tensor, *rest: Any) -> Any:
        weight, positive_weight = (*rest, None, None)[:2]
        ctx.save_for_backward(logits, labels, weight, positive_weight)
        return original(logits, labels, *rest)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        logits, labels, _weight, positive_weight = ctx.saved_tensors
        if torch.is_grad_enabled():
            gradient = (logits.sigmoid() - labels) * gradients[0]
        elif positive_weight is None:
            gradient = logits.sigmoid()
        else:
            weighted = positive_weight * labels
            gradient = (weighted + 1).mul_(logits.sigmoid())
        return None, gradient, *[None] * (len(ctx.needs_input_grad) - 2)


@choice("ctc_loss.Tensor", "ctc_loss.IntList")
def ctc_loss(
    target: Target,
    original: Original,
    log_probabilities: Tensor,
    labels: Tensor,
    input_lengths: Tensor | list[int],
    label_lengths: Tensor | list[int],
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Any:
    """The lengths are read on the host. cuDNN's kernel, which few calls qualify for, is counted as PyTorch's."""
    lengths = [
        each.cpu().flatten().tolist() if isinstance(each, Tensor) else each for each in (input_lengths, label_lengths)
    ]
    is_batched = log_probabilities.dim() == 3
    scores = log_probabilities if is_batched else log_probabilities.unsqueeze(1)
    losses = aten._ctc_loss(scores, labels.to(scores.device), *lengths, blank, zero_infinity)[0]
    return losses.sum() if reduction else losses if is_batched else losses.squeeze(0)


@choice("one_hot")
def one_hot(target: Target, original: Original, labels: Tensor, classes: int = -1) -> Any:
    """Under a dispatch mode PyTorch compares with a range and casts, which makes a second tensor of this size."""
    if classes == -1 or labels.dtype != torch.int64:
        return original(labels, classes)
    return labels.new_zeros((*labels.shape, classes)).scatter_(-1, labels.unsqueeze(-1), 1)
