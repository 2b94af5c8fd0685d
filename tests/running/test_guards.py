"""Native code that memest doesn't know is stopped by the system, whichever of its guards are missing."""

import re
import sys
from pathlib import Path

import pytest

from memest.errors import ModelError
from memest.running.guards import landlock, mounts, raise_guard, seccomp
from tests.running.running import GUARDS, only, run_protected

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux's guards are tested")

NATIVE_CHANGES = """
    import ctypes, os, tempfile, threading
    libc = ctypes.CDLL(None)
    own, runs = tempfile.gettempdir().encode(), os.open("runs", os.O_RDONLY)
    libc.symlink(os.path.abspath("best.pt").encode(), own + b"/link")
    def change():
        print({
            libc.unlink(b"best.pt"), libc.open(b"train.log", os.O_WRONLY | os.O_TRUNC), libc.truncate(b"best.pt", 0),
            libc.creat(b"latest/model.pt", 0o666), libc.open(own + b"/link", os.O_RDWR), libc.mkdir(b"new", 0o777),
            libc.rename(b"best.pt", own + b"/best.pt"), libc.link(b"best.pt", own + b"/hard"), libc.symlink(b"a", b"b"),
            libc.unlinkat(runs, b"checkpoint-1/model.pt", 0), libc.mkfifo(b"pipe", 0o666),
            libc.open(own + b"/../../../probe", os.O_WRONLY),
        })
    thread = threading.Thread(target=change)
    thread.start(), thread.join()
    libc.system(b"rm -rf runs best.pt 2>/dev/null")
    print(libc.mkdir(own + b"/a", 0o777), libc.creat(own + b"/a/b", 0o666) > 0, libc.rename(own + b"/a/b", own + b"/c"))
    print(libc.open(b"best.pt", os.O_RDONLY) > 0, libc.open(b"/dev/null", os.O_WRONLY) > 0, os.access(".", os.W_OK))
    open("best.pt", "w").write("empty")
"""


@pytest.mark.parametrize("guard", GUARDS)
def test_each_guard_alone_stops_every_native_change(tmp_path, guard):
    finished = run_protected(tmp_path, NATIVE_CHANGES, lacking=only(guard))
    assert finished.guard.name == guard
    assert finished.lines == ["{-1}", "0 True 0", "True True True"]
    assert "Your files are unchanged" in finished.notes


def test_without_a_guard_nothing_runs(tmp_path):
    with pytest.raises(ModelError, match=r"train\.py was not run.*--allow-unguarded"):
        run_protected(tmp_path, NATIVE_CHANGES, lacking=GUARDS)


def test_an_unguarded_run_promises_nothing(tmp_path):
    finished = run_protected(tmp_path, "open('best.pt', 'w')", lacking=GUARDS, allow_unguarded=True)
    assert "unchanged" not in finished.notes and "no guard" in finished.notes and "best.pt" in finished.notes


def test_a_guard_that_says_it_holds_is_not_believed(tmp_path, monkeypatch):
    for guard in (landlock, mounts):
        monkeypatch.setattr(guard, "restrict", lambda _: None)
    (tmp_path / "open").mkdir()
    assert raise_guard(str(tmp_path / "open"), str(tmp_path / "probe"), supervisor=None).name is None


@pytest.mark.parametrize(
    ("machine", "header"), [("x86_64", "x86_64-linux-gnu/asm/unistd_64.h"), ("aarch64", "asm-generic/unistd.h")]
)
def test_the_system_calls_have_the_numbers_of_the_kernels_headers(machine, header):
    if not (path := Path("/usr/include", header)).exists():
        pytest.skip("the header isn't installed")
    numbers = {
        name: int(number) for name, number in re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", path.read_text())
    }
    others = {"seccomp": seccomp.SECCOMP, "io_uring_setup": seccomp.IO_URING_SETUP, "openat2": seccomp.OPENAT2}
    calls = seccomp.CALLS | others
    assert {name: getattr(call, machine) for name, call in calls.items()} == {name: numbers.get(name) for name in calls}
