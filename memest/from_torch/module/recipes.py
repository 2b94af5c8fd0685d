"""A module's step with LoRA, quantized weights, several GPUs or generation."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from memest.errors import OptionError
from memest.from_torch.gpu.device.device import active_recorder
from memest.from_torch.libraries.bitsandbytes.quantization import Scheme, quantize
from memest.from_torch.libraries.distributed.parallel import replicate, shard
from memest.from_torch.libraries.distributed.rank_zero import as_rank_zero
from memest.from_torch.libraries.install import libraries_for_models
from memest.from_torch.libraries.peft import add_lora
from memest.from_torch.module import adapting
from memest.from_torch.module.generate_calls import call_generate
from memest.from_torch.module.program import ModuleProgram
from memest.from_torch.module.step import labelled
from memest.notes import Note, Setting, Text
from memest.options import Options
from memest.timeline.front_end import Settled

_LIMITS = {"devices": 1 << 16, "generate": 1 << 24, "lora": 1 << 14}
_DDP, _FSDP = Setting("parallel", "ddp"), Setting("parallel", "fsdp")


def settle_recipes(options: Options) -> Settled:
    """Takes options whose mode is settled."""
    _check(options)
    assumptions: list[Text] = []
    warnings: list[Text] = []
    if options.devices > 1 and not options.parallel:
        options = replace(options, parallel="ddp")
        assumed = "{} is assumed, which keeps a whole model on each GPU. {} shards it."
        assumptions.append(Note(assumed, _DDP, _FSDP))
    if options.parallel:
        assumptions.append(f"The figures and the batch are those of one GPU of {options.devices}.")
    if options.quantize and str(options.precision).startswith("amp"):
        precision = Setting("precision", options.precision)
        assumptions.append(Note("{} keeps the weights that are not quantized in fp32.", precision))
    if options.quantize and options.mode == "train" and not options.lora:
        warning = (
            "Quantized weights can't be trained, so only the other layers are, such as the embeddings. "
            "Add {} to fine-tune, or pass {}."
        )
        warnings.append(Note(warning, Setting("lora", 16), Setting("mode", "infer")))
    return Settled(options, tuple(assumptions), tuple(warnings))


def _check(options: Options) -> None:
    if options.parallel and options.devices == 1 and "devices" not in options.given:
        parallel = Setting("parallel", options.parallel)
        raise OptionError(Note("{} needs the number of GPUs. Add it, such as {}.", parallel, Setting("devices", 8)))
    if options.quantize and options.parallel == "fsdp":
        raise OptionError(Note("Quantized weights with {} are not modelled. Use {} with them.", _FSDP, _DDP))
    for name, most in _LIMITS.items():
        if (given := getattr(options, name) or 0) > most:
            raise OptionError(Note("{} is at most {:,}, and {:,} is more.", Setting(name), most, given))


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
                stack.enter_context(as_rank_zero(recorder))
            yield

    def prepare(self) -> Callable[[], None]:
        step = super().prepare()
        if not self.options.generate:
            return step
        self.steps = 1
        return self.generation_step

    def place(self, model: nn.Module) -> nn.Module:
        if scheme := self.scheme:
            with labelled("weights"):
                quantize(model, scheme)
        return model if self.options.parallel == "fsdp" else super().place(model)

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
                    self.notes.append("The model has no repeated blocks, so FSDP gathers all of it at once.")
        return replicate(model, options) if options.parallel == "ddp" and self.is_training else model

    def autocast(self) -> Any:
        return nullcontext() if self.options.parallel == "fsdp" else super().autocast()

    def infer_step(self) -> None:
        if self.options.parallel != "fsdp":
            return super().infer_step()
        with torch.no_grad(), self.attention():  # FSDP writes into its gathered weights, which inference_mode forbids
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
