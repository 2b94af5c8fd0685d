"""Every option of the command line, in the groups that --help shows. Values stay text: the API reads them."""

from __future__ import annotations

from argparse import ArgumentParser, BooleanOptionalAction

from memest import options
from memest.report import FORMATS


def _among(choices: tuple[str, ...]) -> str:
    return ", ".join(choices)


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX file, a script, hf:ORG/NAME or package.module:factory")
    add = parser.add_argument_group("sizes").add_argument
    add("-i", "--input", action="append", metavar="[NAME:]SHAPE", help="such as 4x3x512x512; repeat for each input")
    add("-b", "--batch", metavar="N", help="the batch alone (default: that of --input or the file, or 1)")
    add(
        "--dim",
        dest="dims",
        action="append",
        metavar="NAME=N",
        help="ONNX: a symbolic or data-dependent size",
    )
    add(
        "--value",
        dest="values",
        action="append",
        metavar="NAME=V",
        help="ONNX: an input that shapes depend on",
    )
    add(
        "--shape",
        dest="shapes",
        action="append",
        metavar="TENSOR=SHAPE",
        help="ONNX: an unknown operator's output",
    )


def add_step(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the step").add_argument
    add("--mode", help="train or infer (default: train, where the graph and the runtime can)")
    add("--precision", metavar="NAME", help=f"{_among(options.PRECISIONS)} (default: the model's own)")
    add("--optimizer", metavar="NAME", help=f"{_among(options.OPTIMIZERS)} (default: adamw)")
    add("--loss", metavar="NAME", help=f"{_among(options.LOSSES)} (default: by the output's shape)")
    add("--freeze", action="append", metavar="PATTERN", help="modules that don't train, by glob: 'layer[12]'")
    add("--checkpoint", action="append", metavar="PATTERN", help="modules to recompute in backward: auto, or 'layer?'")
    add(
        "--accumulate",
        action="store_true",
        default=None,
        help="gradients stay alive through forward: with gradient accumulation, or when a loop calls zero_grad() "
        "after forward, which often measures about 5%% more",
    )
    add("--memory-format", metavar="NAME", help="channels-last converts the model and its image inputs")
    add("--ema", action="store_true", default=None, help="a second copy of the weights stays on the GPU")

    add = parser.add_argument_group("for PyTorch code and Hugging Face models").add_argument
    add("--lora", metavar="RANK", help="train LoRA adapters of this rank, as peft does, and freeze the rest")
    add(
        "--lora-targets",
        action="append",
        metavar="NAMES",
        help="such as q_proj,v_proj (default: every Linear but the head)",
    )
    add("--quantize", metavar="NAME", help=f"bitsandbytes weights: {_among(options.QUANTIZATIONS)}")
    add("--devices", metavar="N", help="estimate one of N GPUs; a script starts as it would from torchrun")
    add("--parallel", metavar="NAME", help=f"how the GPUs share the model: {_among(options.PARALLELISMS)}")
    add("--generate", metavar="N", help="generate N new tokens after the --input prompt")
    add("--steps", metavar="N", help="run a script's loops for at least N steps")
    add("--timeout", metavar="SECONDS", help="how long a script may go without GPU work before memest stops it")
    add("--trust-remote-code", action="store_true", default=None, help="run the model's own code from the hub")
    add(
        "--allow-host",
        dest="allow_hosts",
        action="append",
        metavar="HOST[:PORT]",
        help="let your code send anything to this server, such as a database",
    )
    add(
        "--allow-unguarded",
        action="store_true",
        default=None,
        help="run your code even where the system can't stop native libraries from writing",
    )

    add = parser.add_argument_group("what an ONNX export hides (by default, memest guesses and says so)").add_argument
    add("--tied-embeddings", action=BooleanOptionalAction, help="the output head shares the embedding's weight")
    add("--dropout", action=BooleanOptionalAction, help="the model has Dropout that the export left out")
    add("--inplace", action=BooleanOptionalAction, help="activations run in place")
    add("--hold-variables", action=BooleanOptionalAction, help="variables keep their tensors until forward returns")
    add("--folded-batch-norm", action=BooleanOptionalAction, help="the exporter folded BatchNorm into Conv")
    add("--attention", metavar="KIND", help=f"{_among(options.ATTENTIONS)} (default: auto)")

    add = parser.add_argument_group("the runtime").add_argument
    add("--runtime", metavar="NAME", help=f"{_among(options.RUNTIMES)} (default: torch)")
    add("--torch-version", metavar="X.Y", help="from 2.11 on (default: 2.14; verify takes the installed one)")
    add("--allocator", metavar="NAME", help=f"torch: {_among(options.ALLOCATORS)}")
    add("--workspace-limit", metavar="SIZE", help="the largest workspace that a convolution may take")
    add("--arena", metavar="NAME", help=f"onnxruntime: {_among(options.ARENAS)} (default: the first)")
    add("--im2col", action="store_true", default=None, help="keep-all: no cuDNN, so convolutions keep column buffers")

    add = parser.add_argument_group("the GPU (sizes read 6GiB, 6 GB, 6g or 6144MiB, all binary)").add_argument
    add(
        "--gpu",
        dest="gpus",
        action="append",
        metavar="NAME|INDEX",
        help="such as rtx4090, or a card in this machine (default: the one with most memory free, or else an H100); "
        "compare takes several",
    )
    add("--memory", metavar="SIZE", help="what is free for this process")
    add("--context", metavar="SIZE", help="the part of it that the CUDA context takes")
    add("--margin", metavar="SHARE", help="the safety margin to hold back, such as 5%% or 0.05")


def add_advice(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("advice").add_argument
    add("--advise", action="store_true", help="rank changes that save memory (always done when nothing fits)")
    add("--target-batch", metavar="N", help="advise on how to reach this batch")


def add_fit(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the search").add_argument
    add("--max-batch", metavar="N", help="pick no batch above this")
    add("--solve", default="batch", metavar="WHAT", help="batch (default), or size: the image side or sequence length")
    add("--preallocate", metavar="SHARE", help="say whether taking this share of the card up front works")
    add("--verify", action="store_true", help="confirm the pick with a real pass on the GPU")


def add_verify(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the real pass").add_argument
    add("--module", metavar="PACKAGE.MODULE:FACTORY", help="ONNX: run this nn.Module, not one rebuilt from the graph")
    add("--tolerance", default="5%", metavar="SHARE", help="the largest error of allocated that passes (default: 5%%)")


def add_output(parser: ArgumentParser, *, layers: bool = True) -> None:
    add = parser.add_argument_group("output").add_argument
    formats = _among(FORMATS) if layers else "table, json"
    add("-f", "--format", metavar="NAME", help=f"{formats} (default: by the file's suffix, else table)")
    add("-o", "--output", metavar="FILE", help="write the report here, not to standard output")
    if layers:
        add("--depth", metavar="N", help="fold the layers into their modules, N levels deep")
        add("--top", metavar="N", help="keep the N largest rows")
        add("--strict", action="store_true", help="exit with 1 if the estimate is incomplete or doesn't fit the card")
    add("--debug", action="store_true", help="show the traceback of an error")
    add("-h", "--help", action="help", help="show this help")
    add("-V", "--version", action="store_true", help="show the version")
