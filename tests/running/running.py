import ctypes
import errno
import os
import platform
import struct
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import pytest

from memest.options import Options
from memest.running.process import ProtectedProcess

ERRANDS = "tests.running.errands"
SEARCH_PATH = [str(Path(__file__).parents[2]), *sys.path]
_NUMBERS = {
    "x86_64": {"Landlock": 444, "read-only mounts": 272, "seccomp": 317},
    "aarch64": {"Landlock": 444, "read-only mounts": 97, "seccomp": 277},
}
GUARDS = ("Landlock", "read-only mounts", "seccomp")


def snapshot(folder):
    """Everything about the files that a run could change."""
    found = {}
    for path in sorted(folder.rglob("*")):
        status = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        found[str(path.relative_to(folder))] = (content, status.st_mode, status.st_mtime_ns, status.st_nlink)
    return found


def make_project(folder):
    (folder / "runs/checkpoint-1").mkdir(parents=True)
    (folder / "runs/checkpoint-1/model.pt").write_text("real weights")
    (folder / "best.pt").write_text("best weights")
    (folder / "train.log").write_text("epoch 1\n")
    (folder / "latest").symlink_to("runs/checkpoint-1")
    return folder


def without(guards, function):
    """Calls the function as on a kernel that lacks these guards, as a container's seccomp profile has it.

    A filter binds only its own thread, and the processes which that thread starts.
    """

    def call():
        program = [(0x20, 0, 0, 0)]  # loads the number of the system call
        for guard in guards:
            program += [(0x15, 0, 1, _NUMBERS[platform.machine()][guard]), (0x06, 0, 0, 0x50000 | errno.ENOSYS)]
        program.append((0x06, 0, 0, 0x7FFF0000))
        instructions = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
        libc, described = ctypes.CDLL(None), struct.pack("HP", len(program), ctypes.addressof(instructions))
        assert libc.prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0))) == libc.prctl(22, ctypes.c_ulong(2), described) == 0
        return function()

    if not guards:
        return function()
    if sys.platform != "linux":
        pytest.skip("it switches off Linux's guards")
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()


def start(environment=os.environ, lacking=(), **settings):
    options = Options.of(None, **settings)
    return without(lacking, lambda: ProtectedProcess("train.py", options, environment, SEARCH_PATH))


def only(guard):
    """The guards to switch off so that this one is used. Skips the test on a system that lacks it."""
    others = [each for each in GUARDS if each != guard]
    with start(lacking=others, allow_unguarded=True) as process:
        if process.guard.name is None:
            pytest.skip(f"this system lacks {guard}")
    return others


def run_protected(tmp_path, code, variables=(), **settings):
    """Runs the code in a project folder, checks that the folder is unchanged, and returns what it printed."""
    project = tmp_path / "project"
    if not project.exists():
        make_project(project)
    (project / "train.py").write_text(textwrap.dedent(code))
    before = snapshot(project)
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"HF_HOME": str(tmp_path / "hf"), "TORCH_HOME": str(tmp_path / "torch"), **dict(variables)}
    environment["PYTHONWARNINGS"] = "ignore"
    environment.pop("HF_HUB_CACHE", None)
    with chdir(project), start(environment, **settings) as process:
        try:
            process.call(f"{ERRANDS}:run_file", str(project / "train.py"))
        finally:
            assert snapshot(project) == before
        lines = [line.removeprefix("  ") for line in process.last_output.splitlines()[2:]]
        attempts = process.attempts
        notes = " ".join(map(str, (*attempts.assumptions, *attempts.warnings, *attempts.doubts)))
        return SimpleNamespace(lines=lines, notes=notes, guard=process.guard)


def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    return server
