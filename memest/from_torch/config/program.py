"""The step of a model that is built from a config."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from memest.from_torch.config.architecture import Architecture
from memest.from_torch.config.batches import make_batch
from memest.from_torch.gpu.device.device import active_recorder
from memest.from_torch.libraries.bitsandbytes.quantization import Scheme
from memest.from_torch.libraries.liger import liger_kernels
from memest.from_torch.module.example import Arguments, Example
from memest.from_torch.module.recipes import RecipeProgram
from memest.from_torch.module.source import ModelSource
from memest.options import Options
from memest.options.sharding import shards_weights, uses_zero


class ConfigProgram(RecipeProgram):
    def __init__(self, architecture: Architecture, example: Example, options: Options, stored: Scheme | None) -> None:
        super().__init__(ModelSource(architecture.skeleton), example, options)
        self._architecture, self._stored = architecture, stored
        self._last_loss: Tensor | None = None
        self.steps = 1 if self.has_equal_steps else self.steps

    @property
    def has_equal_steps(self) -> bool:
        """Whether one step can stand for all, as it leaves behind only what is made once, such as optimizer state.

        DDP, FSDP and ZeRO rearrange their buffers after the first step, and 8-bit layers hold theirs into the next.
        Compiled kernels are tuned in the first.
        """
        options = self.options
        return not (options.parallel or options.generate or options.compile or options.quantize == "int8")

    @property
    def scheme(self) -> Scheme | None:
        return self._stored or super().scheme

    @contextmanager
    def running(self) -> Iterator[None]:
        which = self.options.liger
        with liger_kernels(self._architecture.skeleton, which) if which else nullcontext(), super().running():
            yield

    def build(self) -> nn.Module:
        # As with from_pretrained, a real GPU must not hold a tied weight twice, or weights before they are quantized.
        waits_on_cpu = not active_recorder()
        with torch.device("meta" if shards_weights(self.options) else "cpu" if waits_on_cpu else "cuda"):
            model: nn.Module = self._architecture.build(self.dtype or torch.float32, bool(self.options.generate))
        return model

    def convert(self, model: nn.Module) -> nn.Module:
        """It is built in its dtype. Converting it would also convert the buffers that transformers keeps in fp32."""
        return model

    def load(self) -> nn.Module:
        model = super().load()
        if recorder := active_recorder():
            # from_pretrained never holds a tied weight twice, or all the weights before they are quantized.
            freed = {buffer for allocates, buffer, _, _ in recorder.events if not allocates}
            recorder.events[:] = [event for event in recorder.events if event[1] not in freed]
        return model

    def make_inputs(self) -> Arguments:
        batch = make_batch(self._architecture, self.options, self.dtype or torch.float32)
        if self.options.memory_format == "channels-last" and batch.get("pixel_values", torch.empty(0)).dim() == 4:
            batch["pixel_values"] = batch["pixel_values"].contiguous(memory_format=torch.channels_last)
        return (), batch

    def wrap(self, model: nn.Module) -> nn.Module:
        wrapped = super().wrap(model)
        if not uses_zero(self.options):  # DeepSpeed does so itself, before it makes its last buffers
            torch.cuda.empty_cache()
        return wrapped

    def train_step(self) -> None:
        super().train_step()
        self.model.zero_grad()

    def forward_loss(self) -> tuple[Tensor, Any]:
        """A loop's variable holds the loss until the next one replaces it, and with it what 8-bit layers saved."""
        self._last_loss, held = super().forward_loss()
        return self._last_loss, held
