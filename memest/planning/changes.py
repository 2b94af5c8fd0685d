"""The changes that can save a job memory, each with the options that estimate it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from memest.errors import MemestError
from memest.optional_libraries import is_installed
from memest.options.sharding import shards_weights, uses_zero
from memest.planning.job import Job
from memest.timeline.blocks import early_modules
from memest.units import GIB

# PyTorch reads this variable before PYTORCH_ALLOC_CONF, and older releases read only this one.
_ALLOCATOR_VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
_ADAM = ("adamw", "adam", "adamw-fused")
_MIN_ACTIVATIONS_TO_COMPILE = GIB
_MIN_CAPABILITY_FOR_TRITON = (7, 0)


class Price(IntEnum):
    """What a change costs. Advice tries the cheapest first."""

    NOTHING = 0  # the same result, at the same speed or better
    START_UP = 1
    SPEED = 2
    ROUNDING = 3
    OFFLOADING = 4  # much speed, and the host's memory, in a job that is already set up for sharding
    RESULT = 5  # the model may learn something else
    HARDWARE = 6  # more GPUs, or a new way of running the job that needs much of the host's memory


@dataclass(frozen=True)
class Change:
    words: str  # as they stand inside a sentence
    note: str  # what it costs, or how to make it
    settings: Mapping[str, Any]
    # The least share that it can leave of the weights, their gradients and the optimizer's state.
    remaining_share: tuple[float, float, float] = (1, 1, 1)
    price: Price = Price.NOTHING
    has_own_row: bool = True  # False if it only serves in a combination, since a similar change has a row
    typed: Mapping[str, Any] | None = None  # the settings as the user would give them, where that differs
    libraries: tuple[str, ...] = ()  # that a trace with it imports


def applied(job: Job, *changes: Change) -> Job:
    """Raises MemestError if the model can't take these changes."""
    settings = {name: value for change in changes for name, value in change.settings.items()}
    options = replace(job.options, given=job.options.given | settings.keys(), **settings)
    # A script refuses these options from the user, because they describe a change to its code.
    return job.with_options(options if job.capabilities.runs_own_loop else job.front_end.settle(options).options)


def lacking_library(job: Job, change: Change) -> str | None:
    """One without which memest can't estimate the change."""
    return next((each for each in change.libraries if job.capabilities.is_traced and not is_installed(each)), None)


def combinable_changes(job: Job) -> list[Change]:
    """Those that keep the model and its input as they are, the least costly first.

    To add one, write a function that yields it for the jobs that it suits, and list that here.
    """
    if job.options.runtime == "onnxruntime":
        exact = Change("an arena that grows exactly", "set arena_extend_strategy", {"arena": "same-as-requested"})
        return [exact] if job.options.arena != "same-as-requested" else []
    if job.capabilities.runs_own_loop:
        return [*_allocator(job), *_checkpointing(job), *_precision(job)]
    sources = _allocator, _attention, _liger, _checkpointing, _sharding, _precision, _optimizer, _recipes, _offloading
    return sorted(
        (change for source in (*sources, _pipeline) for change in source(job)), key=lambda change: change.price
    )


def other_changes(job: Job) -> Iterator[Change]:
    """Those that change what the model learns or sees."""
    if job.capabilities.runs_own_loop:
        return
    options = job.options
    can_freeze = job.trains and not options.freeze and not options.lora and job.simulation.layers
    if can_freeze and (early := early_modules(job.simulation.layers)):
        frozen = {"freeze": tuple(early)}
        yield Change("freeze the first half", "those layers don't learn", frozen, (1, 0, 0), Price.RESULT)
    if job.trains and options.optimizer in (*_ADAM, "adamw-8bit"):
        yield Change("SGD with momentum", "needs retuning", {"optimizer": "sgd-momentum"}, (1, 1, 0), Price.RESULT)
    yield from _smaller_input(job)


def compiling(job: Job) -> Iterator[Change]:
    """Compiling takes many seconds, so it is tried only where it has large activations to act on."""
    is_possible = job.capabilities.runs_own_loop or ("compile" in job.capabilities.honours and not job.options.generate)
    activations = job.demand.activations
    is_worth_it = activations >= max(_MIN_ACTIVATIONS_TO_COMPILE, job.demand.without_workspaces / 5)
    if is_possible and is_worth_it and not job.is_compiled:
        how = "model = torch.compile(model); the first step takes longer"
        yield Change("compile the model", how, {"compile": True}, price=Price.START_UP)


def more_gpus(job: Job, devices: int) -> Change:
    """A job that uses DeepSpeed stays with it."""
    name, parallel = ("ZeRO-3", "zero3") if uses_zero(job.options) else ("FSDP", "fsdp")
    note = f"{name} shards the weights{', gradients and optimizer state' * job.trains}; the batch is for each GPU"
    settings = {"devices": devices, "parallel": parallel}
    return Change(f"{devices} GPUs", note, settings, _share_when_sharded(job, devices), Price.HARDWARE)


def _share_when_sharded(job: Job, devices: int) -> tuple[float, float, float]:
    now = job.options.devices
    weights = (now if shards_weights(job.options) else 1) / devices
    return weights, weights, now / devices if uses_zero(job.options) else weights


def _state_matters(job: Job) -> bool:
    return 10 * job.simulation.optimizer_state > job.demand.without_workspaces


def can_shard(job: Job) -> bool:
    """In inference it is worth its cost only for weights that take most of the GPU."""
    return {"devices", "parallel"} <= job.capabilities.honours and (job.trains or 2 * job.demand.state > job.budget)


def _allocator(job: Job) -> Iterator[Change]:
    if job.options.runtime == "torch" and not job.has_expandable_segments and sys.platform != "win32":
        how = f"set {_ALLOCATOR_VARIABLE}=expandable_segments:True"
        if os.environ.get(_ALLOCATOR_VARIABLE):
            how = f"add expandable_segments:True to {_ALLOCATOR_VARIABLE}, which is set and hides PYTORCH_ALLOC_CONF"
        yield Change("expandable segments", how, {"allocator": "expandable-segments"})


def _pipeline(job: Job) -> Iterator[Change]:
    """Offloading layers is the last resort. It takes the place of quantizing, with which it doesn't work."""
    options = job.options
    if not job.capabilities.is_pipeline:
        return
    if not options.offload:
        how = "pipe.enable_model_cpu_offload() moves each model to the GPU in turn"
        how = "move the VAE and the text encoders to the CPU between batches" if job.trains else how
        yield Change("model offloading", how, {"offload": "models"}, (0, 1, 1), Price.SPEED)
    if not options.vae_tiling:
        how = "pipe.vae.enable_tiling() decodes tiles and blends them"
        yield Change("VAE tiling", how, {"vae_tiling": True}, price=Price.ROUNDING)
    if not (job.trains or options.quantize or options.offload == "layers"):
        how, offload = "pipe.enable_sequential_cpu_offload() is several times slower", {"offload": "layers"}
        yield Change("layer offloading", how, {**offload, "quantize": None}, (0, 1, 1), Price.HARDWARE, typed=offload)


def _attention(job: Job) -> Iterator[Change]:
    options = job.options
    spelled_out = not job.capabilities.is_traced and any(row.type == "Softmax" for row in job.simulation.layers)
    if options.runtime == "torch" and options.attention != "fused" and (options.attention == "eager" or spelled_out):
        yield Change("fused attention", "use scaled_dot_product_attention", {"attention": "fused"})


def _liger(job: Job) -> Iterator[Change]:
    if not (job.trains and "liger" in job.capabilities.honours and job.gpu.capability >= _MIN_CAPABILITY_FOR_TRITON):
        return
    needs = ("liger_kernel",)
    if not job.options.liger:
        note = "Liger's fused linear cross-entropy never holds all the logits"
        yield Change("a fused loss", note, {"liger": "loss"}, libraries=needs)
    if job.options.liger != "all":
        note = "use_liger_kernel=True in Trainer fuses the loss, the norms and the activations"
        yield Change("Liger's kernels", note, {"liger": "all"}, libraries=needs)


def _sharding(job: Job) -> Iterator[Change]:
    """On the GPUs that the job already has."""
    parallel, devices = job.options.parallel, job.options.devices
    if not can_shard(job) or devices == 1 or shards_weights(job.options):
        return
    if parallel != "zero2" and _state_matters(job):
        note = "DeepSpeed shards the gradients and the optimizer's state"
        share = 1, 1 / devices, 1 if uses_zero(job.options) else 1 / devices
        yield Change("ZeRO-2", note, {"parallel": "zero2"}, share, Price.SPEED, libraries=("deepspeed",))
    words, parallel = ("ZeRO-3", "zero3") if uses_zero(job.options) else ("FSDP", "fsdp")
    note = "the weights are sharded too, and gathered for each pass"
    yield Change(words, note, {"parallel": parallel}, _share_when_sharded(job, devices), Price.SPEED)


def _offloading(job: Job) -> Iterator[Change]:
    options = job.options
    if not (can_shard(job) and "offload" in job.capabilities.honours) or options.offload == "all":
        return
    if 10 * job.demand.state < job.demand.without_workspaces:
        return
    price = Price.HARDWARE if options.parallel in (None, "ddp") else Price.OFFLOADING
    if not options.offload and options.parallel != "fsdp" and _state_matters(job):
        settings = {"offload": "optimizer"} if uses_zero(job.options) else {"parallel": "zero2", "offload": "optimizer"}
        note = "DeepSpeed steps on the CPU, which is slower"
        yield Change("the optimizer on the host", note, settings, (1, 0, 0), price, libraries=("deepspeed",))
    settings = {"parallel": "zero3" if uses_zero(job.options) else "fsdp", "offload": "all"}
    note = "each layer goes to the GPU in turn, which is much slower"
    yield Change("the weights on the host", note, settings, (0, 0, 0), price)


def _checkpointing(job: Job) -> Iterator[Change]:
    if job.trains and job.options.runtime == "torch" and not job.options.checkpoint:
        note = "a second forward pass"
        if job.capabilities.runs_own_loop:
            note = "call each block through torch.utils.checkpoint, or model.gradient_checkpointing_enable()"
        yield Change("gradient checkpointing", note, {"checkpoint": ("auto",)}, price=Price.SPEED)


def _precision(job: Job) -> Iterator[Change]:
    if job.workload.precision != "fp32":
        return
    half, note = "bf16" if job.gpu.capability >= (8, 0) else "fp16", "less precise arithmetic"
    if job.capabilities.runs_own_loop:
        note = f'run the forward pass under torch.autocast("cuda", torch.{"b" * (half == "bf16")}float16)'
    if job.trains or job.capabilities.runs_own_loop:
        yield Change("mixed precision", note, {"precision": f"amp-{half}"}, price=Price.ROUNDING)
    else:
        yield Change("half precision", note, {"precision": half}, (0.5, 0.5, 0.5), Price.ROUNDING)


def _optimizer(job: Job) -> Iterator[Change]:
    optimizer = job.options.optimizer if job.trains else "none"
    holds_the_peak = optimizer in ("adamw", "adam") and job.usage().peak.phase == "optimizer"
    if holds_the_peak or (optimizer in ("adamw", "adam") and _state_matters(job)):  # once other changes are made
        note = "pass fused=True; it makes no temporary copy of the state"
        yield Change("fused AdamW", note, {"optimizer": "adamw-fused"}, has_own_row=holds_the_peak)
    if optimizer in _ADAM:
        change = Change("8-bit AdamW", "needs bitsandbytes", {"optimizer": "adamw-8bit"}, (1, 1, 0.25), Price.RESULT)
        yield replace(change, has_own_row=_state_matters(job), libraries=("bitsandbytes",))
    if optimizer in (*_ADAM, "adamw-8bit", "rmsprop"):
        change = Change("Adafactor", "needs retuning", {"optimizer": "adafactor"}, (1, 1, 0), Price.RESULT)
        yield replace(change, has_own_row=False)
    if optimizer == "sgd-momentum":
        yield Change("SGD without momentum", "needs retuning", {"optimizer": "sgd"}, (1, 1, 0), Price.RESULT)


def _recipes(job: Job) -> Iterator[Change]:
    """LoRA and 4-bit weights act on Linear layers."""
    options, rows = job.options, job.simulation.layers
    linear = sum(row.weights for row in rows if "Linear" in row.type or row.type == "Conv1D")
    is_suited = job.capabilities.suits_adapters or 2 * linear >= sum(row.weights for row in rows)
    if not (is_suited and {"lora", "quantize"} <= job.capabilities.honours):
        return
    lora = {"lora": options.lora or 16} if job.trains and not options.lora else {}
    if lora:
        yield Change("LoRA", "only small adapters learn", lora, (1, 0, 0), Price.RESULT, libraries=("peft",))
    if options.quantize != "nf4":
        share = 0.5 if options.quantize else 0.25 if job.workload.precision in ("fp16", "bf16") else 0.125
        words, remaining_share = ("LoRA on 4-bit weights", (share, 0, 0)) if lora else ("4-bit weights", (share, 1, 1))
        note, needs = "needs bitsandbytes; slower, and less precise", ("bitsandbytes", *(["peft"] if lora else []))
        yield Change(words, note, {**lora, "quantize": "nf4"}, remaining_share, Price.RESULT, libraries=needs)


def _smaller_input(job: Job) -> Iterator[Change]:
    """The first round size that the network accepts, from three quarters of the present one down."""
    try:
        size = job.front_end.size(job.options)
    except MemestError:
        return
    for smaller in filter(None, dict.fromkeys((size * 3 // 4 // 32 * 32, size * 3 // 4, size // 2))):
        try:
            inputs = job.with_options(options := job.front_end.with_size(job.options, smaller)).workload.inputs
        except MemestError:
            continue
        inputs = inputs[:1] if job.capabilities.derives_inputs else inputs
        shapes = {each.name: "x".join(map(str, each.shape)) for each in inputs}
        named = [shape if len(shapes) == 1 else f"{name}:{shape}" for name, shape in shapes.items() if shape]
        settings = {name: value for name, value in vars(options).items() if value != getattr(job.options, name)}
        yield Change(
            f"a smaller input, {smaller}", "less detail", settings, price=Price.RESULT, typed={"inputs": named}
        )
        return
