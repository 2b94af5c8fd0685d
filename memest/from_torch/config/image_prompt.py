"""What images add to one prompt, in a form that can be repeated for any batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod

import torch
from torch import Tensor

from memest.from_torch.gpu.tensors import dtype_name
from memest.options.parsing import Shape
from memest.result import TensorInfo
from memest.timeline.front_end import Workload


@dataclass(frozen=True, eq=False)
class ImageTensor:
    """One of an image processor's results for one prompt."""

    shape: Shape
    dtype: torch.dtype
    batch_axis: int  # along which the processor joins the prompts of a batch
    values: Tensor | None  # of sizes, grids and masks, which decide what the model does; else it is all ones

    @classmethod
    def of(cls, tensor: Tensor, batch_axis: int) -> ImageTensor:
        is_pixels = tensor.is_floating_point() and tensor.dim() > 1
        is_ones = is_pixels or bool((tensor == 1).all())
        return cls(tuple(tensor.shape), tensor.dtype, batch_axis, None if is_ones else tensor)

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    def shape_at(self, batch: int) -> Shape:
        return tuple(size * (batch if axis == self.batch_axis else 1) for axis, size in enumerate(self.shape))

    def make(self, batch: int, dtype: torch.dtype) -> Tensor:
        dtype = dtype if self.is_float else self.dtype
        if self.values is None:  # not zeros, as some models take a black tile for padding
            return torch.ones(self.shape_at(batch), dtype=dtype, device="cuda")
        return torch.cat([self.values] * batch, self.batch_axis).to("cuda", dtype)


@dataclass(frozen=True)
class ImagePrompt:
    tensors: Mapping[str, ImageTensor]
    count: int
    tokens: int  # the placeholders of all its images

    @property
    def least_length(self) -> int:
        return self.tokens + self.count + 1

    def added_to(self, workload: Workload, dtype: torch.dtype) -> Workload:
        inputs, size = list(workload.inputs), workload.input_bytes
        for name, tensor in self.tensors.items():
            shape, kind = tensor.shape_at(workload.batch), dtype if tensor.is_float else tensor.dtype
            inputs.append(TensorInfo(name, shape, dtype_name(kind)))
            size += prod(shape) * kind.itemsize
        return replace(workload, inputs=tuple(inputs), input_bytes=size)

    def spans(self) -> Iterator[slice]:
        """Each image's placeholders follow a token of text."""
        for image in range(self.count):
            start, end = (self.tokens * each // self.count + image + 1 for each in (image, image + 1))
            yield slice(start, end)
