"""What the tests have a child process do."""

import os
import signal
import subprocess
import sys
import time

from memest.errors import OptionError


def chatter(number, progress):
    print("noise on standard output", flush=True)
    progress(f"read {sys.stdin.read()!r}")
    return number + 1, os.environ["COLOUR"], "torch" in sys.modules


def fail(how, progress):
    if how == "refuse":
        raise OptionError("no such thing")
    if how == "exit":
        sys.exit("the driver is gone")
    if how == "raise":
        raise KeyError("odd")
    os.kill(os.getpid(), getattr(signal, how))


def linger(progress):
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    progress(f"{os.getpid()} {helper.pid}")
    time.sleep(60)
