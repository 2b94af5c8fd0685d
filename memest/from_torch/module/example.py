"""The arguments of a module's call, which can be made again at another batch or size."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memest.errors import OptionError, ShapeError
from memest.from_torch.gpu.private import keystr, tree_leaves, tree_map, tree_map_with_path
from memest.from_torch.gpu.values.values import can_carry
from memest.notes import Note, Setting
from memest.options import Options
from memest.options.parsing import parse_inputs

Shape = tuple[int, ...]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_MAX_CHANNELS = 4  # of an image: grey, RGB or RGBA
_INTEGER_NAMES = ("_ids", "labels", "attention_mask")


@dataclass(frozen=True, eq=False)
class Slot:
    """Stands for one tensor among the arguments."""

    name: str
    shape: Shape
    dtype: torch.dtype
    values: Tensor | None = None  # on the CPU: masks, lengths and boxes decide what the model does
    batch_axis: int | None = None
    requires_grad: bool = False


@dataclass(frozen=True)
class Example:
    arguments: Arguments  # with a Slot for each tensor
    lists_samples: bool = False  # the batch is the length of each list, as for torchvision's detectors
    keeps_lengths_on_cpu: bool = False

    @classmethod
    def of(cls, module: nn.Module, inputs: Any) -> Example:
        """From a tensor, a tuple of arguments, a mapping of keywords, or shapes."""
        if inputs is None:
            needs = "An nn.Module needs example inputs: a tensor, a tuple or dict of them, or a shape such as {}."
            raise OptionError(Note(needs, Setting("inputs", "32x3x224x224")))
        inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs  # a tokenizer's output is no plain dict
        inputs = tree_map(lambda each: torch.from_numpy(each.copy()) if _is_array(each) else each, inputs)
        if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(inputs)):
            arguments = _from_shapes(module, inputs)
        elif isinstance(inputs, dict):
            arguments = (), inputs
        else:
            arguments = (inputs,) if isinstance(inputs, Tensor) else tuple(inputs), {}
        first = next(iter((*arguments[0], *arguments[1].values())))
        lists_samples = isinstance(first, list | tuple) and bool(first) and all(map(_is_image, first))
        lead = next(leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor))
        axis = _batch_axis(module, lead)
        batch = None if lists_samples or axis is None else lead.shape[axis]
        slots = tree_map_with_path(lambda path, leaf: _slot(path, leaf, axis or 0, batch), arguments)
        return cls(slots, lists_samples)

    @property
    def slots(self) -> list[Slot]:
        return [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, Slot)]

    @property
    def has_batch(self) -> bool:
        return self.lists_samples or self.slots[0].batch_axis is not None

    def batch(self, options: Options) -> int:
        lead = self.slots[0]
        if self.lists_samples:
            return options.batch or len(next(iter((*self.arguments[0], *self.arguments[1].values()))))
        return 1 if lead.batch_axis is None else self.shape_of(lead, options)[lead.batch_axis]

    def shape_of(self, slot: Slot, options: Options) -> Shape:
        shape = list(options.inputs.get(slot.name, slot.shape))
        if options.batch and slot.batch_axis is not None:
            shape[slot.batch_axis] = options.batch
        return tuple(shape)

    def at_batch(self, options: Options) -> Arguments:
        """The arguments, still as slots."""
        if not self.lists_samples or not options.batch:
            return self.arguments
        given, wanted = self.batch(replace(options, batch=None)), options.batch

        def cycled(item: Any) -> Any:
            is_batch = isinstance(item, list | tuple) and len(item) == given
            return [item[index % given] for index in range(wanted)] if is_batch else item

        return tuple(map(cycled, self.arguments[0])), {name: cycled(x) for name, x in self.arguments[1].items()}

    def make(self, options: Options, dtype: torch.dtype | None) -> Arguments:
        """The arguments on the GPU. Floating-point tensors take `dtype` if it is given."""

        def made(slot: Any) -> Any:
            if not isinstance(slot, Slot):
                return slot
            shape, is_float = self.shape_of(slot, options), slot.dtype.is_floating_point
            kind = dtype if dtype and is_float else slot.dtype
            device = "cpu" if self.keeps_lengths_on_cpu and len(shape) == 1 and not is_float else "cuda"
            if slot.values is not None:
                tensor = _resampled(slot.values, shape).to(kind).to(device, copy=True)
            else:
                tensor = (torch.randn if is_float else torch.ones)(shape, dtype=kind, device=device)
            return tensor.requires_grad_(slot.requires_grad and options.mode != "infer")

        arguments: Arguments = tree_map(made, self.at_batch(options))
        return arguments

    def size(self, options: Options) -> int:
        lead = self.slots[0]
        return max(self.shape_of(lead, options)[axis] for axis in self._size_axes())

    def with_size(self, options: Options, size: int) -> Options:
        """The longest side becomes `size` and the others keep their ratio to it, on every input that shares them."""
        lead, axes, longest = self.slots[0], self._size_axes(), self.size(options)
        old = [self.shape_of(lead, options)[axis] for axis in axes]
        new = [max(1, round(side * size / longest)) for side in old]
        inputs: dict[str | int, Shape] = {}
        for slot in self.slots:
            shape = list(options.inputs.get(slot.name, slot.shape))
            free = [axis for axis in range(len(shape)) if axis != slot.batch_axis]
            for places in (axes, free[-len(axes) :], free[: len(axes)]):
                if set(places) <= set(free) and [shape[axis] for axis in places] == old:
                    shape = [new[places.index(axis)] if axis in places else each for axis, each in enumerate(shape)]
                    break
            inputs[slot.name] = tuple(shape)
        return replace(options, inputs=inputs)

    def _size_axes(self) -> list[int]:
        lead = self.slots[0]
        axes = [axis for axis in range(len(lead.shape)) if axis != lead.batch_axis]
        if not axes:
            raise ShapeError(f"No input has an image side or a length: {lead.name} is {list(lead.shape)}.")
        if len(axes) == 1 or not lead.dtype.is_floating_point:
            return axes[-1:]
        if len(axes) == 2:  # a signal with a few channels, or a sequence of feature vectors
            return axes[1:] if lead.shape[axes[0]] <= _MAX_CHANNELS < lead.shape[axes[1]] else axes[:1]
        sides = axes[:-1] if lead.shape[axes[-1]] <= _MAX_CHANNELS < lead.shape[axes[0]] else axes[1:]
        # A clip's frames are not a side of its images; a cube's depth is.
        return sides[1:] if len(sides) == 3 and lead.shape[sides[0]] != lead.shape[sides[1]] else sides


def _is_array(item: object) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.kind in "fiub"


def _is_image(item: object) -> bool:
    return isinstance(item, Tensor) and item.dim() == 3 and item.shape[0] in (1, 3) and item.is_floating_point()


def _from_shapes(module: nn.Module, inputs: Any) -> Arguments:
    floats = next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)
    embeds = any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in module.modules())

    def dtype_of(key: str | int, shape: Shape) -> torch.dtype:
        return torch.int64 if (embeds and len(shape) <= 2) or str(key).endswith(_INTEGER_NAMES) else floats

    shapes = parse_inputs(inputs)
    if not shapes:
        return Example.of(module, None).arguments
    tensors = {key: torch.empty(shape, dtype=dtype_of(key, shape), device="meta") for key, shape in shapes.items()}
    keywords = {key: x for key, x in tensors.items() if isinstance(key, str)}
    return tuple(x for key, x in tensors.items() if key not in keywords), keywords


def _batch_axis(module: nn.Module, lead: Tensor) -> int | None:
    """torch's own sequence modules take time first unless they are told otherwise."""
    flags = (part.batch_first for part in module.modules() if hasattr(part, "batch_first"))
    is_stock = type(module).__module__.startswith("torch.nn") and not isinstance(module, nn.Sequential)
    axis = int(is_stock and not next(flags, True))
    return axis if lead.dim() > axis else None


def _slot(path: tuple[Any, ...], leaf: object, axis: int, batch: int | None) -> object:
    """A keyword names its tensor; the others are `input`, `input_1` and so on."""
    if not isinstance(leaf, Tensor):
        return leaf
    _, place, *inner = path
    name = (place.key if hasattr(place, "key") else f"input_{place.idx}".removesuffix("_0")) + keystr(tuple(inner))
    # A recurrent state has the layers first, and a padding mask has the batch first whatever the input has.
    candidates = (axis, 1 - axis) if leaf.dim() > 2 or axis else (axis,)
    batch_axis = next((at for at in candidates if at < leaf.dim() and leaf.shape[at] == batch), None)
    has_values = leaf.is_cpu and can_carry(leaf) and leaf.numel() > 0
    values = leaf.detach().as_subclass(Tensor).clone() if has_values else None
    return Slot(name, tuple(leaf.shape), leaf.dtype, values, batch_axis, leaf.requires_grad)


def _resampled(values: Tensor, shape: Shape) -> Tensor:
    """Stretches the example's values, so padding stays at the end and sorted lengths stay sorted."""
    if values.is_floating_point() and not can_carry(torch.empty(shape, device="meta")):
        return values.flatten()[0].expand(shape)
    for axis, (old, new) in enumerate(zip(values.shape, shape)):
        if old != new:
            values = values.index_select(axis, torch.linspace(0, old - 1, new, device="cpu").round().long())
    return values
