"""Which recipes go together, and what is assumed about each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from memest.errors import OptionError
from memest.notes import MODEL_STATE, Note, Setting, Text, Together, deciding
from memest.options import Options
from memest.options.sharding import shards_weights, uses_zero
from memest.timeline.front_end import Settled

_LIMITS = {"devices": 1 << 16, "generate": 1 << 24, "lora": 1 << 14}
_DDP, _FSDP, _ZERO2, _ZERO3 = (Setting("parallel", name) for name in ("ddp", "fsdp", "zero2", "zero3"))
_OFFLOAD_ALL = Setting("offload", "all")


def settle_recipes(options: Options) -> Settled:
    """Takes options whose mode is settled."""
    for problems in (_of_offloading, _of_sharding, _of_the_rest):
        if problem := next(problems(options), None):
            raise OptionError(problem)
    assumptions: list[Text] = []
    warnings: list[Text] = []
    if options.devices > 1 and not options.parallel:
        options = replace(options, parallel="ddp")
        assumed = "{} is assumed, which keeps a whole model on each GPU. {} shards it."
        assumptions.append(deciding(Note(assumed, _DDP, _FSDP), *MODEL_STATE))
    if options.parallel:
        options = replace(options, given=options.given | {"devices"})  # a job that offloads may be on one GPU
        assumptions.append(f"The figures and the batch are those of one GPU of {options.devices}.")
    if uses_zero(options):
        assumptions += _about_zero(options)
        options = replace(options, precision=options.precision and options.precision.removeprefix("amp-"))
    if options.quantize and str(options.precision).startswith("amp"):
        precision = Setting("precision", options.precision)
        assumptions.append(deciding(Note("{} keeps the weights that are not quantized in fp32.", precision), "weights"))
    if options.quantize and shards_weights(options):
        assumptions.append(
            deciding(
                "The 4-bit weights are packed into floats so that they can be sharded (bnb_4bit_quant_storage), and "
                "are never all on one GPU. Each GPU holds all of their scales.",
                "weights",
            )
        )
    if options.quantize and options.mode == "train" and not options.lora:
        warning = (
            "Quantized weights can't be trained, so only the other layers are, such as the embeddings. "
            "Add {} to fine-tune, or pass {}."
        )
        warnings.append(Note(warning, Setting("lora", 16), Setting("mode", "infer")))
    return Settled(options, tuple(assumptions), tuple(warnings))


def _about_zero(options: Options) -> Iterator[Text]:
    yield deciding(
        "DeepSpeed has its default settings, whose buckets hold 5e8 elements. For other settings, give your script.",
        "gradients",
    )
    if options.parallel == "zero3":
        yield deciding(
            "The model is sharded as it loads, by deepspeed.zero.Init, as Trainer and Accelerate do under ZeRO-3.",
            "weights",
        )
    if str(options.precision).startswith("amp"):
        half = str(options.precision).removeprefix("amp-")
        mixed = "{} is DeepSpeed's own mixed precision here: weights in {}, and an fp32 copy beside the optimizer."
        yield deciding(Note(mixed, Setting("precision", options.precision), half), *MODEL_STATE)


def _of_offloading(options: Options) -> Iterator[Note]:
    if not options.offload:
        return
    given = Setting("offload", options.offload)
    everything = Together((_FSDP, _OFFLOAD_ALL))
    if options.offload == "all" and not shards_weights(options):
        problem = "{} needs sharded weights. Give it with {} or {}, which also work on one GPU."
        yield Note(problem, given, _FSDP, _ZERO3)
    elif options.offload == "optimizer" and options.mode == "infer":
        yield Note("{} doesn't apply to inference. To keep the weights on the host, use {}.", given, everything)
    elif options.offload == "optimizer" and not uses_zero(options):
        problem = "{} needs DeepSpeed's ZeRO. Give it with {}, which also works on one GPU. FSDP has only {}."
        yield Note(problem, given, _ZERO2, _OFFLOAD_ALL)
    elif options.optimizer == "adamw-8bit" and options.mode == "train":
        optimizer, other = Setting("optimizer", options.optimizer), Setting("optimizer", "adamw")
        yield Note("{} keeps its state on the GPU, and {} steps on the host. Use {}.", optimizer, given, other)


def _of_sharding(options: Options) -> Iterator[Note]:
    parallel = Setting("parallel", options.parallel)
    if uses_zero(options) and options.mode == "infer" and not shards_weights(options):
        problem = "{} shards nothing in inference. Leave it out, or shard the weights with {}."
        yield Note(problem, parallel, _ZERO3)
    if options.parallel and options.devices == 1 and "devices" not in options.given and not options.offload:
        yield Note("{} needs the number of GPUs. Add it, such as {}.", parallel, Setting("devices", 8))
    if uses_zero(options) and options.mode == "train" and options.optimizer == "none":
        yield Note("{} needs an optimizer to shard. Leave out {}.", parallel, Setting("optimizer", "none"))
    if options.quantize == "int8" and shards_weights(options):
        problem = "{} can't shard the 8-bit weights of bitsandbytes. Use {}, or {} with them."
        yield Note(problem, parallel, Setting("quantize", "nf4"), _DDP)


def _of_the_rest(options: Options) -> Iterator[Note]:
    if options.liger == "loss" and options.mode == "infer":
        problem = "{} doesn't apply to inference, which has no loss. Leave it out, or use {} for its other kernels."
        yield Note(problem, Setting("liger", "loss"), Setting("liger", "all"))
    for name, most in _LIMITS.items():
        if (given := getattr(options, name) or 0) > most:
            yield Note("{} is at most {:,}, and {:,} is more.", Setting(name), most, given)
