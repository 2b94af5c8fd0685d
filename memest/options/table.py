"""The one table of options. Flags, keywords, help, parsing and who honours which all come from it.

To add a setting, add a field to `Options` and its type to `Settings`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Unpack

from memest.errors import OptionError
from memest.notes import Note, Setting
from memest.optimizers import OPTIMIZERS
from memest.options import parsing
from memest.options.growth import parse_growth
from memest.options.hosts import parse_hosts
from memest.options.option import MODEL_COMMANDS, MODEL_KINDS, Group, Option, entry
from memest.options.parsing import OneOf, Shape, parse_count, parse_pairs, parse_patterns
from memest.options.settings import Inputs, Settings
from memest.units import format_size, parse_share, parse_size

# Who honours an option.
_ONNX, _SCRIPTS, _MODULES = ("onnx",), ("script",), ("module", "config")
_PIPELINES = ("pipeline",)
_ALL_BUT_SCRIPTS = _ONNX + _MODULES + _PIPELINES
# Where an option changes nothing.
_ONNXRUNTIME = ("onnxruntime",)
_INFERENCE = ("infer", "onnxruntime")
# The runtimes that can train.
_TRAINERS = ("torch", "keep-all")

DIFF_FORMATS = ("table", "markdown", "json")
FORMAT = OneOf(
    ("table", "simplenn", "markdown", "csv", "latex", "json", "html"),
    {"txt": "table", "text": "table", "md": "markdown", "tex": "latex", "htm": "html"},
)
# The other spellings of a choice are what the frameworks themselves call it.
_MODE = OneOf(("train", "infer"), {"training": "train", "inference": "infer", "eval": "infer"})
_RUNTIME = OneOf(("torch", "onnxruntime", "keep-all"), {"pytorch": "torch", "ort": "onnxruntime"})
_PRECISION = OneOf(
    ("fp32", "fp16", "bf16", "amp-fp16", "amp-bf16"),
    dict.fromkeys(("float32", "torch.float32"), "fp32")
    | dict.fromkeys(("float16", "torch.float16", "half"), "fp16")
    | dict.fromkeys(("bfloat16", "torch.bfloat16"), "bf16")
    | {"16-mixed": "amp-fp16", "bf16-mixed": "amp-bf16"},
)
_OPTIMIZER = OneOf(
    tuple(OPTIMIZERS), {"adamw_torch": "adamw", "adamw_torch_fused": "adamw-fused", "adamw_bnb_8bit": "adamw-8bit"}
)
_MEMORY_FORMAT = OneOf(("contiguous", "channels-last"), dict.fromkeys(("nhwc", "torch.channels_last"), "channels-last"))
_ARENA = OneOf(
    ("next-power-of-two", "same-as-requested"),
    {"kNextPowerOfTwo": "next-power-of-two", "kSameAsRequested": "same-as-requested"},
)
_PARALLEL = OneOf(
    ("ddp", "fsdp", "zero1", "zero2", "zero3"),
    {"fsdp2": "fsdp"} | {f"zero-{stage}": f"zero{stage}" for stage in "123"},
    why_no_other="For tensor, sequence or pipeline parallelism, put memest before the command that starts the job.",
)
_OFFLOAD = OneOf(
    ("optimizer", "all", "models", "layers"), {"model": "models", "layer": "layers", "sequential": "layers"}
)

_pairs = partial(entry, dict, Group.SIZES, repeats=True, models=_ONNX)
# None leaves it to memest, which then states its guess.
_guess = partial(entry, None, Group.EXPORT, negatable=True, models=_ONNX, ignored_in=_ONNXRUNTIME)


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Options:
    """The settings of an estimate, checked once and frozen. Each entry starts with its default."""

    inputs: Mapping[str | int, Shape] = field(default_factory=dict)  # by name or by position
    batch: int | None = entry(
        None, Group.SIZES, Note("the batch alone (default: that of {} or the file, or 1)", Setting("inputs")),
        parse_count, "N", short="-b", models=MODEL_KINDS)
    dims: Mapping[str, int] = _pairs(
        "ONNX: a symbolic or data-dependent size",
        partial(parse_pairs, parse=partial(parse_count, least=0), example={"sequence_length": 128}), "NAME=N")
    values: Mapping[str, float | tuple[float, ...]] = _pairs(
        "ONNX: an input that shapes depend on",
        partial(parse_pairs, parse=parsing.parse_value, example={"sr": 16000}), "NAME=V")
    shapes: Mapping[str, Shape] = _pairs(
        "ONNX: an unknown operator's output",
        partial(parse_pairs, parse=parsing.parse_shape, example={"boxes": "4x100x4"}), "TENSOR=SHAPE")

    mode: str | None = entry(
        None, Group.STEP, "(default: train, where the graph and the runtime can; a diffusion pipeline generates)",
        _MODE, "MODE", models=_ALL_BUT_SCRIPTS, runtimes_by_value={"train": _TRAINERS})
    runtime: str = entry(
        "torch", Group.RUNTIME, "(default: torch, unless only onnxruntime runs the file)", _RUNTIME, "NAME")
    precision: str | None = entry(
        None, Group.STEP, "(default: the model's own)", _PRECISION, "NAME", models=_ALL_BUT_SCRIPTS,
        runtimes_by_value={"amp-fp16": _TRAINERS, "amp-bf16": _TRAINERS})
    optimizer: str = entry(
        "adamw", Group.STEP, "(default: adamw)", _OPTIMIZER, "NAME", models=_ALL_BUT_SCRIPTS, ignored_in=_INFERENCE)
    loss: str | None = entry(
        None, Group.STEP, "(default: by the output's shape)", OneOf(("cross-entropy", "mse", "mean", "causal-lm")),
        "NAME", ignored_in=(*_INFERENCE, "keep-all"))
    freeze: tuple[str, ...] = entry(
        (), Group.STEP, "modules that don't train, by glob: 'layer[12]'", parse_patterns, "PATTERN",
        repeats=True, models=_ALL_BUT_SCRIPTS, ignored_in=_INFERENCE)
    checkpoint: tuple[str, ...] = entry(
        (), Group.STEP, "modules to recompute in backward: auto, or 'layer?'", parse_patterns, "PATTERN",
        repeats=True, models=_ALL_BUT_SCRIPTS, runtimes=("torch", "onnxruntime"), ignored_in=_INFERENCE)
    accumulate: bool = entry(
        False, Group.STEP, "gradients stay alive through forward: with gradient accumulation, or when a loop calls "
        "zero_grad() after forward, which often measures about 5% more", models=_ALL_BUT_SCRIPTS,
        ignored_in=(*_INFERENCE, "keep-all"))
    memory_format: str = entry(
        "contiguous", Group.STEP, "the layout of the model and its image inputs", _MEMORY_FORMAT, "NAME",
        ignored_in=("onnxruntime", "keep-all"))
    ema: bool = entry(
        False, Group.STEP, "a second copy of the weights stays on the GPU", models=_ALL_BUT_SCRIPTS,
        ignored_in=_INFERENCE)

    compile: bool = entry(False, Group.CODE, "the model is wrapped in torch.compile", models=_MODULES)
    lora: int | None = entry(
        None, Group.CODE, "train LoRA adapters of this rank, as peft does, and freeze the rest", parse_count, "RANK",
        models=_MODULES + _PIPELINES)
    lora_targets: tuple[str, ...] = entry(
        (), Group.CODE, "such as q_proj,v_proj (default: every Linear but the head)", parsing.parse_names, "NAMES",
        repeats=True, models=_MODULES + _PIPELINES)
    quantize: str | None = entry(
        None, Group.CODE, "bitsandbytes weights", OneOf(("nf4", "int8"), {"4bit": "nf4", "8bit": "int8"}), "NAME",
        models=_MODULES + _PIPELINES)
    devices: int = entry(
        1, Group.CODE, "estimate one of N GPUs; a script starts as it would from torchrun", parse_count, "N",
        models=_MODULES + _SCRIPTS)
    parallel: str | None = entry(None, Group.CODE, "how the GPUs share the model", _PARALLEL, "NAME", models=_MODULES)
    offload: str | None = entry(
        None, Group.CODE, "what stays on the host; the last two are for diffusion pipelines", _OFFLOAD, "WHAT",
        models=_MODULES + _PIPELINES)
    vae_tiling: bool = entry(False, Group.CODE, "a diffusion pipeline's VAE works in tiles", models=_PIPELINES)
    liger: str | None = entry(
        None, Group.CODE, "Liger's fused linear cross-entropy alone, or with its other kernels", OneOf(("loss", "all")),
        "WHAT", models=("config",))
    generate: int | None = entry(
        None, Group.CODE, Note("generate N new tokens after the {} prompt", Setting("inputs")), parse_count, "N",
        models=_MODULES)
    steps: int | None = entry(
        None, Group.CODE, "run a script's loops for at least N steps", parse_count, "N", models=_SCRIPTS)
    read_samples: int | None = entry(
        None, Group.CODE, "read up to N samples of a script's data to find its largest batch; an image counts as many",
        parse_count, "N", models=_SCRIPTS)
    timeout: int | None = entry(
        None, Group.CODE, "how many seconds a script may go without GPU work before memest stops it", parse_count,
        "SECONDS", models=_SCRIPTS)
    text_only: bool = entry(False, Group.CODE, "give no images or sound to a model that reads them", models=("config",))
    trust_remote_code: bool = entry(False, Group.CODE, "run the model's own code from the hub", models=("config",))
    # An ONNX file takes these two as well, because `verify` can run a module in its place.
    allow_hosts: tuple[str, ...] = entry(
        (), Group.CODE, "let your code send anything to this server, such as a database", parse_hosts,
        "HOST[:PORT]", repeats=True, models=MODEL_KINDS)
    allow_unguarded: bool = entry(
        False, Group.CODE, "run your code even where the system can't stop native libraries from writing",
        models=MODEL_KINDS)
    script_size: int | None = None  # what {size} stands for in a script's arguments
    is_worst_case: bool = False  # for the need of a pipeline: a long prompt, and the loader's fp32 modules
    skips_compiling: bool = False  # torch.compile leaves code as it is: for a first guess, or after it has failed

    tied_embeddings: bool | None = _guess("the output head shares the embedding's weight")
    dropout: bool | None = _guess("the model has Dropout that the export left out", ignored_in=_INFERENCE)
    inplace: bool | None = _guess("activations run in place")
    hold_variables: bool | None = _guess("variables that the file doesn't show keep their tensors")
    folded_batch_norm: bool | None = _guess("the exporter folded BatchNorm into Conv")
    attention: str = entry(
        "auto", Group.EXPORT, "(default: auto)", OneOf(("auto", "fused", "eager"), {"sdpa": "fused"}), "KIND",
        ignored_in=_ONNXRUNTIME)

    torch_version: tuple[int, int] = entry(
        (2, 14), Group.RUNTIME, "from 2.11 on (default: 2.14; verify takes the installed one)", parsing.parse_version,
        "X.Y", models=MODEL_KINDS, ignored_in=_ONNXRUNTIME)
    allocator: str = entry(
        "default", Group.RUNTIME, "torch's allocator", OneOf(("default", "expandable-segments")), "NAME",
        models=MODEL_KINDS, runtimes=("torch",))
    workspace_limit: int | None = entry(
        None, Group.RUNTIME, "the largest workspace that a convolution may take", parse_size, "SIZE",
        models=MODEL_KINDS, runtimes=_TRAINERS)
    arena: str = entry(
        "next-power-of-two", Group.RUNTIME, "how onnxruntime's arena grows (default: the first)", _ARENA, "NAME",
        models=_ONNX, runtimes=_ONNXRUNTIME)
    im2col: bool = entry(
        False, Group.RUNTIME, "keep-all: no cuDNN, so convolutions keep column buffers",
        models=_ONNX, runtimes=("keep-all",))

    gpu: str | int | None = entry(
        None, Group.GPU, "such as rtx4090, or a card in this machine (default: the one with most memory free, or else "
        "an H100); compare takes several", parsing.parse_gpu, "NAME|INDEX", repeats=True, models=MODEL_KINDS)
    memory: int | None = entry(
        None, Group.GPU, "what is free for this process", parsing.parse_memory, "SIZE", models=MODEL_KINDS)
    context: int | None = entry(
        None, Group.GPU, "the part of that memory that the CUDA context takes", parse_size, "SIZE", models=MODEL_KINDS)
    margin: float | None = entry(
        None, Group.GPU, "the safety margin to hold back, such as 5% or 0.05", parse_share, "SHARE", models=MODEL_KINDS)

    given: frozenset[str] = field(default=frozenset(), compare=False)  # the settings that the user named

    @classmethod
    def of(cls, inputs: Inputs = None, **settings: Unpack[Settings]) -> Options:
        """Reads the settings as people write them, and raises OptionError for one that means nothing."""
        for name in settings:
            if name not in SETTINGS:
                hint = parsing.nearest(name, ["inputs", *SETTINGS]) or f" The settings are {', '.join(SETTINGS)}."
                raise OptionError(f"There is no setting {name!r}.{hint}")
        parsed = {name: SETTINGS[name].parse(given) for name, given in settings.items() if given is not None}
        options = cls(inputs=TABLE["inputs"].parse(inputs) or {}, given=frozenset(parsed), **parsed)
        _check_runtime(options)
        _check_together(options)
        return options


_ADVISING, _FIT, _VERIFY, _ALL = ("estimate", "fit"), ("fit",), ("verify",), (*MODEL_COMMANDS, "gpus", "diff")

# These are arguments of a command or of its report, and no part of Options.
_ARGUMENTS = {
    "inputs": Option(
        Group.SIZES, "such as 4x3x512x512; repeat for each input", parsing.parse_inputs, "[NAME:]SHAPE",
        short="-i", repeats=True),
    "max_batch": Option(Group.SEARCH, "pick no batch above this", parse_count, "N", commands=_FIT),
    "solve": Option(
        Group.SEARCH, "(default: batch; the size is the image side or the sequence length)", OneOf(("batch", "size")),
        "WHAT", commands=_FIT),
    "preallocate": Option(
        Group.SEARCH, "say whether taking this share of the card up front works", partial(parse_share, whole=True),
        "SHARE", commands=_FIT),
    "verify": Option(Group.SEARCH, "confirm the pick with a real pass on the GPU", commands=_FIT),
    "module": Option(
        Group.REAL_PASS, "ONNX: run this nn.Module, not one rebuilt from the graph", parsing.as_given,
        "PACKAGE.MODULE:FACTORY", commands=_VERIFY),
    "tolerance": Option(
        Group.REAL_PASS, "the largest error of allocated that passes (default: 5%)", parse_share, "SHARE",
        commands=_VERIFY),
    "advise": Option(Group.ADVICE, "rank changes that save memory (always done when nothing fits)", commands=_ADVISING),
    "target_batch": Option(Group.ADVICE, "advise on how to reach this batch", parse_count, "N", commands=_ADVISING),
    "max_growth": Option(
        Group.CHECK, "end with status 1 if the peak or the need grew by more, such as 5% or 200MiB, or if AFTER is "
        "incomplete", parse_growth, "LIMIT", commands=("diff",)),
    "format": Option(
        Group.OUTPUT, "(default: by the file's suffix, else table)", FORMAT, "NAME", short="-f", commands=_ALL),
    "output": Option(
        Group.OUTPUT, "write the report here, not to standard output", parsing.as_given, "FILE",
        short="-o", commands=_ALL),
    "depth": Option(Group.OUTPUT, "fold the layers into their modules, N levels deep", parse_count, "N"),
    "top": Option(Group.OUTPUT, "keep the N largest rows", parse_count, "N", commands=(*MODEL_COMMANDS, "diff")),
    "full": Option(Group.OUTPUT, "show every row and note; for code, a terminal otherwise gets at most 80 lines"),
    "strict": Option(Group.OUTPUT, "give a verdict and its exit status even when no card is named"),
    "debug": Option(Group.OUTPUT, "show the traceback of an error", commands=_ALL),
}
# fmt: on

SETTINGS = {each.name: replace(each.metadata["option"], name=each.name) for each in fields(Options) if each.metadata}
TABLE: dict[str, Option] = {name: replace(option, name=name) for name, option in _ARGUMENTS.items()} | SETTINGS
DEFAULTS = Options()


def _check_runtime(options: Options) -> None:
    """Refuses settings that the chosen runtime could only ignore."""
    for name, option in SETTINGS.items():
        value = getattr(options, name)
        runtimes = option.runtimes or option.runtimes_by_value.get(str(value))
        if runtimes and options.runtime not in runtimes and value != getattr(DEFAULTS, name):
            setting = Setting(name, value if option.choices or value is True else None)
            refusal = "{} doesn't apply to the {} runtime. Leave it out, or pass {}."
            raise OptionError(Note(refusal, setting, options.runtime, Setting("runtime", runtimes[0])))


def _check_together(options: Options) -> None:
    if options.lora_targets and not options.lora:
        raise OptionError(Note("{} needs a rank. Add one, such as {}.", Setting("lora_targets"), Setting("lora", 16)))
    if options.generate and options.mode == "train":
        raise OptionError(Note("{} is inference. Leave out {}.", Setting("generate"), Setting("mode", "train")))
    if options.generate and options.compile:
        problem = "{} doesn't apply to {}. Write a script that compiles the model and generates with a static cache."
        raise OptionError(Note(problem, Setting("compile"), Setting("generate")))
    if options.memory and options.context and options.context >= options.memory:
        sizes = Setting("context"), format_size(options.context), Setting("memory"), format_size(options.memory)
        raise OptionError(Note("{} ({}) is a part of {} ({}), so it must be smaller.", *sizes))
