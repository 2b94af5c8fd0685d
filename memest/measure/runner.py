"""A network's layers as real torch operators."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from memest.from_onnx.graph import RECURRENT
from memest.from_onnx.layers import Layer, Network
from memest.from_onnx.layers.bodies import EARLIER_TRIPS, IF_RESULTS, LOOP_RESULTS
from memest.from_onnx.layers.selection import frozen_parameters
from memest.from_onnx.precision import model_dtypes
from memest.measure.ops import OPERATORS, Call
from memest.measure.ops.normalization import EPSILON
from memest.measure.ops.recurrent import recurrent_module, weight_names, without_weights
from memest.measure.probe import Probe
from memest.measure.values import Values, unsupported
from memest.options import Options

Variables = dict[str, Tensor]


# The layers that stand for control flow, and what the file calls it.
CONTROL_FLOW = {IF_RESULTS: "If", LOOP_RESULTS: "Loop or Scan", EARLIER_TRIPS: "Loop or Scan"}


def check_operators(network: Network) -> None:
    if missing := {layer.op for layer in network.layers} - OPERATORS.keys():
        raise unsupported(sorted({CONTROL_FLOW.get(op, op) for op in missing}))


class Runner(nn.Module):
    """Takes the graph's inputs in order, and returns its outputs."""

    def __init__(self, network: Network, options: Options, device: torch.device, probe: Probe) -> None:
        super().__init__()
        check_operators(network)
        self.weights, self.recurrent = nn.ParameterList(), nn.ModuleList()
        self._network, self._device, self._probe = network, device, probe
        self._dtypes = model_dtypes(options.precision)
        self._values = Values(network, self._dtypes)
        self._frozen = frozen_parameters(network, options.freeze)
        self._resident: Variables = {}
        self._numbers: dict[tuple[object, ...], Tensor] = {}
        self._released = network.released
        self._regions = [layer.match(options.checkpoint) for layer in network.layers]
        self._calls = [self._load(layer) for layer in network.layers]

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        graph = self._network.graph
        variables = dict(zip(graph.inputs, inputs))
        for region, group in groupby(range(len(self._calls)), lambda index: self.training and self._regions[index]):
            indices = list(group)
            if not region:
                self._run(indices, variables)
                continue
            names = list({name: None for i in indices for name in self._calls[i].layer.inputs if name in variables})
            variables |= checkpoint(self._run_on, indices, names, *map(variables.get, names), use_reentrant=False)
            for index in indices:
                self._release(index, variables)
        return [self._fetch(name, variables) for name in graph.outputs]

    def _run_on(self, indices: Sequence[int], names: Sequence[str], *arguments: Tensor) -> Variables:
        variables = dict(zip(names, arguments))
        self._run(indices, variables)
        return variables

    def _run(self, indices: Sequence[int], variables: Variables) -> None:
        for index in indices:
            call = self._calls[index]
            call.training = self.training
            with self._probe.running(index):
                made = OPERATORS[call.layer.op].run(call, lambda name: self._fetch(name, variables))
                self._probe.claim(made)
            variables.update(made)
            del made
            self._release(index, variables)

    def _release(self, index: int, variables: Variables) -> None:
        for name in self._released[index]:
            if name not in self._network.graph.outputs:
                variables.pop(name, None)

    def _fetch(self, name: str, variables: Variables) -> Tensor:
        if name in variables:
            return variables[name]
        if name not in self._resident:  # a host value; each block has 512 bytes, so equal ones share
            value = self._values.stored(name)
            key = (value.dtype, value.shape, *value.flatten().tolist())
            if key not in self._numbers:
                self._numbers[key] = value.to(self._device)
            self._resident[name] = self._numbers[key]
        return self._resident[name]

    def _load(self, layer: Layer) -> Call:
        """Puts the layer's weights on the device."""
        roles, module = self._network.roles, None
        if layer.op in RECURRENT:
            module = recurrent_module(layer, self._values.stored).to(self._device)
            self.recurrent.append(module.requires_grad_(self._frozen.isdisjoint(weight_names(layer))))
            layer = without_weights(layer)
        for position, name in enumerate(layer.inputs):
            if roles.get(name, "host") == "host" or name in self._resident:
                continue
            tensor = self._values.stored(name, self._device)
            if layer.attributes.get("folded") and self._network.tensors[name].name not in self._network.graph.tensors:
                tensor.fill_((1, 0, 0, 1 - EPSILON)[position - 1])
            if roles[name] == "parameter" and tensor.is_floating_point():
                tensor = nn.Parameter(tensor, requires_grad=name not in self._frozen)
                self.weights.append(tensor)
            self._resident[name] = tensor
        return Call(layer, self._network, self._device, self._dtypes, module=module)
