"""What the parent and the child process send each other. Nothing here imports torch."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from memest.from_torch.command.launches import Launch
from memest.from_torch.command.ranks import Gpus
from memest.from_torch.gpu.record.traffic import Traffic, Turn
from memest.from_torch.loops.growing import Growing
from memest.from_torch.loops.largest import KnownLargest
from memest.from_torch.loops.missing_data import MissingData
from memest.hardware.gpu import Gpu
from memest.notes import Text
from memest.options import Options
from memest.result import TensorInfo

if TYPE_CHECKING:
    from memest.from_torch.gpu.record.recording import Recording, Refusals


class Imports(NamedTuple):
    """The libraries that a run imported, with the environment variables that the script had set."""

    modules: tuple[str, ...] = ()
    variables: Mapping[str, str] = {}


class LoaderBatch(NamedTuple):
    line: str  # where it is made
    size: int  # as the script gives it
    shuffles: bool


class BatchChange(NamedTuple):
    """Of the training loader. A loader with that batch, or twice that, probably takes it from the same setting."""

    own: int
    new: int

    def of(self, size: int) -> int:
        return self.new if size == self.own else 2 * max(self) if size == 2 * self.own else size


@dataclass(frozen=True)
class Order:
    launch: Launch
    gpu: Gpu
    options: Options
    batch_change: BatchChange | None = None
    cut_only_long_loops: bool = False
    answers_any_key: bool = False  # an earlier run failed with a dict that lacked the keys of skipped iterations
    raises_out_of_memory: bool = True  # when the card is full, in code that would catch it
    follows_workers: bool = False  # an earlier run found that one of `multiprocessing` uses the GPU
    watched_modules: frozenset[str] = frozenset()  # an earlier run found loops of steps in them
    largest: KnownLargest = field(default_factory=dict)
    loops_to_run_whole: frozenset[str] = frozenset()
    is_real: bool = False  # run on the GPU itself
    cap: int | None = None  # on the allocator of a real run
    folder: str = field(default_factory=os.getcwd)
    turn: Turn = field(default_factory=Turn)  # which rank of a pipeline it runs as
    journal: str = ""  # for a process that the command has started, as in `following`
    job: str = ""


@dataclass(frozen=True)
class Ending:
    """Why a run ended. `text` is a traceback or a sentence."""

    how: Literal["finished", "failed", "exited", "stuck", "stopped", "plot_failed_after_cut"] = "finished"
    text: Text = ""
    may_come_from_a_cut: bool = False  # the kind of error that a list with too few items causes
    doubt: str = ""  # for an exception: where the run ended, and what to do
    memest_failed: bool = False  # a real run may not raise it
    doubt_if_eager: str = ""  # compiled code raised it, so a run that compiles nothing may get further
    status: int = 0  # that its process would exit with


@dataclass
class Facts:
    """What the script turned out to do."""

    inputs: tuple[TensorInfo, ...] = ()
    outputs: tuple[TensorInfo, ...] = ()
    batch: int = 1
    input_bytes: int = 0
    precision: str = "fp32"
    optimizers: list[str] = field(default_factory=list)
    trains: bool = False


@dataclass(frozen=True)
class ScriptReading:
    """The peaks of a script's run on a real GPU."""

    allocated: int
    reserved: int
    process: int | None  # None where NVML doesn't list the process
    versions: str
    out_of_memory: str | None = None  # the user's file and line
    requested: int | None = None
    steps: int = 0
    note: Text = ""


@dataclass
class Outcome:
    ending: Ending
    used_gpu: bool
    ran_a_model: bool
    steps: int
    summary: Text
    facts: Facts
    name: str = ""  # of the program
    gpus: Gpus = field(default_factory=Gpus)
    loaders: tuple[LoaderBatch, ...] = ()
    asked_about_card: bool = False
    secrets: frozenset[str] = frozenset()  # in the arguments and variables of the processes that the command started
    processes: tuple[Outcome, ...] = ()  # those that used the GPU, if several did
    groups: tuple[tuple[int, ...], ...] = ()  # which of those share a GPU at one time, once for each rank
    imports: Imports = field(default_factory=Imports)
    assumptions: list[Text] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    doubts: list[Text] = field(default_factory=list)
    missing_data: MissingData = field(default_factory=MissingData)
    recording: Recording | None = None
    ran_every_step: bool = False
    is_compiled: bool = False
    growing: Growing | None = None
    largest: KnownLargest = field(default_factory=dict)
    decisive_loops: frozenset[str] = frozenset()  # as in Progress
    has_skipped_keys: bool = False
    modules_to_watch: frozenset[str] = frozenset()  # the run ended early, to start again with these watched
    reading: ScriptReading | None = None
    last_output: str = ""  # the last lines that the script printed, as the end of a message
    cure: Text = ""  # for a failure that the protection may have caused

    @property
    def refusals(self) -> Refusals | None:
        return self.recording.refusals if self.recording else None

    @property
    def traffic(self) -> Traffic | None:
        return self.recording.traffic if self.recording else None
