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
    LSTMCell, GRUCell   (x, h, c, weight_ih, weight_hh, bias_ih, bias_hh) -> (h, c)   `transposed`; a GRU has no c
    Gelu, Silu, Mish, HardSwish, Rsqrt    (x)
    Standardize    (x, weight)            batch norm without running statistics, as applied to a convolution's weight
    CustomGelu     (x)                    the tanh formula inside an autograd.Function, which saves only x
    AddBatchedProduct, AddProduct   (a, b, addend)     baddbmm and addcmul
    AssignSlice    (x, values)            `x[:, 1:] = values`; where the slice starts is not kept
    Square         (x)
    Contiguous, Copy   (x)                Copy stands for arithmetic that changes no value, such as `x * 1.0`
    Roll           (x)                    `shift`, `axis`

Some layers get attributes that ONNX doesn't have:

    any_strides        it is part of a fused kernel, and so never copies its input
    padded_first       a Conv whose padding is a call of F.pad
    through_float32    a Softmax that computes in fp32, and whose result is cast back
    cast_first         such a Softmax whose input is cast by a call of its own, also from fp16
    to_float32         a Cast to fp32, whatever the model's precision
    autocast           False for a MatMul that runs with autocast off
    random_mask        a Mul by the mask of stochastic depth, which has the other operand's dtype
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, Literal

from memest.from_onnx.graph import Graph, Tensor
from memest.notes import Text

# A parameter is trained; a buffer sits on the GPU untrained; a host value is a scalar or a shape.
Role = Literal["parameter", "buffer", "host"]

NORMS = ("BatchNorm", "LayerNorm", "GroupNorm", "RMSNorm", "InstanceNormalization", "LRN")
ACTIVATIONS = ("Relu", "Clip", "Silu", "HardSwish", "HardSigmoid", "LeakyRelu", "Elu", "Selu", "Mish")
VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Expand")


_USUALLY_MODULES = (*NORMS, "Conv", "Linear", "Relu", "Gelu", "Silu", "Dropout")


@lru_cache(maxsize=4096)
def _innermost_numbered(scope: tuple[str, ...]) -> str:
    return next((path for path in reversed(scope) if path.rpartition(".")[2].isdigit()), "")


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
    # These two are guesses, for code that the file doesn't show.
    variables: tuple[str, ...] = ()  # tensors that stay until the function that runs both it and their maker returns
    holds: tuple[str, ...] = ()  # other tensors that stay as long as its inputs do
    recorded_call: str = ""  # torch.export's text of the ATen call, with its arguments
    stack_trace: str = ""  # the line of source in each running `forward`, where the exporter kept that

    @property
    def module(self) -> str:
        return self.scope[-1] if self.scope else ""

    @property
    def calling_scope(self) -> tuple[str, ...]:
        """The scope of the code that calls it. That leaves out its own module, if it is one such as nn.Conv2d."""
        return self.scope[:-1] if self.op in _USUALLY_MODULES else self.scope

    @property
    def block(self) -> str:
        """The repeated block that it is in, such as "encoder.layer.3". Empty outside one."""
        return _innermost_numbered(self.calling_scope)

    def paths(self) -> Iterator[str]:
        """Its module's path and every ancestor's, outermost first; its own name where the file has no modules."""
        atoms = (self.module or self.name).split(".")
        return (".".join(atoms[: depth + 1]) for depth in range(len(atoms)))

    def match(self, patterns: tuple[str, ...]) -> str | None:
        """The outermost of its paths that matches one of the globs."""
        return next((path for path in self.paths() if any(fnmatchcase(path, glob) for glob in patterns)), None)


@dataclass(slots=True)
class Network:
    graph: Graph
    layers: list[Layer]
    # The graph's tensors, and those that a rewrite added. An added one may have the name of the tensor that it copies.
    tensors: dict[str, Tensor]
    # The role of each tensor that is neither an input nor a layer's output. The graph may compute its value.
    roles: dict[str, Role]
    assumptions: list[Text] = field(default_factory=list)
    doubts: list[Text] = field(default_factory=list)
    unseen_weights: list[Tensor] = field(default_factory=list)  # they stand for those of layers that left no node
    # What the export hides and memest had to guess: "dropout", "inplace", "tied embeddings" and so on.
    guesses: set[str] = field(default_factory=set)
    released: list[list[str]] = field(default_factory=list)  # for each layer, the tensors that go once it has run

    @property
    def shows_modules(self) -> bool:
        """Whether the scopes are those of PyTorch's exporters. Other tools' names follow no Python function."""
        return any(layer.recorded_call or (layer.scope and layer.name.startswith("/")) for layer in self.layers)
