"""A network on the device: its weights, and its forward pass with or without checkpointing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby

from memest.from_onnx.graph import RECURRENT, byte_size, is_float
from memest.from_onnx.layers import Network
from memest.from_onnx.layers.bodies import idle_sizes
from memest.from_onnx.layers.selection import frozen_parameters
from memest.from_onnx.pytorch.autograd import require_grad
from memest.from_onnx.pytorch.device import Device, Node, Tensor
from memest.from_onnx.pytorch.ops import RULES, Call
from memest.from_onnx.pytorch.ops.fallback import FALLBACK
from memest.kernels.layout import dense, formatted, size_of
from memest.notes import deciding

Variables = dict[str, Tensor]


class PlacedNetwork:
    def __init__(self, network: Network, device: Device, dtypes: dict[str, str]) -> None:
        self.network, self.device = network, device
        self.resident: Variables = {}
        self.parameters: list[Node] = []  # those that are trained
        self._dtypes = dtypes
        self._load()
        if device.options.memory_format == "channels-last":
            self._to_channels_last()
        if device.options.ema and device.training:
            self._copy_weights()

    def forward(self) -> list[Tensor]:
        variables: Variables = {}
        patterns = self.device.options.checkpoint if self.device.training else ()
        layers = self.network.layers
        regions = groupby(range(len(layers)), lambda index: patterns and layers[index].match(patterns))
        for checkpointed, indices in regions:
            if checkpointed:
                self._run_checkpointed(list(indices), variables)
                continue
            for index in indices:
                self._run(index, variables)
        return [variables.get(name) or self.resident[name] for name in self.network.graph.outputs]

    def _place(self, name: str, kind: str) -> Tensor:
        tensor = self.network.tensors[name]
        layout = dense(tensor.shape, self._dtypes.get(tensor.dtype, tensor.dtype))
        on_host = self.network.roles.get(name) == "host"
        self.resident[name] = Tensor(self.device.host, layout) if on_host else self.device.empty(layout, kind)
        return self.resident[name]

    def _load(self) -> None:
        """model.cuda(), then the inputs."""
        network, device = self.network, self.device
        frozen = frozen_parameters(network, device.options.freeze)
        for index, layer in enumerate(network.layers):
            device.layer, tally = index, device.tallies[index]
            names = [
                name for name in dict.fromkeys(layer.inputs) if name in network.roles and name not in self.resident
            ]
            tensors = [self._place(name, "weights") for name in names]
            tally.weights = sum(tensor.storage.buffer.size for tensor in tensors)
            if layer.op in RECURRENT:  # flatten_parameters moves them into one buffer
                flat = device.raw(tally.weights).storage
                for tensor in tensors:
                    tensor.storage = flat
            for name, tensor in zip(names, tensors):
                if device.training and network.roles[name] == "parameter" and name not in frozen:
                    self.parameters.append(require_grad(tensor))
                    tally.gradient += size_of(tensor.layout)
        for index, size in enumerate(idle_sizes(network.graph, self._dtypes)):
            device.keep(f"idle weight {index}", size, "weights")
            device.tallies[0].weights += size
            device.notes.add(
                deciding(
                    "The weights of branches that aren't taken are counted in the first row, as untrained.", "weights"
                )
            )
        for index, weight in enumerate(network.unseen_weights):
            size = byte_size(weight.shape, self._dtypes.get(weight.dtype, weight.dtype))
            device.keep(f"unseen weight {index}", size, "weights")
            device.tallies[0].weights += size
        device.layer = -1
        for name in (*network.graph.inputs, *(network.roles.keys() - self.resident.keys())):
            self._place(name, "inputs")

    def _to_channels_last(self) -> None:
        """Copies each image-shaped weight and input. An input that the network transposes is in that order already."""
        transposed = {layer.inputs[0] for layer in self.network.layers if layer.op == "Transpose"}
        for name, tensor in self.resident.items():
            if len(tensor.shape) not in (4, 5) or tensor.on_host or not is_float(tensor.dtype):
                continue
            if name in self.network.roles or name not in transposed:
                self.device.layer = tensor.storage.layer
                tensor.layout = formatted(tensor.shape, tensor.dtype, channels_last=True)
                tensor.storage = self.device.empty(tensor.layout, tensor.storage.buffer.kind).storage
                if tensor.edge:
                    tensor.edge[0].wanted = (tensor.layout,)

    def _copy_weights(self) -> None:
        """An exponential moving average is a deep copy of the model, which is updated in place."""
        self.device.layer = -1
        storages = dict.fromkeys(tensor.storage for tensor in self.resident.values())
        sizes = [storage.buffer.size for storage in storages if storage.buffer.kind == "weights"]
        for index, size in enumerate([*sizes, *idle_sizes(self.network.graph, self._dtypes)]):
            self.device.keep(f"average {index}", size, "weights")

    def _run(self, index: int, variables: Variables) -> None:
        device, layer = self.device, self.network.layers[index]
        device.layer, recorded = index, len(device.tape)
        inputs = [variables.get(name) or self.resident.get(name) for name in layer.inputs]
        rule = RULES.get(layer.op) or RULES[FALLBACK]
        outputs = rule.apply(Call(layer, self.network, device, self._dtypes), inputs)
        variables.update([(name, y) for name, y in zip(layer.outputs, outputs) if name and y])
        if device.phase == "forward":
            self._count(index, outputs, device.tape[recorded:])
        del inputs, outputs
        for name in self.network.released[index]:
            if name not in self.network.graph.outputs:
                variables.pop(name, None)

    def _count(self, index: int, outputs: Sequence[Tensor | None], nodes: list[Node]) -> None:
        fresh = {y.storage: y for y in outputs if y and y.storage.layer == index and y.storage.buffer.kind != "weights"}
        tally = self.device.tallies[index]
        tally.dtypes, tally.activation = tuple([y.layout.dtype if y else None for y in outputs]), 0
        for storage, y in fresh.items():
            tally.activation += storage.buffer.size
            if y.edge and is_float(y.layout.dtype):
                tally.gradient += size_of(y.layout)
        for node in nodes:
            self.device.count_as_saved(node.saved)

    def _run_checkpointed(self, indices: list[int], variables: Variables) -> None:
        """torch.utils.checkpoint: keep the arguments, save nothing, and run again when backward gets here."""
        device = self.device
        names = (name for index in indices for name in self.network.layers[index].inputs)
        arguments = {name: variables[name] for name in names if name in variables}
        start = len(device.tape)
        device.layer = indices[0]
        device.count_as_saved([x.storage for x in arguments.values()])
        device.discards_saved = True
        for index in indices:
            self._run(index, variables)
        device.discards_saved = False
        nodes = device.tape[start:]
        if saving := [node for node in nodes if node.saves]:
            # The second run stops at the last tensor that backward needs.
            recompute = self._second_run(indices[: indices.index(saving[-1].layer) + 1], arguments, nodes)
            for node in saving:
                node.recompute = recompute

    def _second_run(self, indices: list[int], arguments: Variables, nodes: list[Node]) -> Callable[[], None]:
        device, autocast = self.device, self.device.autocast

        def recompute() -> None:
            if not nodes:
                return
            tape, layer = device.tape, device.layer
            device.tape, device.kind, variables = [], "activations", dict(arguments)
            with device.autocasting(autocast):
                for index in indices:
                    self._run(index, variables)
            for node, again in zip((n for n in nodes if n.saves), (n for n in device.tape if n.saves)):
                node.saved, again.saved = again.saved, []
            for again in device.tape:
                again.discard()
            device.tape, device.layer, device.kind = tape, layer, "gradients"
            nodes.clear()

        return recompute
