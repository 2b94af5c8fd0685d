"""What an estimate finds, as frozen data. Every size is in bytes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, TypeVar

from memest.units import MIB, format_size

Value = TypeVar("Value")

# What memory is used for. "gradients" are those of the weights and those flowing backward between layers.
KINDS = ("weights", "optimizer", "inputs", "activations", "gradients", "workspace")


class FrozenDict(dict[str, Value]):
    """Unlike MappingProxyType it can be pickled, copied and written as JSON."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("A result can't be changed.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[dict[str, Value]]]:
        return type(self), (dict(self),)


@dataclass(frozen=True, slots=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True, slots=True)
class Window:
    """The geometry of a convolution or pooling layer, and the receptive field of any layer; one value per axis."""

    support: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]  # all the starts, then all the ends
    filter_depth: int | None = None
    filters: int | None = None
    field_size: tuple[float, ...] = ()
    field_offset: tuple[float, ...] = ()
    field_stride: tuple[float, ...] = ()


@dataclass(frozen=True, slots=True)
class LayerMemory:
    name: str
    type: str
    outputs: tuple[TensorInfo, ...]
    activation: int = 0  # new memory for its outputs: 0 for a view or in place
    saved: int = 0  # what it keeps for backward; shared storage counts once
    weights: int = 0
    gradient: int = 0  # of its weights and outputs
    workspace: int = 0  # its largest scratch buffer
    module: str = ""  # the dotted path of the module that ran it, where the file tells
    window: Window | None = None


@dataclass(frozen=True, slots=True)
class Totals:
    activation: int
    saved: int
    weights: int
    gradient: int
    workspace: int  # the largest, since one is alive at a time
    optimizer: int
    inputs: int = 0
    kv_cache: int = 0  # the past and present keys and values of a decoder, part of the inputs and activations


class Moment(NamedTuple):
    """The fullest point while one layer runs in one phase."""

    layer: int  # an index into the layers, or -1 outside them
    phase: str  # setup, forward, loss, backward or optimizer
    by_kind: tuple[int, ...]  # in the order of KINDS

    @property
    def allocated(self) -> int:
        return sum(self.by_kind)


@dataclass(frozen=True, slots=True)
class Peak:
    allocated: int
    reserved: int
    process: int
    layer: str
    phase: str
    breakdown: Mapping[str, int]  # by kind; adds up to `allocated`
    layer_index: int = -1
    source: str = ""  # for code, the user's file and line


@dataclass(frozen=True, slots=True)
class StepPeak:
    kind: str  # such as "set-up", "first step", "training", "validation" or "generation"
    allocated: int
    source: str = ""  # the user's file and line


@dataclass(frozen=True, slots=True)
class BenchmarkSearch:
    """The highest readings while cudnn.benchmark searches. They count for neither the peak nor the need."""

    allocated: int
    reserved: int
    process: int
    searches: int  # one for each new convolution and direction that memest saw
    workspace: int  # this and the rest are about the search that reaches `allocated`
    layer: str
    phase: str
    source: str = ""  # the user's file and line


@dataclass(frozen=True, slots=True)
class LiveTensor:
    """Tensors that are alive at the peak, and that one operator made at one line."""

    size: int  # of one. If they differ, this and the shape are those of the largest
    kind: str  # one of KINDS
    source: str = ""  # the user's file and line that made it
    operator: str = ""
    shape: tuple[int, ...] = ()
    dtype: str = ""
    count: int = field(kw_only=True)
    total: int = field(kw_only=True)


@dataclass(frozen=True, slots=True)
class Leak:
    """Memory that grows with each step."""

    per_step: int
    source: str  # the user's file and line that made what is kept
    steps_seen: int
    out_of_memory_step: int | None = None  # extrapolated, for the memory that the job is given
    full_at_step: int | None = None  # in its place, when the script's loops end before the memory does

    @property
    def is_serious(self) -> bool:
        """Whether it is what fills the memory. A list of losses isn't, in a job that is too large from the start."""
        step = self.out_of_memory_step
        return step is not None and (self.per_step >= MIB or step > self.steps_seen)

    @property
    def growth(self) -> str:
        """Completes a sentence that starts with "Memory"."""
        grows = f"grows by {format_size(self.per_step)} a step"
        if self.out_of_memory_step is not None:
            return f"{grows}; out of memory near step {self.out_of_memory_step:,}."
        when = f" near step {self.full_at_step:,}" if self.full_at_step else ""
        return f"{grows}. This run is short enough to finish, but a longer one would run out of memory{when}."


@dataclass(frozen=True, slots=True)
class Coverage:
    """How far a script was run."""

    steps: int
    summary: str  # in sentences: where its loops were cut, and what the run may not have seen
    error: str = ""  # the traceback of the exception, if one ended the run
    memest_failed: bool = False  # the exception comes from memest, so a real run may not raise it


@dataclass(frozen=True, slots=True)
class HostMemory:
    """The CPU's RAM that a job takes which offloads."""

    tensors: int  # in one process: the peak of the weights, gradients and optimizer state
    pinned: int  # the page-locked part of that
    per_process: int  # with an allowance for Python and the libraries, but none for the data set
    processes: int  # on one machine
    per_machine: int


@dataclass(frozen=True, slots=True)
class Stage:
    """One rank of a pipeline."""

    name: str  # such as "stage 3 (rank 6)"; both count from 0
    rank: int
    allocated: int
    is_shown: bool = False  # the estimate is this one's, as it needs the most or is the first that failed


@dataclass(frozen=True, slots=True)
class Step:
    """What was estimated, with every default settled."""

    runtime: str
    mode: str
    precision: str
    optimizer: str
    loss: str | None
    gpu: str
    devices: int = 1  # the figures are for one of them


@dataclass(frozen=True, slots=True)
class Verdict:
    """Whether the job runs in the memory that it is given: it fits, it does not, or memest is not sure."""

    fits: bool
    memory: int  # free for this process
    context: int  # the part of it that the CUDA context takes
    margin: float  # the safety margin, as a share of what the job needs beside the context
    headroom: int  # what is left after the margin; when it doesn't fit, minus the memory that would make it fit
    tight: bool = False  # it would run, but only by using the margin
    reason: str = ""  # why it doesn't fit, if more memory is no cure: a leak, or a limit of the runtime
    unsure: bool = False  # what memest saw would fit, but it didn't see everything; `fits` is then False
    memory_fraction: float | None = None  # PyTorch's cap, where that and not the free memory sets `memory`
    replay_runs: bool = False  # the job's own replay runs in this memory, which alone is no promise

    @property
    def needed(self) -> int:
        """The least memory in which the job fits, with the CUDA context and the margin."""
        return self.memory - self.headroom

    @property
    def held_back(self) -> int:
        """The safety margin in bytes."""
        return int(max(self.needed - self.context, 0) * self.margin)


@dataclass(frozen=True, slots=True)
class InferencePeak:
    """What the same model and inputs take without training, with memory to spare."""

    allocated: int
    process: int
    incomplete: bool = False  # that estimate has doubts


@dataclass(frozen=True, slots=True)
class BatchPoint:
    """The job at one batch, judged as `fit` judges it."""

    batch: int
    allocated: int
    needed: int  # the least memory in which it fits, with the CUDA context and the margin
    fits: bool  # as far as memest saw


@dataclass(frozen=True, slots=True)
class BatchCurve:
    """The memory that each batch needs, from 1 to past the largest that fits."""

    points: tuple[BatchPoint, ...]
    memory: int  # what is free on the card, whether that was named or assumed
    pick: int  # the batch that `fit` picks; 0 if none fits


@dataclass(frozen=True, slots=True)
class Advice:
    change: str  # in words
    flags: str  # the options that estimate it
    allocated: int  # the peak with this change
    batch: int  # the largest batch that then fits
    note: str = ""  # what it costs
    reaches_goal: bool = False  # with this change, the batch that was asked for fits
    estimated: bool = True  # False for a change to a script that memest can't try; the two figures are then 0
    recommended: bool = False  # the least costly way to the goal
    incomplete: bool = False  # the run with this change has doubts, so it promises nothing and `reaches_goal` is False
    cause: str = ""  # for a cure of one cause: what takes the memory, and how much


@dataclass(frozen=True, kw_only=True, repr=False)
class Estimate:
    model: str
    step: Step
    batch: int
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    layers: tuple[LayerMemory, ...]
    totals: Totals
    peak: Peak
    per_sample: int
    assumptions: tuple[str, ...]  # the one that decides the most memory comes first
    assumed: tuple[str, ...] = ()  # the options that memest chose, such as "optimizer" and "gpu"
    inference: InferencePeak | None = None  # beside the estimate for training a file
    warnings: tuple[str, ...]  # the doubts are among them
    incomplete: bool = False  # there are doubts
    doubts: tuple[str, ...] = ()  # each says what memest didn't see, at which line, and what to do
    remarks: tuple[str, ...] = ()  # the assumptions that the answer states, such as what stood in for missing data
    bound: str = ""  # says so if sizes that were taken at their upper bound decide the peak
    verdict: Verdict | None = None
    advice: tuple[Advice, ...] = ()
    moments: tuple[Moment, ...] = ()  # memory over the step
    peak_by_batch: tuple[tuple[int, int, int], ...] = ()  # (batch, allocated, process); filled for plots
    batch_curve: BatchCurve | None = None  # filled for plots
    arguments: tuple[str, ...] = ()  # those that a script ran with
    is_command: bool = False  # the arguments are a whole command
    kind: str = "onnx"  # what was read: "onnx", "module", "config", "pipeline" or "script"
    is_traced: bool = False  # its rows come from a run of code, so there is one for every operator
    runs_own_loop: bool = False  # the user's code chose the inputs, the loss and the steps
    settings: Mapping[str, Any] = field(default_factory=FrozenDict)  # those that shaped it and aren't the default
    step_peaks: tuple[StepPeak, ...] = ()  # for code, the fullest step of each kind; for diffusion, each stage
    run: tuple[StepPeak, ...] = ()  # for code, every step in order
    peak_by_line: Mapping[str, int] = field(default_factory=FrozenDict)  # for code, what each line has alive then
    benchmark_search: BenchmarkSearch | None = None  # for code with cudnn.benchmark on, if it runs in its memory
    largest_tensors: tuple[LiveTensor, ...] = ()  # for code, of those alive at the peak, by their total
    source_lines: Mapping[str, str] = field(default_factory=FrozenDict)  # the code of each "train.py:42" here
    leak: Leak | None = None
    snapshot: bytes | None = None  # if asked for, the content of a file for pytorch.org/memory_viz
    coverage: Coverage | None = None
    host: HostMemory | None = None  # for a job that offloads
    stages: tuple[Stage, ...] = ()  # for a pipeline; every other figure is that of the fullest
    fitting_batch: int | None = None  # when it doesn't fit, the largest batch that does; 0 if none, None if unknown
    smallest_batch: int = 1  # when none fits, the smallest that the job was found to take
    fitting_batch_unsure: bool = False  # the runs that it comes from have doubts

    @property
    def has_stage_peaks(self) -> bool:
        """Whether `step_peaks` are those of the stages of a diffusion pipeline."""
        return self.kind == "pipeline" and self.step.mode != "train"

    def highest(self, reading: str) -> int:
        """How high "allocated", "reserved" or "process" goes: at the peak, or in the search of cudnn.benchmark."""
        return max(int(getattr(each, reading)) for each in (self.peak, self.benchmark_search) if each)

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={getattr(self.peak, name)}" for name in ("allocated", "reserved", "process"))
        return f"<{type(self).__name__} of {self.model!r}: batch={self.batch}, {shown}>"


@dataclass(frozen=True, slots=True)
class Preallocation:
    """Which fractions of the card's total memory a framework may take up front."""

    total: int
    lowest: float  # the pool must hold the step
    highest: float  # the pool must leave room for the context and the libraries; below `lowest` when none works
    settings: Mapping[str, str]  # framework -> the line that sets a working fraction
    asked: float | None = None
    works: bool | None = None
    reason: str = ""


@dataclass(frozen=True, kw_only=True, repr=False)
class Fit(Estimate):
    """The estimate at the pick. When nothing fits, `batch` is 0 and the figures are those of the smallest try."""

    solved: str = "batch"  # or "size"
    size: int | None = None  # the image side or sequence length, when that was solved for
    batch_multiple_of_8: int = 0
    limited_by: str = "memory"  # or "max-batch", or "model" when the network takes nothing larger
    gpu_mem_limit: int | None = None  # for ONNX Runtime
    preallocation: Preallocation | None = None
    exported_batch: int | None = None  # ONNX Runtime runs the file only at this batch; another needs a new export
    confirmed: bool | None = None  # whether the pick ran on the GPU, when that was asked for


@dataclass(frozen=True, slots=True)
class CardFit:
    """How one card serves a job."""

    gpu: str
    memory: int  # what is free on it
    fits: bool
    allocated: int
    process: int
    needed: int  # the least memory in which the job fits, with the CUDA context and the margin
    largest_batch: int | None  # None when the batch can't be changed
    unsure: bool = False  # as in Verdict
    at_index_limit: bool = False  # a batch past the largest would fit, but ONNX Runtime can't index its tensors


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison(Estimate):
    """A row for each card, smallest first. The other fields are for the first card that may fit, or the last."""

    cards: tuple[CardFit, ...]


@dataclass(frozen=True, slots=True)
class LayerCheck:
    """The most that is allocated while one layer runs."""

    name: str
    phase: str
    estimated: int
    measured: int


@dataclass(frozen=True, slots=True)
class OutOfMemory:
    layer: str
    phase: str
    requested: int | None


@dataclass(frozen=True, kw_only=True, repr=False)
class Verification(Estimate):
    measured: Peak  # up to the failure, when it ran out of memory
    measured_on: str  # the GPU and the versions
    source: str  # what ran: "graph" (a pass rebuilt from the file), "onnxruntime", or the `kind` of traced code
    errors: Mapping[str, float]  # allocated, reserved, process -> estimated / measured - 1
    tolerance: float  # on the error of `allocated`
    passed: bool  # the error is within the tolerance, and the estimate is complete
    layer_checks: tuple[LayerCheck, ...] = ()  # the largest differences first
    out_of_memory: OutOfMemory | None = None
