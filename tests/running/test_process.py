"""The protected process reports, fails clearly, and never outlives its parent's call."""

import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import pytest

from memest.errors import ModelError, OptionError
from memest.progress import listening
from tests.running.running import ERRANDS, SEARCH_PATH, start

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
both_calls = pytest.mark.parametrize("call", ["call", "call_apart"])


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def assert_soon(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@both_calls
def test_a_fresh_interpreter_reports_progress_and_its_result(call, capfd):
    lines = []
    with start({**os.environ, "COLOUR": "red"}) as process, listening(lines.append):
        assert getattr(process, call)(f"{ERRANDS}:chatter", 1) == (2, "red", False)
    assert lines == ["read ''"] and capfd.readouterr() == ("", "")


@both_calls
@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("refuse", OptionError, "no such thing"),
        ("raise", ModelError, "failed with KeyError: 'odd'"),
        ("exit", ModelError, "(?s)status 1.*the driver is gone"),
        ("leave a worker", ModelError, "status 2"),
        ("SIGSEGV", ModelError, r"(?s)signal 11 \(Segmentation fault\).*crashed at.*errands.py[^\n]*$"),
        ("SIGKILL", ModelError, "host may be out of memory"),
    ],
)
def test_a_failure_gets_its_cause(call, how, kind, message):
    with start() as process, pytest.raises(kind, match=message):
        getattr(process, call)(f"{ERRANDS}:fail", how)


def test_a_silent_call_is_ended():
    with start() as process, pytest.raises(ModelError, match="seems to hang"):
        process.call_apart("time:sleep", 60, patience=0.2)
    assert not process.is_alive


def test_an_answer_never_makes_the_parent_import_the_users_code():
    with start() as process, pytest.raises(pickle.UnpicklingError, match=r"errands\.Own"):
        process.call(f"{ERRANDS}:Own")


@on_linux
def test_each_run_starts_from_what_came_before_it_and_leaves_nothing(tmp_path):
    log = tmp_path / "log"
    log.write_text("real")
    append = f"open({str(log)!r}, 'a').write('+') and open({str(log)!r}).read()"
    in_temporary = "(os := __import__('os')).mkdir(os.path.join(__import__('tempfile').gettempdir(), 'run'))"
    with start() as process:
        assert process.call("builtins:eval", append) == "real+"
        assert [process.call_apart("builtins:eval", append) for _ in range(2)] == ["real++", "real++"]
        assert [process.call_apart("builtins:eval", in_temporary) for _ in range(2)] == [None, None]
    assert log.read_text() == "real"


@on_linux
@both_calls
def test_ctrl_c_ends_the_child_and_what_it_started(call):
    pids = []

    def interrupt(line):
        pids.extend(line.split())
        raise KeyboardInterrupt

    process = start()
    with pytest.raises(KeyboardInterrupt), listening(interrupt):
        getattr(process, call)(f"{ERRANDS}:linger")
    assert_soon(lambda: len(pids) == 2 and not any(map(is_running, pids)))


@on_linux
@both_calls
def test_the_parents_death_ends_them_too_and_leaves_no_folder(call, tmp_path):
    code = "from memest.progress import listening; from tests.running.running import start\n"
    code += f"with listening(print), start() as process: process.{call}('{ERRANDS}:linger')"
    root, environment = SEARCH_PATH[0], {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-uc", code], stdout=subprocess.PIPE, cwd=root, env=environment) as parent:
        pids = parent.stdout.readline().decode().split()
        parent.kill()
    assert_soon(lambda: len(pids) == 2 and not any(map(is_running, pids)) and not any(tmp_path.iterdir()))


@on_linux
def test_closing_leaves_no_descriptor_open():
    before = len(os.listdir("/proc/self/fd"))
    start().close()
    assert_soon(lambda: len(os.listdir("/proc/self/fd")) <= before)


def test_the_parent_never_imports_torch_or_onnxruntime():
    code = "import sys, memest.measure; sys.exit(bool({'torch', 'onnxruntime'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
