"""Ends the protected process and deletes its folder, even if memest itself is killed.

As a script, it waits for the end of its input, whose last line lists the process groups. It imports nothing of memest.
"""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress

_TRIES = 20


def end_process_group(pid: int) -> None:
    with suppress(OSError):
        if sys.platform == "win32":
            subprocess.run(["taskkill", "/f", "/t", "/pid", str(pid)], capture_output=True)
        else:
            os.killpg(pid, signal.SIGKILL)


def clean_up(groups: Iterable[int], folder: str) -> None:
    for pid in groups:
        end_process_group(pid)
    for _ in range(_TRIES):  # a process that is being ended may still write
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.exists(folder):
            return
        time.sleep(0.05)


if __name__ == "__main__":
    clean_up(map(int, ["", *sys.stdin][-1].split()), sys.argv[1])
