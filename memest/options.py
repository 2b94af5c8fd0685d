"""The options of an estimate, checked once and frozen."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

MODES = ("train", "infer")
RUNTIMES = ("torch", "onnxruntime", "keep-all")
PRECISIONS = ("fp32", "fp16", "bf16", "amp-fp16", "amp-bf16")
OPTIMIZERS = ("adamw", "adam", "sgd-momentum", "sgd", "none")
LOSSES = ("cross-entropy", "mse", "mean")
ALLOCATORS = ("default", "expandable-segments")
ARENAS = ("next-power-of-two", "same-as-requested")
ATTENTIONS = ("auto", "fused", "eager")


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

    # What an export hides; None leaves it to memest, which then states its guess.
    tied_embeddings: bool | None = None
    dropout: bool | None = None
    inplace: bool | None = None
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
