"""Notices a process of the user's that wants the GPU. It has no pretend one, so its memory would go uncounted."""

from __future__ import annotations

import os
import sys
import sysconfig
from types import FrameType
from typing import Any

import memest
from memest.running.files.overlay import active_overlays
from memest.running.stand_ins import stand_in

SUBJECT = "other process"

_NOT_THE_USERS = (os.path.dirname(memest.__file__), sysconfig.get_path("stdlib"), "<")


def users_line() -> str:
    """The innermost line of the user's that is running, as "train.py:42". It is empty if there is none."""
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_code.co_filename.startswith(_NOT_THE_USERS) or "-packages" in frame.f_code.co_filename):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def is_called_by_user() -> bool:
    """Whether no library stands between this call and the user's code."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_USERS) and "-packages" not in _outside(frame):
        frame = frame.f_back
    return frame is not None and "-packages" not in frame.f_code.co_filename


def note_use_of_gpu() -> None:
    at = f" at {line}" if (line := users_line()) else ""
    for overlay in active_overlays:
        overlay.remark(SUBJECT, f"A child process uses the GPU{at}")


def watch_for_gpu_work() -> None:
    """In a new interpreter. Code that finds no GPU may go on with its model on the CPU, so that counts too."""

    def start_cuda(original: Any) -> Any:
        note_use_of_gpu()
        return original()

    def is_available(original: Any) -> Any:
        torch = sys.modules["torch"]

        def on_forward(module: Any, _: Any) -> None:
            if next(module.parameters(), None) is not None and not torch.utils.data.get_worker_info():
                note_use_of_gpu()
                handles[0].remove()

        if not handles:
            handles.append(torch.nn.modules.module.register_module_forward_pre_hook(on_forward))
        return original()

    handles: list[Any] = []
    stand_in("torch.cuda", {"_lazy_init": start_cuda, "is_available": is_available})


def _outside(frame: FrameType) -> str:
    """The frame's file, unless it is memest's, which may be installed among the libraries."""
    return "" if frame.f_code.co_filename.startswith(_NOT_THE_USERS[0]) else frame.f_code.co_filename
