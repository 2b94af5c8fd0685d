"""A GPU, from the catalogue or read live."""

from __future__ import annotations

from dataclasses import dataclass

from memest.options import Options


@dataclass(frozen=True, slots=True)
class GpuUser:
    pid: int
    name: str
    used: int | None  # Windows doesn't tell


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    total: int  # what CUDA can address, which is less than the figure on the box
    free: int
    capability: tuple[int, int]
    multiprocessors: int | None = None
    index: int | None = None  # as CUDA counts; None for a catalogue card
    uuid: str | None = None
    users: tuple[GpuUser, ...] = ()
    is_desktop: bool = False  # a catalogue card that can drive a display, for which `free` leaves no room

    @property
    def is_measured(self) -> bool:
        """Whether memest's workspaces and context were measured on this kind of card."""
        return "H100" in self.name


def free_memory(gpu: Gpu, options: Options) -> int:
    return options.memory or gpu.free


def total_memory(gpu: Gpu, options: Options) -> int:
    """If no card was named or found, --memory stands for its total."""
    known = options.gpu is not None or gpu.index is not None
    return max(gpu.total, free_memory(gpu, options)) if known else options.memory or gpu.total
