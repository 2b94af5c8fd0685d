"""The child process reports, fails clearly, and never outlives its parent's call."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from memest.errors import MeasureError, OptionError
from memest.measure.child import run_in_child

ERRANDS = "tests.measure.errands"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def assert_ended(pids):
    assert len(pids) == 2
    for _ in range(500):
        if not any(map(is_running, pids)):
            return
        time.sleep(0.02)
    pytest.fail(f"still running: {pids}")


def test_a_fresh_interpreter_reports_progress_and_its_result(capfd):
    lines = []
    assert run_in_child(f"{ERRANDS}:chatter", (1,), {**os.environ, "COLOUR": "red"}, lines.append) == (2, "red", False)
    assert lines == ["read ''"] and capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("refuse", OptionError, "no such thing"),
        ("raise", MeasureError, "failed with KeyError: 'odd'"),
        ("exit", MeasureError, "status 1: the driver is gone"),
        ("SIGSEGV", MeasureError, r"signal 11 \(Segmentation fault\).*errands.py"),
        ("SIGKILL", MeasureError, "host may be out of memory"),
    ],
)
def test_a_failure_gets_its_cause(how, kind, message):
    with pytest.raises(kind, match=message):
        run_in_child(f"{ERRANDS}:fail", (how,), os.environ, print)


@on_linux
def test_ctrl_c_ends_the_child_and_what_it_started():
    pids = []

    def interrupt(line):
        pids.extend(line.split())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_in_child(f"{ERRANDS}:linger", (), os.environ, interrupt)
    assert_ended(pids)


@on_linux
def test_the_parents_death_ends_them_too(tmp_path):
    code = f"import os, memest.measure.child as c; c.run_in_child('{ERRANDS}:linger', (), os.environ, print)"
    root, environment = Path(__file__).parents[2], {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-uc", code], stdout=subprocess.PIPE, cwd=root, env=environment) as parent:
        pids = parent.stdout.readline().decode().split()
        parent.kill()
    assert_ended(pids)
    assert not any(tmp_path.iterdir())


def test_the_parent_never_imports_torch_or_onnxruntime():
    code = "import sys, memest.measure; sys.exit(bool({'torch', 'onnxruntime'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
