"""The operators with which transformers runs a mixture of experts on cards before Ampere."""

from __future__ import annotations

import torch
from torch import Tensor

from memest.from_torch.gpu.record.recorder import Recorder


def substitute_expert_products(recorder: Recorder) -> None:
    recorder.substitutes["transformers::grouped_mm_fallback"] = _product_for_each_expert
    recorder.substitutes["transformers::grouped_mm_fallback_backward"] = _gradients  # only later releases have it


def _product_for_each_expert(tokens: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    """Each expert writes into its slice of the result, so one stands for all."""
    return tokens @ weights[0]


def _gradients(tokens: Tensor, weights: Tensor, offs: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    return gradient @ weights[0].T, torch.zeros_like(weights)
