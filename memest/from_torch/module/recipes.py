"""A module's step with LoRA, quantized weights, several GPUs, offloading or generation."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from memest.from_torch.gpu.device.device import active_recorder
from memest.from_torch.libraries.bitsandbytes.quantization import Scheme, quantize
from memest.from_torch.libraries.deepspeed.zero import passes_per_step, with_deepspeed
from memest.from_torch.libraries.distributed.parallel import machine_of, replicate, shard
from memest.from_torch.libraries.distributed.rank_zero import as_rank_zero
from memest.from_torch.libraries.install import libraries_for_models
from memest.from_torch.libraries.peft import add_lora
from memest.from_torch.module import adapting
from memest.from_torch.module.generate_calls import call_generate
from memest.from_torch.module.program import ModuleProgram
from memest.from_torch.module.step import AUTOCAST_DTYPES, labelled
from memest.notes import deciding
from memest.options.sharding import shards_weights, uses_zero


class RecipeProgram(ModuleProgram):
    @property
    def scheme(self) -> Scheme | None:
        return Scheme.of(self.options.quantize, self.options.precision) if self.options.quantize else None

    @contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), ExitStack() as stack:
            if recorder := active_recorder():
                stack.enter_context(libraries_for_models(recorder))
            if self.options.parallel:
                stack.enter_context(mock.patch.dict(os.environ, machine_of(self.options)))
                stack.enter_context(as_rank_zero(recorder))
            if uses_zero(self.options):
                self._make_engine = stack.enter_context(with_deepspeed(self.options, recorder))
            yield

    def prepare(self) -> Callable[[], None]:
        step = super().prepare()
        if not self.options.generate:
            return step
        self.steps = 1
        return self.generation_step

    def place(self, model: nn.Module) -> nn.Module:
        self._own_dtype = self.dtype or _dtype_of(model)
        if scheme := self.scheme:
            # FSDP casts what it gathers to the dtype of mixed precision, which packed weights must already have.
            storage = AUTOCAST_DTYPES.get(str(self.options.precision), self._own_dtype)
            with labelled("weights"):
                quantize(model, scheme, storage if shards_weights(self.options) else torch.uint8)
        return model if shards_weights(self.options) else super().place(model)

    def wrap(self, model: nn.Module) -> nn.Module:
        options, blocks = self.options, adapting.repeated_blocks(dict(model.named_modules()))
        with labelled("weights"):
            if options.lora:
                add_lora(model, options.lora, options.lora_targets)
                adapting.freeze(model, options.freeze)
                self.name_modules(model)
            if options.parallel == "fsdp":
                for each in filter(None, (model, self._average)):
                    shard(each, [each.get_submodule(path) for path in blocks], options)
                if not blocks:
                    self.notes.append(
                        deciding("The model has no repeated blocks, so FSDP gathers all of it at once.", "weights")
                    )
            if uses_zero(options):
                return self._with_engine(model)
        return replicate(model, options) if options.parallel == "ddp" and self.is_training else model

    def _with_engine(self, model: nn.Module) -> nn.Module:
        if self._average:
            self._average.cuda()
        return self._make_engine(model, super().make_optimizer, self._own_dtype, self.example.batch(self.options))

    def make_optimizer(self, model: nn.Module) -> Any:
        return model if uses_zero(self.options) else super().make_optimizer(model)

    def train_step(self) -> None:
        if not uses_zero(self.options):
            return super().train_step()
        for _ in range(passes_per_step(self.options)):  # the engine knows which pass is the last
            with self.attention():
                held = self.forward_and_backward()
            self.listener.on_phase("optimizer")
            self.optimizer.step()
            del held
        return None

    def backward(self, loss: Tensor) -> None:
        if uses_zero(self.options):
            self.optimizer.backward(loss)
        else:
            super().backward(loss)

    def autocast(self) -> Any:
        return nullcontext() if self.options.parallel == "fsdp" else super().autocast()

    def infer_step(self) -> None:
        if not shards_weights(self.options):
            return super().infer_step()
        with torch.no_grad(), self.attention():  # inference_mode forbids writing into the gathered weights
            self.forward()
        return None

    def forward_and_backward(self) -> object:
        held = super().forward_and_backward()
        wrapper = self.model
        if isinstance(wrapper, nn.parallel.DistributedDataParallel) and not wrapper.find_unused_parameters:
            unused = next((name for name, p in wrapper.named_parameters() if p.requires_grad and p.grad is None), None)
            if unused:
                self.notes.append(
                    f"DDP needs find_unused_parameters=True: {unused.partition('.')[2]} gets no gradient."
                )
                self.model = wrapper.module
                del wrapper  # frees its buckets before the new ones are made
                self.model = replicate(self.model, self.options, find_unused_parameters=True)
        return held

    def generation_step(self) -> None:
        with torch.no_grad(), self.attention(), self.autocast():
            self.outputs, notes = call_generate(self.model, self.inputs, self.options.generate or 0)
        self.notes += notes


def _dtype_of(model: nn.Module) -> torch.dtype:
    """That of the largest weight."""
    weights = (each for each in model.parameters() if each.is_floating_point() and not nn.parameter.is_lazy(each))
    return max(weights, key=torch.numel, default=torch.empty(0)).dtype
