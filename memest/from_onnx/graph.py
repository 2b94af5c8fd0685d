"""A graph with a concrete shape and dtype on every tensor. No protobuf gets past this point."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from memest.from_onnx.caches import Recent
from memest.kernels.dtypes import DTYPE_BITS as DTYPE_BITS
from memest.kernels.dtypes import Shape as Shape
from memest.kernels.dtypes import byte_size as byte_size
from memest.notes import Text

if TYPE_CHECKING:
    from numpy.typing import NDArray


def is_float(dtype: str) -> bool:
    return "float" in dtype


RECURRENT = ("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM")
CONTROL_FLOW = frozenset(("If", "Loop", "Scan", "SequenceMap"))
RANDOM = frozenset(
    ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
)
# ONNX Runtime runs these even on constants. DequantizeLinear stays so that the quantized weight does.
NOT_FOLDED = CONTROL_FLOW | RANDOM | {"DequantizeLinear"}


@dataclass(frozen=True, slots=True)
class Declared:
    """An input or output as the file states it. A dim is a size, a symbol, or None for a nameless free one."""

    name: str
    dtype: str
    dims: tuple[int | str | None, ...] | None  # None when even the rank is left open
    zeros: tuple[int, ...] = ()  # the axes whose size is stored as 0, which counts as free


class StoredValues(Protocol):
    """The values of stored tensors, fetched on demand. None means that they are not on this disk."""

    def read(self, name: str) -> NDArray[Any] | None: ...

    def sample(self, name: str, flat_indices: Sequence[int]) -> NDArray[Any] | None: ...


@dataclass(slots=True)
class Tensor:
    name: str
    shape: Shape
    dtype: str
    # "initializer" is a stored tensor, wherever the file keeps it; "constant" comes from a small Constant node.
    origin: Literal["input", "initializer", "constant", "computed"]
    # False for whatever follows from stored tensors and shapes alone.
    depends_on_input: bool = False
    # Known for small stored tensors, and for small tensors computed from those and from shapes.
    value: NDArray[Any] | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    constant_node: str = ""  # the name of the Constant node that held it, whatever its size
    is_sequence: bool = False

    @property
    def bytes(self) -> int:
        return byte_size(self.shape, self.dtype)


@dataclass(slots=True)
class Node:
    name: str  # never empty
    op: str
    inputs: tuple[str, ...]  # "" stands for an optional input that is left out
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)  # plain Python values; lists are tuples
    domain: str = ""
    metadata: Mapping[str, str] = field(default_factory=dict)

    @property
    def bodies(self) -> list[Graph]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]


class Omissions(NamedTuple):
    """The parts of a PyTorch model that left no node in its export. A module is given by its path."""

    modules: tuple[str, ...] = ()  # they may run, or hold weights of any size
    idle_layers: tuple[str, ...] = ()  # single layers that take no memory but for their weights
    aliases: tuple[str, ...] = ()  # other names of modules that the file has
    convolutions: int = 0  # calls that ran and were dropped


@dataclass(slots=True)
class Graph:
    """Nodes are in running order. Constant nodes are tensors; local functions and decided branches are inlined.

    Loop, Scan and an undecided If hold their bodies as Graphs in their attributes, the loops with a `trip_count`,
    and list the outer tensors that those read after their `own_inputs`. A sequence is one flat tensor of all its items.
    Graphs of one model share their nodes and stored tensors: treat them as read-only.
    """

    nodes: list[Node]
    tensors: dict[str, Tensor]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    batch: int
    opset: int
    producer: str = ""
    metadata: Mapping[str, str] = field(default_factory=dict)
    assumptions: list[Text] = field(default_factory=list)
    warnings: list[Text] = field(default_factory=list)
    doubts: list[Text] = field(default_factory=list)  # an operator is unknown, so memory may be missing
    fixed_batch: int | None = None  # the only batch at which the file runs as it is
    untrainable: str | None = None  # why the graph can only be run for inference
    kv_cache: tuple[str, ...] = ()  # the inputs and outputs that carry keys and values from call to call
    declared: Sequence[Declared] = ()  # every shape that the file states; filled for ONNX Runtime, which plans by them
    # Of the branches that don't run: the stored tensors that they need, and what ONNX Runtime folds those into.
    idle_weights: Mapping[str, Tensor] = field(default_factory=dict)
    idle_constants: Mapping[str, Tensor] = field(default_factory=dict)
    omissions: Omissions = field(default_factory=Omissions)  # filled for PyTorch, which runs the model and not the file
    stored: StoredValues | None = None
    derived: Recent = field(default_factory=Recent, init=False, repr=False, compare=False)  # what runtimes made of it

    def all_tensors(self) -> dict[str, Tensor]:
        """Its own and those of its bodies, at any depth."""
        bodies = (body for node in self.nodes if node.op in CONTROL_FLOW for body in node.bodies)
        return {name: tensor for body in bodies for name, tensor in body.all_tensors().items()} | self.tensors
