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

from memest.running.protection import protect_files
from tests.running.running import make_project, snapshot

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


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(make_project(tmp_path / "project"))
    before = snapshot(tmp_path / "project")
    yield tmp_path / "project"
    assert snapshot(tmp_path / "project") == before


@pytest.mark.parametrize("seed", range(32))
def test_the_script_sees_what_it_would_on_a_real_disk(seed, project, tmp_path):
    with protect_files(tmp_path / "scratch"):
        seen = play(seed)
    os.chdir(make_project(tmp_path / "real"))
    assert seen == play(seed)


def test_the_script_can_work_in_a_folder_that_it_made(project, tmp_path):
    with protect_files(tmp_path / "scratch"):
        os.makedirs("outputs/today")
        os.chdir("outputs/today")
        Path("../../best.pt").write_text("empty")
        Path("log").write_text("one")
        assert os.getcwd() == str(project / "outputs/today")
        assert glob.glob("../*/log") == ["../today/log"]
        assert list(project.glob("outputs/*/log")) == [project / "outputs/today/log"]
        assert (project / "best.pt").read_text() == "empty"
    assert os.getcwd() == str(project)


def test_functions_that_were_imported_by_name_are_covered(project, tmp_path):
    with protect_files(tmp_path / "scratch"):
        imported_earlier("best.pt")
        with tarfile.open("train.log", "w") as archive:
            archive.add("runs")
        with tempfile.NamedTemporaryFile(dir=".") as file:
            assert os.path.exists(file.name)
        assert sorted(os.listdir()) == ["latest", "runs", "train.log"]


def test_attributes_and_hard_links_leave_the_original_alone(project, tmp_path):
    with protect_files(tmp_path / "scratch"):
        os.chmod("best.pt", 0o400)
        Path("train.log").touch()
        os.link("best.pt", "link.pt")
        Path("link.pt").write_text("empty")


def test_a_write_that_cannot_be_redirected_is_refused(project, tmp_path):
    held = [os.unlink]
    with protect_files(tmp_path / "scratch"):
        with pytest.raises(PermissionError, match="memest keeps this file"):
            held[0]("best.pt")
        with pytest.raises(PermissionError, match="memest keeps this file"):
            io.FileIO("best.pt", "w")


def test_a_download_cache_gains_files_and_loses_none(project, tmp_path, monkeypatch):
    cache = tmp_path / "hf"
    (cache / "hub").mkdir(parents=True)
    (cache / "hub/old").write_text("old")
    monkeypatch.setenv("HF_HOME", str(cache))
    with protect_files(tmp_path / "scratch"):
        (cache / "hub/model").mkdir()
        (cache / "hub/model/blob.incomplete").write_text("new")
        (cache / "hub/model/blob.incomplete").rename(cache / "hub/model/blob")
        (cache / "hub/old").unlink()
        (cache / "datasets/generator/default").mkdir(parents=True)
        (cache / "datasets/generator/default/train.arrow").write_text("computed from empty weights")
        (cache / "hub/cache-1f.arrow").write_text("computed from empty weights")
    files = {str(path.relative_to(cache)): path.read_text() for path in cache.rglob("*") if path.is_file()}
    assert files == {"hub/old": "old", "hub/model/blob": "new"}


def test_the_process_is_left_as_it_was(project, tmp_path):
    def state():
        return open, os.stat, imported_earlier, dict(os.environ), tempfile.gettempdir()

    before = state()
    with pytest.raises(ZeroDivisionError), protect_files(tmp_path / "scratch"):
        kept = os.mkdir
        print(1 / 0)
    assert state() == before
    kept(tmp_path / "afterwards")
    assert (tmp_path / "afterwards").is_dir()
