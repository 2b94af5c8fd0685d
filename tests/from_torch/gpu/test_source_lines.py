import os
import runpy

import pytest

from memest.from_torch.gpu.record.source_lines import is_user_file, shown_name


@pytest.mark.parametrize(
    ("path", "others", "shown"),
    [
        ("/p/a/only_one.py", ["/p/a/only_one.py", "/p/b/not_only_one.py"], "only_one.py"),
        ("/p/a/twice.py", ["/p/b/twice.py"], "a/twice.py"),
        ("/p/twice.py", ["/p/b/twice.py"], "p/twice.py"),
        ("/p/a/x/twice.py", ["/p/b/x/twice.py", "/p/c/twice.py"], "a/x/twice.py"),
        ("/p/a/twice.py", ["/p/b/../a/twice.py", "/env/site-packages/timm/twice.py"], "twice.py"),
        ("/env/site-packages/timm/twice.py", ["/p/twice.py"], "timm/twice.py"),
        ("/env/site-packages/torch/twice.py", [], ""),
    ],
)
def test_a_file_is_shown_with_just_enough_of_its_path(path, others, shown):
    assert shown_name(os.path.normpath(path), [*map(os.path.normpath, others)]) == shown.replace("/", os.sep)


def test_lines_of_files_with_one_name_stay_apart(recorder, tmp_path):
    for folder, size in (("a", 100), ("b", 200)):
        (tmp_path / folder).mkdir()
        code = f"x = torch.empty({size}).cuda()\ntorch.nn.Parameter(x).sum().item(), x.view(10, -1).to_sparse_bsr(2)"
        (tmp_path / folder / "twice.py").write_text(f"import torch\n{code}")
        runpy.run_path(str(tmp_path / folder / "twice.py"))
    recording, (a, b) = recorder.finish(), (os.path.join(folder, "twice.py") for folder in "ab")
    sources = {buffer.size: buffer.origin.source for _, buffer, _, _ in recording.events}
    assert (sources[400], sources[800]) == (f"{a}:2", f"{b}:2")
    assert "(100)" in recording.source_lines[f"{a}:2"] and "(200)" in recording.source_lines[f"{b}:2"]
    assert recording.assumptions[0].endswith(f": {a}:3, {b}:3.")
    assert [text.split(" at ")[1].split()[0] for text in recording.doubts] == [f"{a}:3", f"{b}:3"]


def test_a_package_that_pip_put_in_any_folder_is_a_library(tmp_path, monkeypatch):
    (tmp_path / "plots-1.0.dist-info").mkdir()
    (tmp_path / "plots-1.0.dist-info" / "RECORD").write_text("plots/__init__.py,sha256=x,0\nsingle.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    owners = [is_user_file(str(tmp_path / name)) for name in ("plots/axes.py", "single.py", "train.py", "my/plots.py")]
    assert owners == [False, False, True, True]
