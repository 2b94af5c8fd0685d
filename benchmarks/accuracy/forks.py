"""Runs jobs side by side, each in a fork of this process, so that they share its imports and nothing else."""

from __future__ import annotations

import multiprocessing
import sys
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess


def run_in_forks(jobs: Mapping[str, Callable[[], object]], workers: int, seconds_each: float) -> list[str]:
    """Returns the names of the jobs that failed or ran out of time. A job writes its own results."""
    waiting, failed = list(jobs), []
    running: dict[BaseProcess, float] = {}
    while waiting or running:
        while waiting and len(running) < workers:
            name = waiting.pop(0)
            started = multiprocessing.get_context("fork").Process(target=jobs[name], name=name)
            started.start()
            running[started] = time.monotonic()
        wait([process.sentinel for process in running], timeout=1)
        for process, start in list(running.items()):
            if (seconds := time.monotonic() - start) > seconds_each or not process.is_alive():
                process.kill()
                process.join()
                del running[process]
                failed += [process.name] if process.exitcode else []
                print(f"{process.name}: {'failed' if process.exitcode else 'done'} in {seconds:.0f} s", file=sys.stderr)
    return failed
