"""The loss of a module's output: its own, or one that suits the output's shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from memest.from_torch.module.outputs import named_tensors
from memest.timeline.step import choose_loss

OWN = "the model's own"

_PASSED_THROUGH = ("View", "Reshape", "Squeeze", "Permute", "Transpose", "Upsample", "Softmax", "ToCopy", "Clone")
_PROJECTIONS = ("Addmm", "Mm", "Convolution", "Linear")
_IGNORED_LABEL = -100


def own_loss(output: Any) -> Tensor | None:
    """An entry named `loss`, or else the sum of the single numbers in the output, as a detector returns them."""
    trained = {name: y for name, y in named_tensors(output).items() if y.requires_grad}
    if "loss" in trained:
        return trained["loss"].mean() if trained["loss"].dim() else trained["loss"]
    named = [y for name, y in trained.items() if "loss" in name.lower() and y.numel() == 1]
    terms = [y for y in trained.values() if y.dim() == 0] or named
    if not terms or (len(terms) < len(trained) and named and all("aux" in name for name in trained if "loss" in name)):
        return None
    return sum(terms[1:], terms[0])


def likely_loss(y: Tensor, input_shape: Sequence[int]) -> str:
    node: Any = y.grad_fn
    while node and any(word in node.name() for word in _PASSED_THROUGH):
        node = node.next_functions[0][0]
    return choose_loss(y.shape, input_shape, bool(node and node.name().startswith(_PROJECTIONS)))


class Loss:
    """`kind` on the first output that has a gradient, plus the mean of any others."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._target: Tensor | None = None  # it stays on the GPU, as the inputs do

    def __call__(self, outputs: list[Tensor]) -> Tensor:
        first, *others = outputs
        if self.kind == "causal-lm":
            return self._causal_lm(first)
        loss = (
            first.mean() if self.kind == "mean" else self._mse(first) if self.kind == "mse" else _cross_entropy(first)
        )
        for y in others:
            loss = loss + y.mean()
        return loss

    def _mse(self, y: Tensor) -> Tensor:
        if self._target is None or self._target.shape != y.shape:
            is_mixed = torch.is_autocast_enabled(y.device.type)
            self._target = torch.zeros_like(y, dtype=torch.float32 if is_mixed else y.dtype)
        return F.mse_loss(y, self._target)

    def _causal_lm(self, logits: Tensor) -> Tensor:
        """As transformers computes it: on fp32 logits, with the labels shifted by one."""
        if self._target is None:
            self._target = torch.zeros(logits.shape[:-1], dtype=torch.int64, device=logits.device)
        logits = logits.float()
        labels = F.pad(self._target, (0, 1), value=_IGNORED_LABEL)[..., 1:].contiguous()
        return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.view(-1))


def _cross_entropy(y: Tensor) -> Tensor:
    """Classes are on the last axis of a sequence, and on axis 1 otherwise."""
    logits = y.flatten(0, 1) if y.dim() == 3 else y if y.dim() > 1 else y.view(1, -1)
    labels = torch.zeros((logits.shape[0], *logits.shape[2:]), dtype=torch.int64, device=y.device)
    return F.cross_entropy(logits, labels)
