"""A GPU, from the catalogue or read live."""

from __future__ import annotations

from dataclasses import dataclass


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

    @property
    def is_measured(self) -> bool:
        """Whether memest's workspaces and context were measured on this kind of card."""
        return "H100" in self.name
