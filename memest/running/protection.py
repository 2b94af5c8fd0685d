"""Runs the user's code so that their files stay as they were, and nothing is published.

A checkpoint saved from empty weights would destroy a real one. This guards against such accidents. It is no sandbox:
code that means to get around it can.
"""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from memest.running.files.native_files import redirect_native_files
from memest.running.files.overlay import Overlay, is_within, real
from memest.running.files.python_files import redirect_python_files
from memest.running.guards.landlock import allow_writes_only_in
from memest.running.network.clients import stop_uploads
from memest.running.programs import skip_programs
from memest.running.stand_ins import StandIns

_MOST_NAMED = 3


@dataclass(frozen=True)
class Protected:
    overlay: Overlay

    def notes(self) -> list[str]:
        """Sentences for the report about what the code tried to do."""
        folder = real.getcwd()
        changed = [os.path.relpath(path, folder) for path in self.overlay.changed_paths() if is_within(path, folder)]
        facts = [
            (changed, "Your files are unchanged. The script's changes to {} went to a temporary folder."),
            (self.overlay.remarks("program"), "The script starts {}, which memest didn't run, to protect your files."),
            (self.overlay.remarks("upload"), "Nothing was sent to {}."),
        ]
        return [sentence.format(_some_of(names)) for names, sentence in facts if names]


@contextmanager
def protect_files(scratch_folder: str | os.PathLike[str], for_good: bool = False) -> Iterator[Protected]:
    """Sends the code's writes to the scratch folder, which the caller deletes afterwards.

    `for_good` is for a process of its own. The protection then outlasts the block, since exit handlers save
    checkpoints too, and on Linux the kernel enforces it.
    """
    os.makedirs(scratch_folder, exist_ok=True)
    overlay = Overlay(os.path.realpath(scratch_folder), _download_caches())
    stand_ins = _install(overlay, for_good)
    try:
        yield Protected(overlay)
    finally:
        if not for_good:
            stand_ins.close()


@contextmanager
def files_protected() -> Iterator[None]:
    """`protect_files` for code that runs in this process, with a scratch folder of its own."""
    with tempfile.TemporaryDirectory(prefix="memest-") as scratch, protect_files(scratch):
        yield


def _install(overlay: Overlay, for_good: bool) -> StandIns:
    def prepare_worker(original: Any, name: str) -> dict[str, Any]:
        return {**original(name), "memest_protection": _InWorker(overlay.scratch, overlay.caches)}

    def return_to(folder: str) -> None:
        with suppress(FileNotFoundError):
            real.chdir(folder)

    # Only this new folder counts as temporary: people keep real work under /tmp too.
    temporary = os.path.join(overlay.scratch, "tmp")
    os.makedirs(temporary, exist_ok=True)
    if for_good:
        allow_writes_only_in((overlay.scratch, *overlay.caches))
    stand_ins = StandIns()
    stand_ins.callback(return_to, real.getcwd())
    stand_ins.set(tempfile, "tempdir", temporary)
    stand_ins.set(sys, "dont_write_bytecode", True)
    for name in ("TMPDIR", "TEMP", "TMP"):
        stand_ins.set_variable(name, temporary)
    stand_ins.set_variable("PYTHONDONTWRITEBYTECODE", "1")
    for guard in (redirect_python_files, redirect_native_files, skip_programs, stop_uploads):
        guard(overlay, stand_ins)
    stand_ins.replace("multiprocessing.spawn", {"get_preparation_data": prepare_worker})
    return stand_ins


@dataclass(frozen=True)
class _InWorker:
    """A spawned worker is a new interpreter. It unpickles this before it imports the script."""

    scratch: str
    caches: tuple[str, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _protect_worker, (self.scratch, self.caches)


def _protect_worker(scratch: str, caches: tuple[str, ...]) -> None:
    _install(Overlay(scratch, caches), for_good=True)


def _download_caches() -> list[str]:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    named = [
        os.environ.get("HF_HOME") or os.path.join(cache, "huggingface"),
        os.environ.get("TORCH_HOME") or os.path.join(cache, "torch"),
        *(os.environ.get(name) for name in ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_XET_CACHE")),
    ]
    folders = [os.path.realpath(os.path.expanduser(folder)) for folder in named if folder]
    return [folder for folder in folders if not is_within(real.getcwd(), folder)]


def _some_of(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
