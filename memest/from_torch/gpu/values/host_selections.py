"""Follows what a mask of stand-ins selects on the CPU. That has no bound, so its use on the GPU is a doubt."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operator_facts import Facts
from memest.from_torch.gpu.tensors import tensors_in
from memest.from_torch.gpu.values.storages import Storages
from memest.units import MIB

UNBOUNDED = (
    "The size of what reaches the GPU at {} follows from a mask that the weights decide, and that was applied on the "
    "CPU. Apply the mask on the GPU, where memest counts the most that it can keep."
)
SELECTING = {"index", "index_select", "masked_select", "nonzero"}
KEEPING = {"_to_copy", "clone", "cat", "stack"}


class HostSelections:
    def __init__(self, guessed: Storages) -> None:
        self._guessed = guessed
        self.selected = Storages()
        self.from_much = Storages()  # those that come from a large tensor, as samples do and a metric's counts don't

    def after_cpu_operator(self, facts: Facts, inputs: Sequence[Tensor], result: Any) -> None:
        selects = facts.name in SELECTING
        follows = (selects or facts.name in KEEPING or torch.Tag.pointwise in facts.func.tags) and any(
            each in self.selected for each in inputs
        )
        if follows or (selects and any(each.dtype == torch.bool and each in self._guessed for each in inputs)):
            is_much = self._takes_from_much(facts, inputs)
            for each in tensors_in(result):
                self.selected.add(each)
                if is_much:
                    self.from_much.add(each)

    def matters_on_the_gpu(self, facts: Facts, inputs: Sequence[Tensor]) -> bool:
        return any(each.is_cpu and each in self.selected for each in inputs) and self._takes_from_much(facts, inputs)

    def _takes_from_much(self, facts: Facts, inputs: Sequence[Tensor]) -> bool:
        is_source_large = facts.name in SELECTING - {"nonzero"} and inputs[0].nbytes >= MIB
        return is_source_large or any(each.is_cpu and each in self.from_much for each in inputs)
