"""Follows a step from layer to layer, forward and backward, and notes the most that each has allocated."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint

from memest.from_torch.module.outputs import named_tensors
from memest.from_torch.real_gpu import Peaks
from memest.measure.request import Place


class Probe:
    """Holds no tensor and no autograd node, so it changes no lifetime."""

    def __init__(self, read: Callable[[], Peaks]) -> None:
        self.place = self.fullest = Place(None, "setup")
        self.allocated = self.reserved = 0
        self.by_place: dict[Place, int] = {}
        self._read = read

    def enter(self, layer: int | str | None, phase: str) -> None:
        allocated, reserved, requests = self._read()
        self.reserved = max(self.reserved, reserved)
        if requests:
            self.by_place[self.place] = max(self.by_place.get(self.place, 0), allocated)
        if allocated > self.allocated:
            self.allocated, self.fullest = allocated, self.place
        self.place = Place(layer, phase)

    @contextmanager
    def running(self, layer: int | str) -> Iterator[None]:
        """After a failure the probe stays where it happened."""
        outer = self.place
        self.enter(layer, outer.phase)
        try:
            yield
        except Exception as error:
            if type(error).__module__ == torch.utils.checkpoint.__name__:  # how a recomputation stops early
                self.enter(*outer)
            raise
        self.enter(*outer)

    def claim(self, results: object) -> None:
        """The autograd nodes behind these tensors that have no layer yet are the running layer's."""
        if self.place.phase != "forward":
            return
        pending: list[Any] = [tensor.grad_fn for tensor in named_tensors(results).values()]
        while pending:
            node = pending.pop()
            if node is not None and node.next_functions and "memest" not in node.metadata:
                node.metadata["memest"] = True
                node.register_prehook(partial(self._before_backward, self.place.layer))
                pending += [earlier for earlier, _ in node.next_functions]

    def _before_backward(self, layer: int | str | None, _: object) -> None:
        if self.place != (layer, "backward"):
            self.enter(layer, "backward")
