"""The results of `unique` and its kin at their upper bound, for values that depend on the weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operator_facts import Facts
from memest.from_torch.gpu.tensors import CPU
from memest.from_torch.gpu.values.values import Call


def most_distinct(facts: Facts, call: Call, x: Tensor) -> tuple[Any, ...]:
    """Every element differs from every other, as far as the dtype has patterns of bits. Slices and runs can all differ.

    The numbers are counted in int64 and cast afterwards, since bf16 or bool would round most of them to the same one.
    """
    numbers = torch.arange(x.numel(), device=CPU)
    if facts.name in ("_unique", "_unique2") and x.itemsize < 4:
        numbers %= 2 if x.dtype == torch.bool else 256**x.itemsize
    call.args[0] = numbers.view(x.shape)
    distinct, *rest = call.run()
    return distinct.to(x.dtype), *rest
