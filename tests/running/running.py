import os
import subprocess
import sys
import textwrap

_PROTECTED = """
import runpy, sys
from memest.running.protection import protect_files
with protect_files(sys.argv[1], for_good=sys.argv[2] == "True") as protected:
    runpy.run_path(sys.argv[3], run_name="__main__")
print(*protected.notes(), file=sys.stderr)
"""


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


def run_protected(tmp_path, code, for_good=True, **variables):
    """Runs the code in a project folder, checks that the folder is unchanged, and returns the finished process."""
    project = tmp_path / "project"
    if not project.exists():
        make_project(project)
    (project / "train.py").write_text(textwrap.dedent(code))
    before = snapshot(project)
    command = [sys.executable, "-c", _PROTECTED, tmp_path / "scratch", str(for_good), project / "train.py"]
    environment = {**os.environ, "HF_HOME": str(tmp_path / "hf"), "TORCH_HOME": str(tmp_path / "torch"), **variables}
    finished = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True, timeout=600)
    assert snapshot(project) == before
    assert finished.returncode == 0, finished.stderr
    return finished
