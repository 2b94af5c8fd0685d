"""Values for a pass: the file's weights where it has them, and harmless made-up ones where it doesn't."""

from __future__ import annotations

from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memest.errors import MeasureError
from memest.from_onnx.graph import Node, is_float
from memest.from_onnx.layers import Layer, Network
from memest.measure.ops import OPERATORS, Call
from memest.measure.ops.registry import torch_dtype
from memest.notes import Note, Setting

CPU = torch.device("cpu")
_MOST_DRAWN = 65_521  # a billion random numbers take half a minute, so they repeat. A prime keeps the rows different.
USE_OWN_MODULE = Note("Measure your own module with {}", Setting("module", "package.module:factory"))


class Values:
    def __init__(self, network: Network, dtypes: dict[str, str]) -> None:
        self._network, self._dtypes = network, dtypes

    def stored(self, name: str, device: torch.device = CPU) -> Tensor:
        """A tensor that no layer makes. Nothing but the result is ever allocated on the device."""
        tensor, store = self._network.tensors[name], self._network.graph.stored
        dtype = torch_dtype(tensor.dtype, self._dtypes)
        if (value := tensor.value) is None and tensor.origin == "computed":
            return self._evaluate(self._makers[tensor.name])[tensor.name].contiguous().to(device, copy=True)
        if value is None and store:
            value = store.read(tensor.name)
        if value is None:
            trained = self._network.roles.get(name) == "parameter"
            return fill(torch.empty(tensor.shape, dtype=dtype, device=device), trained)
        return _from_numpy(value, dtype).to(device)

    def input(self, name: str, device: torch.device) -> Tensor:
        """Noise, or for integers index 0, which every table has. A mask is that of a padded batch."""
        tensor = self._network.tensors[name]
        dtype = torch_dtype(tensor.dtype, self._dtypes)
        if tensor.value is not None:
            return _from_numpy(tensor.value, dtype).to(device)
        x = torch.zeros(tensor.shape, dtype=dtype, device=device)
        if "mask" in name.lower() and x.dim():
            x[..., : max(1, x.shape[-1] - 1)] = 1
            return x.logical_not_() if "padding" in name.lower() else x
        if "position" in name.lower() and x.dim() and not is_float(tensor.dtype):
            return x.copy_(torch.arange(x.shape[-1]).expand_as(x))
        return x.normal_() if is_float(tensor.dtype) else x

    @cached_property
    def _makers(self) -> dict[str, Node]:
        return {name: node for node in self._network.graph.nodes for name in node.outputs}

    def _evaluate(self, node: Node) -> dict[str, Tensor]:
        if node.op not in OPERATORS:
            raise unsupported([node.op])
        layer = Layer(node.name, node.op, node.inputs, node.outputs, node.attributes)
        return OPERATORS[node.op].run(Call(layer, self._network, CPU, self._dtypes), self.stored)


def fill(tensor: Tensor, trained: bool) -> Tensor:
    """Weights keep the activations' scale, buffers are valid as variances and divisors, and integers as indices."""
    if not tensor.is_floating_point():
        return tensor.fill_(tensor.dtype == torch.bool)
    fan_in = prod(tensor.shape[1:]) if tensor.dim() > 1 else tensor.numel()
    if trained and tensor.numel() > _MOST_DRAWN and tensor.is_contiguous():
        drawn = torch.randn(_MOST_DRAWN, device=tensor.device).mul_(fan_in**-0.5).to(tensor.dtype)
        for part in torch.split(tensor.view(-1), _MOST_DRAWN):
            part.copy_(drawn[: len(part)])
        return tensor
    return tensor.normal_(std=max(fan_in, 1) ** -0.5) if trained else tensor.uniform_(0.5, 1)


def unsupported(ops: list[str]) -> MeasureError:
    facts = ", ".join(ops), USE_OWN_MODULE, Setting("runtime", "onnxruntime")
    return MeasureError(Note("memest can't run {} in torch. {}, or the file itself with {}.", *facts))


def _from_numpy(value: Any, dtype: torch.dtype) -> Tensor:
    array = np.array(value, None if value.dtype.isbuiltin == 1 else np.float32)  # torch doesn't know ml_dtypes
    tensor = torch.from_numpy(array)
    if dtype.is_floating_point and tensor.dtype != dtype and tensor.is_floating_point():
        limits = torch.finfo(dtype)  # a mask's lowest number stays finite, as it is in a half-precision model
        tensor = torch.where(tensor.isinf(), tensor, tensor.double().clamp(limits.min, limits.max))
    return tensor.to(dtype)
