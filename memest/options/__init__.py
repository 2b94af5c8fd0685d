"""The options of an estimate, checked once and frozen."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, TypedDict, Unpack

from memest import optimizers
from memest.errors import OptionError
from memest.notes import flag_of as flag_of
from memest.options import parsing
from memest.units import MIB, format_size, parse_share, parse_size

MODES = ("train", "infer")
RUNTIMES = ("torch", "onnxruntime", "keep-all")
PRECISIONS = ("fp32", "fp16", "bf16", "amp-fp16", "amp-bf16")
OPTIMIZERS = tuple(optimizers.OPTIMIZERS)
LOSSES = ("cross-entropy", "mse", "mean", "causal-lm")
ALLOCATORS = ("default", "expandable-segments")
ARENAS = ("next-power-of-two", "same-as-requested")
ATTENTIONS = ("auto", "fused", "eager")
MEMORY_FORMATS = ("contiguous", "channels-last")
QUANTIZATIONS = ("nf4", "int8")
PARALLELISMS = ("ddp", "fsdp")

# The settings that need the model's code, and those that only make up for what an ONNX file leaves out.
FOR_CODE = frozenset(
    ("lora", "lora_targets", "quantize", "devices", "parallel", "generate", "steps", "timeout", "trust_remote_code")
)
FOR_FILES = frozenset(
    ("dims", "values", "shapes", "tied_embeddings", "dropout", "inplace", "hold_variables", "folded_batch_norm")
)

# What the frameworks themselves call the same choices.
_ALIASES = {
    "training": "train",
    **dict.fromkeys(("inference", "eval"), "infer"),
    "pytorch": "torch",
    "ort": "onnxruntime",
    **dict.fromkeys(("float32", "torch.float32"), "fp32"),
    **dict.fromkeys(("float16", "torch.float16", "half"), "fp16"),
    **dict.fromkeys(("bfloat16", "torch.bfloat16"), "bf16"),
    "16-mixed": "amp-fp16",
    "bf16-mixed": "amp-bf16",
    "kNextPowerOfTwo": "next-power-of-two",
    "kSameAsRequested": "same-as-requested",
    "sdpa": "fused",
    "nhwc": "channels-last",
    "torch.channels_last": "channels-last",
    "4bit": "nf4",
    "8bit": "int8",
    "fsdp2": "fsdp",
    "adamw_torch": "adamw",
    "adamw_torch_fused": "adamw-fused",
    "adamw_bnb_8bit": "adamw-8bit",
}

ShapeLike = str | Sequence[int]
# One shape, several, or a mapping by name. A shape is text, a sequence of sizes, or an example tensor.
Inputs = Any


class Settings(TypedDict, total=False):
    """Settings (None stands for the default; a size is bytes, or text such as "6GiB"):

    batch: The batch, in place of the one in `inputs`.
    dims, values, shapes: For an ONNX file: symbolic sizes, inputs that steer it, and outputs of unknown operators.
    mode: "train" or "infer".
    runtime: "torch", "onnxruntime" or "keep-all".
    precision: "fp32", "fp16", "bf16", "amp-fp16" or "amp-bf16".
    optimizer: Such as "adamw", "adamw-8bit", "adafactor" or "sgd-momentum".
    loss: "cross-entropy", "causal-lm", "mse" or "mean".
    freeze, checkpoint: Glob patterns of modules that don't train, or are recomputed. `checkpoint` also takes "auto".
    accumulate: Gradients stay alive through forward.
    memory_format: "channels-last" converts the model and its image inputs.
    ema: A second copy of the weights stays on the GPU.
    lora, lora_targets: The rank of LoRA adapters, and the layers that get them.
    quantize: "nf4" or "int8" weights from bitsandbytes.
    devices, parallel: The number of GPUs, and "ddp" or "fsdp". The result is for one of them.
    generate: The number of new tokens to generate after the prompt.
    steps, timeout: For a script: the fewest steps to run, and the seconds that it may go without GPU work.
    trust_remote_code: Run a Hugging Face model's own code.
    allow_hosts: The servers, as "HOST" or "HOST:PORT", to which your code may send anything.
    allow_unguarded: Run your code even where the system can't stop native libraries from writing.
    tied_embeddings, dropout, inplace, hold_variables, folded_batch_norm: What an ONNX export hides.
    attention: "auto", "fused" or "eager".
    torch_version, allocator, workspace_limit: The PyTorch to estimate for.
    arena: ONNX Runtime's strategy, "next-power-of-two" or "same-as-requested".
    im2col: With "keep-all", convolutions keep column buffers.
    gpu: A name such as "rtx4090", or the index of a card in this machine.
    memory, context: What is free on the card, and the part of it that the CUDA context takes.
    margin: The share of memory to hold back, such as 0.05.
    """

    batch: int | None
    dims: Mapping[str, int] | Iterable[str] | None
    values: Mapping[str, float | Sequence[float]] | Iterable[str] | None
    shapes: Mapping[str, ShapeLike] | Iterable[str] | None
    mode: str | None
    runtime: str | None
    precision: str | None
    optimizer: str | None
    loss: str | None
    freeze: str | Iterable[str] | None
    checkpoint: str | Iterable[str] | None
    accumulate: bool | None
    memory_format: str | None
    ema: bool | None
    lora: int | None
    lora_targets: str | Iterable[str] | None
    quantize: str | None
    devices: int | None
    parallel: str | None
    generate: int | None
    steps: int | None
    timeout: int | None
    trust_remote_code: bool | None
    allow_hosts: str | Iterable[str] | None
    allow_unguarded: bool | None
    tied_embeddings: bool | None
    dropout: bool | None
    inplace: bool | None
    hold_variables: bool | None
    folded_batch_norm: bool | None
    attention: str | None
    torch_version: str | tuple[int, int] | None
    allocator: str | None
    workspace_limit: int | str | None
    arena: str | None
    im2col: bool | None
    gpu: str | int | None
    memory: int | str | None
    context: int | str | None
    margin: float | str | None


@dataclass(frozen=True, kw_only=True)
class Options:
    inputs: Mapping[str | int, tuple[int, ...]] = field(default_factory=dict)  # by name or by position
    batch: int | None = None
    dims: Mapping[str, int] = field(default_factory=dict)
    values: Mapping[str, float | tuple[float, ...]] = field(default_factory=dict)
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # outputs of unknown operators

    mode: str | None = None  # train, unless the runtime or the graph can only infer
    runtime: str = "torch"
    precision: str | None = None  # the file's own
    optimizer: str = "adamw"
    loss: str | None = None  # chosen from the output's shape
    freeze: tuple[str, ...] = ()
    checkpoint: tuple[str, ...] = ()
    accumulate: bool = False  # gradients stay between passes
    memory_format: str = "contiguous"
    ema: bool = False
    lora: int | None = None  # the rank
    lora_targets: tuple[str, ...] = ()
    quantize: str | None = None
    devices: int = 1
    parallel: str | None = None
    generate: int | None = None  # new tokens
    steps: int | None = None  # the least that a script's loops run
    timeout: int | None = None  # the seconds that a script may go without GPU work
    trust_remote_code: bool = False
    allow_hosts: tuple[str, ...] = ()
    allow_unguarded: bool = False
    script_size: int | None = None  # what {size} stands for in a script's arguments

    # What an export hides; None leaves it to memest, which then states its guess.
    tied_embeddings: bool | None = None
    dropout: bool | None = None
    inplace: bool | None = None
    hold_variables: bool | None = None
    folded_batch_norm: bool | None = None
    attention: str = "auto"

    torch_version: tuple[int, int] = (2, 14)
    allocator: str = "default"
    workspace_limit: int | None = None
    arena: str = "next-power-of-two"
    im2col: bool = False

    gpu: str | int | None = None
    memory: int | None = None
    context: int | None = None
    margin: float | None = None

    given: frozenset[str] = field(default=frozenset(), compare=False)  # the settings that the user named

    @classmethod
    def of(cls, inputs: Inputs = None, **settings: Unpack[Settings]) -> Options:
        """Reads the settings as people write them, and raises OptionError for one that means nothing."""
        for name in settings:
            if name not in _PARSERS:
                hint = parsing.nearest(name, ["inputs", *_PARSERS]) or f" The settings are {', '.join(_PARSERS)}."
                raise OptionError(f"There is no setting {name!r}.{hint}")
        parsed = {name: _PARSERS[name](given, flag_of(name)) for name, given in settings.items() if given is not None}
        options = cls(inputs={} if inputs is None else parsing.parse_inputs(inputs), given=frozenset(parsed), **parsed)
        _check_together(options)
        return options


def settings_of(options: Options) -> dict[str, Any]:
    """The settings that the user named or that differ from their defaults, as the keywords that would give them."""
    defaults = Options(mode=options.mode, batch=options.batch)  # every report states these two anyway
    values = {each.name: getattr(options, each.name) for each in fields(options) if each.name in _PARSERS}
    return {name: value for name, value in values.items() if name in options.given or value != getattr(defaults, name)}


def refuse(options: Options, settings: Iterable[str], what: str) -> None:
    """Raises OptionError if one of these settings is in use. `what` names the kind of model and the cure."""
    defaults = Options()
    for name in sorted(settings):
        if getattr(options, name) != getattr(defaults, name):
            raise OptionError(f"{flag_of(name)} doesn't apply to {what}.")


def _one_of(choices: Sequence[str]) -> Callable[[object, str], str]:
    return partial(parsing.parse_choice, choices=choices, aliases=_ALIASES)


def _parse_memory(given: object, option: str) -> int:
    if (memory := parse_size(given, option)) < MIB:
        raise OptionError(f"{option}: no GPU works in {memory} bytes. Give what is free with its unit, such as 6GiB.")
    return memory


def _parse_names(given: object, option: str) -> tuple[str, ...]:
    return tuple(name for each in parsing.parse_patterns(given, option) for name in each.replace(",", " ").split())


def _parse_parallel(given: object, option: str) -> str:
    try:
        return _one_of(PARALLELISMS)(given, option)
    except OptionError:
        raise OptionError(
            f"{option} {given} is not modelled. memest models ddp, and fsdp, which shards as DeepSpeed's ZeRO stage 3 "
            "does. It doesn't model tensor, pipeline, sequence or expert parallelism, or DeepSpeed itself."
        ) from None


_PARSERS: dict[str, Callable[[object, str], Any]] = {
    "batch": parsing.parse_count,
    "dims": partial(parsing.parse_pairs, parse=partial(parsing.parse_count, least=0), example="sequence_length=128"),
    "values": partial(parsing.parse_pairs, parse=parsing.parse_value, example="sr=16000"),
    "shapes": partial(parsing.parse_pairs, parse=parsing.parse_shape, example="boxes=4x100x4"),
    "mode": _one_of(MODES),
    "runtime": _one_of(RUNTIMES),
    "precision": _one_of(PRECISIONS),
    "optimizer": _one_of(OPTIMIZERS),
    "loss": _one_of(LOSSES),
    "freeze": parsing.parse_patterns,
    "checkpoint": parsing.parse_patterns,
    "accumulate": parsing.parse_switch,
    "memory_format": _one_of(MEMORY_FORMATS),
    "ema": parsing.parse_switch,
    "lora": parsing.parse_count,
    "lora_targets": _parse_names,
    "quantize": _one_of(QUANTIZATIONS),
    "devices": parsing.parse_count,
    "parallel": _parse_parallel,
    "generate": parsing.parse_count,
    "steps": parsing.parse_count,
    "timeout": parsing.parse_count,
    "trust_remote_code": parsing.parse_switch,
    "allow_hosts": _parse_names,
    "allow_unguarded": parsing.parse_switch,
    "tied_embeddings": parsing.parse_switch,
    "dropout": parsing.parse_switch,
    "inplace": parsing.parse_switch,
    "hold_variables": parsing.parse_switch,
    "folded_batch_norm": parsing.parse_switch,
    "attention": _one_of(ATTENTIONS),
    "torch_version": parsing.parse_version,
    "allocator": _one_of(ALLOCATORS),
    "workspace_limit": parse_size,
    "arena": _one_of(ARENAS),
    "im2col": parsing.parse_switch,
    "gpu": parsing.parse_gpu,
    "memory": _parse_memory,
    "context": parse_size,
    "margin": parse_share,
}


def _check_together(options: Options) -> None:
    """Refuses settings that the chosen runtime could only ignore."""
    needs = [
        (options.im2col, "--im2col", ("keep-all",)),
        (options.arena != ARENAS[0], f"--arena {options.arena}", ("onnxruntime",)),
        (options.allocator != ALLOCATORS[0], f"--allocator {options.allocator}", ("torch",)),
        (bool(options.checkpoint), "--checkpoint", ("torch", "onnxruntime")),
        (options.workspace_limit is not None, "--workspace-limit", ("torch", "keep-all")),
        (options.mode == "train", "--mode train", ("torch", "keep-all")),
        (str(options.precision).startswith("amp"), f"--precision {options.precision}", ("torch", "keep-all")),
    ]
    for given, setting, runtimes in needs:
        if given and options.runtime not in runtimes:
            raise OptionError(
                f"{setting} doesn't apply to the {options.runtime} runtime. "
                f"Leave it out, or pass --runtime {runtimes[0]}."
            )
    if options.lora_targets and not options.lora:
        raise OptionError("--lora-targets needs a rank. Add one, such as --lora 16.")
    if options.generate and options.mode == "train":
        raise OptionError("--generate is inference. Leave out --mode train.")
    if options.memory and options.context and options.context >= options.memory:
        raise OptionError(
            f"--context ({format_size(options.context)}) is a part of --memory ({format_size(options.memory)}), "
            "so it must be smaller."
        )
