"""Takes the user's own nn.Module to the real pass, and follows it there."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from memest.errors import MeasureError
from memest.from_torch.gpu.module_calls import ModuleCall
from memest.from_torch.module.step import Listener
from memest.measure.probe import Probe
from memest.measure.values import fill


def saved(module: object) -> bytes:
    """Saves a model by value, because the child can't import a class from a script or a notebook."""
    try:
        import cloudpickle

        torch.save(module, buffer := io.BytesIO(), pickle_module=cloudpickle)
    except Exception as error:
        raise MeasureError(
            f"The model can't be sent to the process that measures it ({error}). "
            'Give a function that builds it, as "package.module:factory".'
        ) from error
    return buffer.getvalue()


def loaded(saved: bytes) -> Any:
    return torch.load(io.BytesIO(saved), map_location="cpu", weights_only=False)


class ProbeListener(Listener):
    """Tells the probe which phase and which module is running, and gives values to weights that have none."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._paths: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()

    def on_model(self, model: nn.Module) -> None:
        _fill_missing_weights(model)
        for path, part in model.named_modules():
            self._paths.setdefault(part, path)  # as in a trace, a module that gets wrapped keeps its first path

    def on_phase(self, phase: str) -> None:
        self._probe.enter(None, phase)

    @contextmanager
    def around_module(self, call: ModuleCall) -> Iterator[None]:
        if (path := self._paths.get(call.module)) is None:
            yield
            return
        self._probe.claim((call.args, call.kwargs))  # what led up to the call is the caller's
        with self._probe.running(path):
            yield
            self._probe.claim(call.output)


def _fill_missing_weights(module: nn.Module) -> None:
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_meta:
            trained = isinstance(tensor, nn.Parameter)
            real = fill(torch.empty_like(tensor, device="cpu"), trained)
            real = nn.Parameter(real, tensor.requires_grad) if trained else real
            torch.utils.swap_tensors(tensor, real)  # type: ignore[no-untyped-call]  # in place, so ties hold
