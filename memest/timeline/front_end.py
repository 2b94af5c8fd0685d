"""The protocol between a front end, which turns a model into a timeline, and everything that reads timelines."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol

from memest.notes import Text
from memest.options import Options
from memest.result import Coverage, HostMemory, LayerMemory, Leak, Stage, TensorInfo
from memest.timeline.allocator import Allocator
from memest.timeline.allocator_settings import AllocatorSettings
from memest.timeline.events import Timeline
from memest.timeline.skipped_steps import CutLoop

if TYPE_CHECKING:
    from memest.hardware.gpu import Gpu

# Networks accept sizes on a grid, set by their strides and patches.
GRIDS = (1, 2, 4, 7, 8, 14, 16, 28, 32, 56, 64, 112, 128, 224, 256)
# The multiples of a step that must work for it to be the grid. Pooling rounds down, so neighbours often work by chance.
GRID_PROBES = (23, 11, 5, 47, 3, 2, 1)


class Cost(IntEnum):
    """How long one simulation takes. The dearer it is, the fewer of them a search makes."""

    LOW = 0  # a fraction of a second, as for a graph
    MEDIUM = 1  # about a second, as for a module
    HIGH = 2  # many seconds, as for a script or a large language model


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a front end can do. It is known once the model is open, and a proxy can copy it."""

    honours: frozenset[str]  # the options that change its timeline; "batch" is absent when the batch is fixed
    cost: Cost = Cost.LOW
    is_traced: bool = False  # it records real code, so it needs no guesses and knows each tensor's source line
    runs_own_loop: bool = False  # the user's code chooses the inputs and the step, so advice is about that code
    derives_inputs: bool = False  # the shape of the first input sets those of the others
    suits_adapters: bool = False  # LoRA and 4-bit weights are worth a try, however few Linear layers the rows show
    is_pipeline: bool = False  # of diffusers: several models run in turn, and in inference each step is a stage
    if_batch_is_fixed: Text = "Its first input has no batch axis."  # the cause or the cure, for `fit` to say


class Settled(NamedTuple):
    """The options with the front end's defaults filled in, and what the result should say about them."""

    options: Options
    assumptions: tuple[Text, ...] = ()
    warnings: tuple[Text, ...] = ()


@dataclass(frozen=True, slots=True)
class Workload:
    """What a model is given under one set of options."""

    batch: int
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    mode: str
    precision: str
    optimizer: str
    input_bytes: int = 0
    kv_cache: int = 0
    runs_only_at_batch: int | None = None  # the model runs as it is, and any other batch needs a new export
    devices: int = 1  # that a script runs on, which its command may decide
    has_processes: bool = False  # several use a GPU


class Padding(NamedTuple):
    """The padded batch that a real job would probably have, where the one that was asked about has none."""

    inputs: Mapping[str, tuple[int, ...]]  # those that it adds
    most: int  # bytes that it could add


@dataclass
class Simulation:
    """What a runtime makes of one model at one input size."""

    timeline: Timeline
    rows: Iterable[LayerMemory]  # an event's layer is an index into these
    context: int  # the CUDA context with the libraries that this job loads
    assumptions: list[Text] = field(default_factory=list)
    warnings: list[Text] = field(default_factory=list)
    doubts: list[Text] = field(default_factory=list)  # each says what was not seen, where, and what to do
    loss: str | None = None
    optimizer_state: int = 0
    guesses: frozenset[str] = frozenset()  # what an export hides, as in Network.guesses
    rows_by_step: Mapping[int, Sequence[LayerMemory]] = field(default_factory=dict)  # for steps with other rows
    leak: Leak | None = None
    coverage: Coverage | None = None  # a note in it is made a string by `notes.as_string`
    cannot_run: Text = ""  # a sentence that says why the job fails at this size, whatever the memory
    source_lines: Mapping[str, str] = field(default_factory=dict)  # the code of each "train.py:42"
    arguments: tuple[str, ...] = ()  # those that a script ran with
    is_command: bool = False  # they are a whole command
    allocator_settings: AllocatorSettings | None = None  # the code's own; None if it leaves them to the shell
    ran_every_step: bool = False  # of a script: no loop was cut, so the timeline is the whole run
    cut_loops: Sequence[CutLoop] = ()
    asked_about_card: bool = False  # then it holds for no other card, and for no other amount of free memory
    collector: str = ""  # the library class that collects the results of steps on the GPU, if one does
    is_compiled: bool = False  # some of it comes from torch.compile
    has_worse_case: bool = False  # users can take more with the same options; `Options.is_worst_case` shows it
    remarks: list[Text] = field(default_factory=list)  # assumptions that the answer itself must state
    processes: Sequence[Process] = ()  # those that use a GPU, if several do; the rest is then about any one of them
    groups: Sequence[Sequence[int]] = ()  # which of the processes share a GPU at one time
    least_need: int = 0  # with the processes beside it, their contexts and their margins
    host: HostMemory | None = None  # for a job that offloads
    stages: tuple[Stage, ...] = ()  # of a pipeline; the timeline is that of the fullest
    padding: Padding | None = None
    room_for_gaps: int = 0  # bytes beside its tensors, where the timing of threads decides how they land

    def __getstate__(self) -> dict[str, object]:
        """The rows may be a generator, which can't be pickled."""
        rows = self.layers if isinstance(self.rows, Iterator) else self.rows
        return vars(self) | {"rows": rows}

    @property
    def incomplete(self) -> bool:
        return bool(self.doubts)

    @cached_property
    def layers(self) -> tuple[LayerMemory, ...]:
        return tuple(self.rows)

    def layers_of(self, step: int) -> tuple[LayerMemory, ...]:
        return tuple(self.rows_by_step[step]) if step in self.rows_by_step else self.layers


class Process(NamedTuple):
    name: str
    workload: Workload
    simulation: Simulation


class FrontEnd(Protocol):
    """A model that has been opened. To ask again at another batch, pass options with another `batch`.

    It may stand in for one in another process, so whatever its methods take, return or raise can be pickled.
    """

    name: str
    kind: str  # only the label of the result: "onnx", "module", "config", "pipeline" or "script"
    capabilities: Capabilities

    def settle(self, options: Options) -> Settled:
        """Raises OptionError for an option that it can't honour, with the way to get that answer."""

    def workload(self, options: Options, gpu: Gpu) -> Workload:
        """Raises ShapeError when the model doesn't take these sizes."""

    def simulate(self, options: Options, gpu: Gpu) -> Simulation: ...

    def make_allocator(self, options: Options, cap: int | None) -> Allocator: ...

    def size(self, options: Options) -> int:
        """The longest image side, or the sequence length. Raises ShapeError when the model has neither."""

    def with_size(self, options: Options, size: int) -> Options:
        """The same options at another image side or sequence length."""

    def close(self) -> None:
        """Ends the process that runs the user's code, if there is one."""
