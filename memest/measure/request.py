"""What the parent asks of the child process, and what comes back. Neither needs torch to read."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from memest.from_onnx.layers import Network
from memest.notes import Text
from memest.options import Options

Progress = Callable[[str], None]


class Place(NamedTuple):
    layer: int | str | None  # a layer's index, a module's path or a node's name; None outside them
    phase: str


@dataclass(frozen=True)
class Request:
    network: Network
    options: Options
    loss: str | None
    cap: int | None = None  # the most that the allocator may reserve
    module: str | bytes | None = None  # the name of a factory, or a saved module; None runs the network


@dataclass(frozen=True)
class Reading:
    allocated: int
    reserved: int
    process: int | None  # None where NVML doesn't tell
    fullest: Place
    versions: str
    by_place: Mapping[Place, int] = field(default_factory=dict)  # the most allocated there, in the last step
    failed_at: Place | None = None  # where memory ran out
    requested: int | None = None
    note: Text = ""  # for a script, how far it ran
    assumptions: tuple[Text, ...] = ()  # these two are what the protection says of the pass
    warnings: tuple[Text, ...] = ()
