"""The oracle is the real file system: the same calls must give the same answers there and in the overlay."""

import glob
import io
import os
import random
import shutil
import tarfile
import tempfile
from os import remove as imported_earlier
from pathlib import Path

import pytest

from tests.running.running import make_project, snapshot, start

NAMES = ["best.pt", "train.log", "new", "runs", "runs/checkpoint-1", "runs/new", "latest", "latest/model.pt", "new/a"]


def append(path, _):
    with open(path, "a") as file:
        file.write("more")


def update(path, _):
    with open(path, "r+") as file:
        file.write("X")


CALLS = [
    append,
    update,
    lambda path, text: Path(path).write_text(text),
    lambda path, _: open(path, "x").close(),
    lambda path, _: os.remove(path),
    lambda path, _: os.rmdir(path),
    lambda path, _: os.mkdir(path),
    lambda path, _: os.truncate(path, 2),
    lambda path, _: shutil.rmtree(path),
    lambda path, other: os.replace(path, other),
    lambda path, other: shutil.copy2(path, other),
    lambda path, other: os.symlink(other, path),
]


def view():
    seen = {}
    for folder, folders, files in os.walk("."):
        for path in (os.path.join(folder, name) for name in folders + files):
            seen[path] = (os.path.islink(path), os.path.isdir(path), os.path.isfile(path) and Path(path).read_text())
    return seen


def play(seed):
    draw = random.Random(seed)
    outcomes = []
    for _ in range(12):
        call, path, other = draw.choice(CALLS), draw.choice(NAMES), draw.choice(NAMES)
        try:
            call(path, other)
            outcomes.append((CALLS.index(call), path, other, view()))
        except OSError:
            outcomes.append((CALLS.index(call), path, other, "failed", view()))
    return outcomes


def call_in(folder, function, *arguments):
    os.chdir(folder)
    return function(*arguments)


@pytest.fixture(scope="module")
def process():
    with start() as protected:
        protected.call("builtins:exec", f"import {__name__}")
        yield protected


@pytest.fixture
def protected(process, tmp_path):
    """Calls a function in the protected process, in a project folder that must stay as it is."""
    before = snapshot(project := make_project(tmp_path / "project"))
    yield lambda *call: process.call(f"{__name__}:call_in", project, *call)
    assert snapshot(project) == before


@pytest.mark.parametrize("seed", range(32))
def test_the_script_sees_what_it_would_on_a_real_disk(seed, protected, tmp_path, monkeypatch):
    monkeypatch.chdir(make_project(tmp_path / "real"))
    assert protected(play, seed) == play(seed)


def work_in_a_new_folder():
    project = Path.cwd()
    os.makedirs("outputs/today")
    os.chdir("outputs/today")
    Path("../../best.pt").write_text("empty")
    Path("log").write_text("one")
    assert os.getcwd() == str(project / "outputs/today")
    assert glob.glob("../*/log") == ["../today/log"]
    assert list(project.glob("outputs/*/log")) == [project / "outputs/today/log"]
    assert (project / "best.pt").read_text() == "empty"


def use_functions_that_were_imported_by_name():
    imported_earlier("best.pt")
    with tarfile.open("train.log", "w") as archive:
        archive.add("runs")
    with tempfile.NamedTemporaryFile(dir=".") as file:
        assert os.path.exists(file.name)
    assert sorted(os.listdir()) == ["latest", "runs", "train.log"]


def change_attributes_and_write_to_a_hard_link():
    os.chmod("best.pt", 0o400)
    Path("train.log").touch()
    os.link("best.pt", "link.pt")
    Path("link.pt").write_text("empty")
    assert Path("link.pt").read_text() == "empty"


def write_past_the_stand_ins():
    with pytest.raises(PermissionError, match="memest keeps this file"):
        os.unlink.__wrapped__("best.pt")
    with pytest.raises(PermissionError, match="memest keeps this file"):
        io.FileIO("best.pt", "w")


@pytest.mark.parametrize(
    "steps",
    [
        work_in_a_new_folder,
        use_functions_that_were_imported_by_name,
        change_attributes_and_write_to_a_hard_link,
        write_past_the_stand_ins,
    ],
)
def test_the_steps_hold_and_leave_the_project_alone(protected, steps):
    protected(steps)
