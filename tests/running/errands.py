"""What the tests have the protected process do."""

import os
import runpy
import signal
import sys
import time

from memest.errors import OptionError
from memest.progress import report_progress
from memest.running import stand_ins


class Own:
    pass


def run_file(path):
    sys.argv[:] = [path]
    sys.path.insert(0, os.path.dirname(path))
    runpy.run_path(path, run_name="__main__")


def chatter(number):
    print("noise on standard output", flush=True)
    report_progress(f"read {sys.stdin.read()!r}")
    return number + 1, os.environ["COLOUR"], "torch" in sys.modules


def fail(how):
    if how == "refuse":
        raise OptionError("no such thing")
    if how == "exit":
        print("the driver is gone")
        os._exit(1)
    if how == "leave a worker":
        os._exit(2) if os.fork() else time.sleep(600)
    if how == "raise":
        raise KeyError("odd")
    os.kill(os.getpid(), getattr(signal, how))


def linger():
    if helper := os.fork():
        report_progress(f"{os.getpid()} {helper}")
    time.sleep(60)


def missing_after_importing(modules):
    for name in modules:
        __import__(name)
    return stand_ins.missing
