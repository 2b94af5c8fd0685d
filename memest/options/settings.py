"""The types of the keywords, for editors and type checkers. A test keeps them in step with the table."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

ShapeLike = str | Sequence[int]
# One shape, several, or a mapping by name. A shape is text, a sequence of sizes, or an example tensor.
Inputs = Any


class Settings(TypedDict, total=False):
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
    compile: bool | None
    lora: int | None
    lora_targets: str | Iterable[str] | None
    quantize: str | None
    devices: int | None
    parallel: str | None
    offload: str | None
    vae_tiling: bool | None
    liger: str | None
    generate: int | None
    steps: int | None
    read_samples: int | None
    timeout: int | None
    text_only: bool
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
