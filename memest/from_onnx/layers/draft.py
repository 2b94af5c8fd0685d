"""A network that is being rewritten. It knows the layers that make and read each tensor, and keeps their order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import prod
from typing import Any

from memest.from_onnx.graph import Shape, Tensor, is_float
from memest.from_onnx.layers.network import Layer, Network
from memest.notes import Note, deciding


class Draft:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.tensors = network.tensors
        self.roles = network.roles
        self.cast_to_own_dtype: set[str] = set()  # such a cast does nothing in the file, but may in half precision
        self._replaced: dict[Layer, tuple[Layer, ...]] = {}
        self._makers: dict[str, Layer] = {}
        self._readers: dict[str, list[Layer]] = {}
        self._ops: set[str] = set()
        self.commit()

    def commit(self) -> None:
        """Applies the replacements, and drops the layers that no output needs any more."""
        kept: list[Layer] = []
        readers: dict[str, list[Layer]] = defaultdict(list)
        roles, needed = self.roles, set(self.network.graph.outputs) - self.roles.keys()
        for old in reversed(self.network.layers):
            for layer in reversed(self._replaced.get(old, (old,))):
                if not needed.isdisjoint(layer.outputs):
                    kept.append(layer)
                    for name in layer.inputs:
                        readers[name].append(layer)
                        if name and name not in roles:
                            needed.add(name)
        readers.pop("", None)
        self.network.layers = kept[::-1]
        self._replaced, self._readers = {}, dict(readers)
        self._makers = {name: layer for layer in kept for name in layer.outputs}
        self._ops = {layer.op for layer in kept}

    def commit_replacements(self) -> None:
        """A commit, which is skipped if no layer was replaced."""
        if self._replaced:
            self.commit()

    def each(self, *ops: str) -> Iterator[Layer]:
        layers = () if self._ops.isdisjoint(ops) else self.network.layers  # most rewrites find nothing to do
        return (layer for layer in layers if layer.op in ops and layer not in self._replaced)

    def maker(self, name: str, *ops: str) -> Layer | None:
        """The layer that makes this tensor, if it is one of `ops` (or any, with none given)."""
        layer = self._makers.get(name)
        return layer if layer and (not ops or layer.op in ops) else None

    def readers(self, name: str) -> list[Layer]:
        return self._readers.get(name, [])

    def has_side_outputs(self, layer: Layer) -> bool:
        """Whether anything uses an output past the first, which a PyTorch module wouldn't return."""
        return any(self.readers(name) or name in self.network.graph.outputs for name in layer.outputs[1:])

    def next(self, layer: Layer | None, *ops: str) -> Layer | None:
        """The only reader of the layer's output, if it is one of `ops`."""
        if layer is None or layer.outputs[0] in self.network.graph.outputs:
            return None
        readers = self.readers(layer.outputs[0])
        return readers[0] if len(readers) == 1 and readers[0].op in ops else None

    def maker_before(self, name: str, *passed: str) -> Layer | None:
        """The layer that makes this tensor, looking back through any layers of the `passed` operators."""
        layer = self._makers.get(name)
        while layer and layer.op in passed:
            layer = self._makers.get(layer.inputs[0])
        return layer

    def is_activation(self, name: str) -> bool:
        """Whether this is a floating-point tensor that depends on the input."""
        return bool(name) and self.tensors[name].depends_on_input and is_float(self.tensors[name].dtype)

    def shape(self, name: str) -> Shape:
        return self.tensors[name].shape

    def scalar(self, name: str) -> float | None:
        if self.roles.get(name) != "host":
            return None
        value = self.tensors[name].value
        return float(value.item()) if value is not None and value.size == 1 else None

    def integers(self, layer: Layer, attribute: str, position: int) -> tuple[int, ...] | None:
        """A list that older opsets give as an attribute and newer ones as an input."""
        if attribute in layer.attributes:
            return tuple(layer.attributes[attribute])
        if position < len(layer.inputs) and layer.inputs[position]:
            value = self.tensors[layer.inputs[position]].value
            return None if value is None else tuple(value.ravel().tolist())
        return None

    def scaled(self, layer: Layer | None) -> tuple[str, float] | None:
        """The tensor and the factor, if the layer multiplies or divides by a known scalar."""
        if layer is None or layer.op not in ("Mul", "Div"):
            return None
        left, right = layer.inputs
        if factor := self.scalar(right):
            return left, factor if layer.op == "Mul" else 1 / factor
        return (right, factor) if layer.op == "Mul" and (factor := self.scalar(left)) else None

    def per_channel(self, name: str, channels: int) -> bool:
        """Whether this is a stored tensor with one value for each channel, or a reshape of one."""
        return self.stored(name) is not None and prod(self.shape(name)) == channels

    def stored(self, name: str) -> str | None:
        while maker := self.maker(name, "Unsqueeze", "Reshape"):
            name = maker.inputs[0]
        return name if name in self.roles else None

    def add_tensor(self, like: str, suffix: str, shape: Shape | None = None) -> str:
        """Adds a tensor like another and returns its key. Reports show the old name, unless the shape differs."""
        key = f"{like}:{suffix}"
        while key in self.tensors:
            key += "'"
        twin = self.tensors[like]
        self.tensors[key] = twin if shape is None else replace(twin, name=key, shape=shape)
        return key

    def add_weight(self, name: str, shape: Shape, dtype: str, trained: bool) -> str:
        while name in self.tensors:
            name += "'"
        self.tensors[name] = Tensor(name, shape, dtype, "initializer")
        self.roles[name] = "parameter" if trained else "buffer"
        return name

    def give_variable(self, name: str) -> None:
        """Keeps a tensor until the function that makes and reads it returns."""
        for reader in self.readers(name):
            reader.variables += (name,)

    def output_sizes(self, layers: Iterable[Layer]) -> list[int]:
        return [self.tensors[name].bytes for layer in layers for name in layer.outputs[:1] if name in self.tensors]

    def assume(self, template: str, *facts: object, size: int = 0, guess: str = "") -> None:
        """Tells the user what a rewrite assumed, which decides about `size` bytes of the peak.

        `guess` names what the export hides, if that leaves a doubt.
        """
        self.network.assumptions.append(deciding(Note(template, *facts), size=size))
        if guess:
            self.network.guesses.add(guess)

    def replace(self, old: Layer, *new: Layer) -> None:
        self._replaced[old] = new

    def fuse(self, last: Layer, op: str, inputs: tuple[str, ...], **attributes: Any) -> None:
        """Puts one layer in place of the chain that ends at `last`."""
        self.replace(last, replace(last, op=op, inputs=inputs, outputs=last.outputs[:1], attributes=attributes))


def other_input(layer: Layer, known: Layer | str) -> str:
    name = known if isinstance(known, str) else known.outputs[0]
    return layer.inputs[layer.inputs[0] == name]
