"""Times the estimate of a command against the imports of that command.

    python /path/to/benchmarks/public/speed.py "python train.py --amp"

Run it in the job's folder. Times are CPU seconds, with those of child processes. The imports are the installed
modules that the job had loaded when it ended, in a new Python. The job's own modules are left out of them, and so are
those of a process that it starts.
"""

from __future__ import annotations

import gc
import json
import os
import subprocess
import sys

import memest
from memest.api import _job
from memest.planning.estimate import estimate_of

_IMPORT_ALL = """
import contextlib, importlib, sys
for name in sys.stdin.read().split():
    with contextlib.suppress(Exception, SystemExit):
        importlib.import_module(name)
"""


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def main(command: str) -> None:
    gc.set_threshold(2_000_000)  # as the command line does
    with _job(memest.Command(command), None, {"gpu": "h100"}) as job:
        result = estimate_of(job, judged=True)
        modules = [name for name in job.front_end.runs.imports.modules if name.partition(".")[0] != "memest"]
        job.front_end.runs.close()
    estimating = cpu_seconds()
    names = " ".join(modules or ["torch._dynamo"])  # none are kept where a module of the job's hides an installed one
    subprocess.run([sys.executable, "-c", _IMPORT_ALL], input=names, text=True, capture_output=True)
    importing = cpu_seconds() - estimating
    times = {"estimate": estimating, "imports": importing, "ratio": estimating / importing}
    found = {"steps": result.coverage.steps, "allocated": result.peak.allocated, "complete": not result.incomplete}
    print(json.dumps({name: round(value, 2) for name, value in times.items()} | found))


if __name__ == "__main__":
    main(sys.argv[1])
