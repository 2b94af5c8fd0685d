"""A module's step with LoRA, quantized weights, several GPUs or generation."""

from __future__ import annotations

from collections.abc import Iterator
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
from memest.from_torch.module.step import Program
from memest.options import Options
from memest.timeline.front_end import Settled

_MOST_DEVICES = 1 << 16
_MOST_NEW_TOKENS = 1 << 24
_LARGEST_RANK = 1 << 14


def settle_recipes(options: Options) -> Settled:
    """Takes options whose mode is settled."""
    _check(options)
    assumptions, warnings = [], []
    if options.devices > 1 and not options.parallel:
        options = replace(options, parallel="ddp")
        assumptions.append("--parallel is taken to be ddp, which keeps a whole model on each GPU. fsdp shards it.")
    if options.parallel:
        assumptions.append(f"The figures and the batch are those of one GPU of {options.devices}.")
    if options.quantize and str(options.precision).startswith("amp"):
        assumptions.append(f"--precision {options.precision} keeps the weights that are not quantized in fp32.")
    if options.quantize and options.mode == "train" and not options.lora:
        warnings.append(
            "Quantized weights can't be trained, so only the other layers are, such as the embeddings. "
            "Add --lora 16 to fine-tune, or pass --mode infer."
        )
    return Settled(options, tuple(assumptions), tuple(warnings))


def _check(options: Options) -> None:
    if options.parallel and options.devices == 1 and "devices" not in options.given:
        raise OptionError(f"--parallel {options.parallel} needs the number of GPUs. Add it, such as --devices 8.")
    if options.quantize and options.parallel == "fsdp":
        raise OptionError("Quantized weights with --parallel fsdp are not modelled. Use --parallel ddp with them.")
    for name, most in (("devices", _MOST_DEVICES), ("generate", _MOST_NEW_TOKENS), ("lora", _LARGEST_RANK)):
        if (given := getattr(options, name) or 0) > most:
            raise OptionError(f"--{name} is at most {most:,}, and {given:,} is more.")


class RecipeProgram(Program):
    @property
    def scheme(self) -> Scheme | None:
        return Scheme.of(self.options.quantize, self.options.precision) if self.options.quantize else None

    @contextmanager
    def libraries(self) -> Iterator[None]:
        with ExitStack() as stack:
            if recorder := active_recorder():
                stack.enter_context(libraries_for_models(recorder))
            if self.options.parallel:
                stack.enter_context(as_rank_zero(recorder))
            yield

    def prepare(self) -> Any:
        step = super().prepare()
        if not self.options.generate:
            return step
        self.steps = 1
        return self.generation_step

    def load(self) -> nn.Module:
        model = self.build_in_its_dtype()
        if scheme := self.scheme:
            with _as_weights():
                quantize(model, scheme)
        return self.set_mode(model if self.options.parallel == "fsdp" else model.cuda())

    def build_in_its_dtype(self) -> nn.Module:
        model = self.build()
        return model.to(self.dtype) if self.dtype else model

    def wrap(self, model: nn.Module) -> nn.Module:
        options, blocks = self.options, adapting.repeated_blocks(dict(model.named_modules()))
        with _as_weights():
            if options.lora:
                add_lora(model, options.lora, options.lora_targets)
                adapting.freeze(model, options.freeze)
                if recorder := active_recorder():
                    recorder.name_modules(model)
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

    def _forward_and_backward(self) -> object:
        held = super()._forward_and_backward()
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


def _as_weights() -> Any:
    recorder = active_recorder()
    return recorder.labelled(kind="weights") if recorder else nullcontext()
