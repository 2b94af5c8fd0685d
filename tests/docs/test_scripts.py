import shlex

import memest
from memest.cli import main
from tests.docs.pages import ROOT, blocks


def test_the_commands_of_the_how_to_give_what_it_says(warm, tmp_path, capsys):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    answers = []
    for command in "".join(blocks("docs/how-to/script-out-of-memory.md", "sh")).splitlines():
        answers.append((main(shlex.split(command)[1:]), capsys.readouterr().out))
    (too_large, report), (fit, _), (with_amp, _), (leaking, leak) = answers
    assert (too_large, fit, with_amp, leaking) == (1, 0, 0, 1)
    assert "The peak of each kind of step" in report and "Alive at the peak" in report
    assert "80.0 MiB a step" in leak  # 32 x 10 x 256 x 256 scores of 4 bytes


def test_the_python_example_runs(warm, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (cell := tmp_path / "cell.py").write_text(blocks("docs/scripts.md", "python")[0])
    results, estimate = [], memest.estimate
    monkeypatch.setattr(memest, "estimate", lambda *args, **kwargs: results.append(estimate(*args, **kwargs)))
    exec(compile(cell.read_text(), cell, "exec"), {"__name__": "__main__"})
    assert [(each.batch, each.verdict.fits) for each in results] == [(32, True), (256, True)]
