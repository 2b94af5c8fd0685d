"""What a kernel's rule needs from a front end: somewhere to allocate."""

from __future__ import annotations

from functools import lru_cache
from typing import Protocol, TypeVar

from memest.hardware.gpu import Gpu
from memest.kernels.layout import Layout, is_contiguous, size_of
from memest.options import Options

Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)


class Memory(Protocol[Result_co]):
    """As in PyTorch, memory is freed when its last reference goes, so a rule reads like the code that it models."""

    @property
    def gpu(self) -> Gpu: ...

    @property
    def options(self) -> Options: ...

    @property
    def thread(self) -> str:
        """Either "main" or "backward": the autograd engine has a thread of its own."""

    def empty(self, layout: Layout) -> Result_co:
        """Allocates one of the kernel's results, as the front end's own kind of tensor."""

    def scratch(self, size: int, optional: bool = False) -> object:
        """Allocates a workspace, which is freed when the returned object is dropped.

        An optional one is done without when memory is short.
        """

    def keep(self, name: str, size: int) -> None:
        """Allocates at the first use of this name, for the rest of the process."""

    def use_library(self, name: str) -> None:
        """Notes that this thread has a handle of "cudnn" or "cublas", which takes memory in the CUDA context."""


class holding:
    """Allocates workspaces in order, and frees them at the end of the `with` block."""

    __slots__ = ("_held",)

    def __init__(self, memory: Memory[object], *sizes: int) -> None:
        self._held = [memory.scratch(size) for size in sizes if size]

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._held.clear()


def briefly(memory: Memory[object], *sizes: int) -> None:
    """Workspaces that are alive together while one kernel runs."""
    holding(memory, *sizes).__exit__()


@lru_cache(maxsize=8192)
def copy_size(layout: Layout | None, channels_last: bool = False) -> int:
    """The bytes that `contiguous()` allocates: none for a tensor that is in that format already."""
    return 0 if layout is None or is_contiguous(layout, channels_last) else size_of(layout)
