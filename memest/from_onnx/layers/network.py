"""The network as its author wrote it.

A layer is an ONNX node with the same meaning, or one of these, which the exporters spell out:

    Linear         (x, weight, bias)      `transposed`: the weight is stored [in, out], not [out, in]
    Attention      (q, k, v, mask)        [..., heads, length, size] each; `scale`, `causal`, `dropout`, `eager`
                                          k and v may have fewer heads; the mask is bool (True attends) or additive
    LayerNorm      (x, weight, bias)      `axis`, `epsilon`
    RMSNorm        (x, weight)            `axis`, `epsilon`; `fused` unless the author wrote out its arithmetic
    GroupNorm      (x, weight, bias)      `groups`, `epsilon`; weight and bias hold one value a channel, in any shape
    BatchNorm      (x, weight, bias, mean, variance)   `epsilon`; `folded`: its scale is still in the layer before
    Dropout        (x)                    `ratio`
    LSTM, GRU, RNN (x, then W, R, B, h, c for each stacked layer, as in ONNX) -> (y, then h, c for each layer)
                                          ONNX's attributes and `dropout`; y is [steps, batch, directions * hidden]
                                          or, if its rank is 4, as in ONNX
    Gelu, Silu, Mish, HardSwish, Rsqrt    (x)
    Contiguous     (x)
    Roll           (x)                    `shift`, `axis`

`any_strides` marks a layer that is part of a fused kernel, and so never copies its input.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal

from memest.from_onnx.graph import Graph, Tensor

# A parameter is trained; a buffer sits on the GPU untrained; a host value is a scalar or a shape.
Role = Literal["parameter", "buffer", "host"]


@dataclass(slots=True, eq=False)
class Layer:
    name: str
    op: str
    inputs: tuple[str, ...]  # "" stands for an optional input that is left out
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    scope: tuple[str, ...] = ()  # the paths of the modules that are running, outermost first
    origin: str = ""  # the ATen operator that the exporter names, such as "linear"
    inplace: bool | None = None  # it overwrites its first input; None where nothing tells
    variables: tuple[str, ...] = ()  # inputs that a variable holds until the function that has them returns
    holds: tuple[str, ...] = ()  # other tensors that stay as long as its inputs do

    @property
    def module(self) -> str:
        return self.scope[-1] if self.scope else ""

    def paths(self) -> Iterator[str]:
        """Its module's path and every ancestor's, outermost first; its own name where the file has no modules."""
        atoms = (self.module or self.name).split(".")
        return (".".join(atoms[: depth + 1]) for depth in range(len(atoms)))

    def match(self, patterns: tuple[str, ...]) -> str | None:
        """The outermost of its paths that one of the globs takes."""
        return next((path for path in self.paths() if any(fnmatchcase(path, glob) for glob in patterns)), None)


@dataclass(slots=True)
class Network:
    graph: Graph
    layers: list[Layer]
    # The graph's tensors and those that the export lost. A lost one carries the name of its ONNX twin, if any.
    tensors: dict[str, Tensor]
    # Of every tensor that is read but is neither an input nor a layer's output. The graph may compute its value.
    roles: dict[str, Role]
    assumptions: list[str] = field(default_factory=list)
    # What the export hides and memest had to guess: "dropout", "inplace", "tied embeddings" and so on.
    guesses: set[str] = field(default_factory=set)
