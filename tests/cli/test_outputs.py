"""No report destroys a file, and no broken stream changes the answer."""

import os
import pty
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from memest.cli import main, status_line
from memest.progress import report_progress
from tests.report.test_shortening import DECODER


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", 32]) for name in "xy")
    weight = numpy_helper.from_array(np.ones((32, 32), np.float32), "w")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "net", [x], [y], [weight])
    onnx.save(helper.make_model(graph), "net.onnx", save_as_external_data=True, location="weights")


def shell(line):
    return subprocess.run(f"{shlex.quote(sys.executable)} -m memest {line}", shell=True, capture_output=True, text=True)


@pytest.mark.parametrize("output", ["weights", "./weights", "soft.txt", "hard.txt", "model.txt"])
def test_no_file_of_the_model_is_overwritten(output, capsys):
    os.symlink("weights", "soft.txt")
    os.link("weights", "hard.txt")
    os.symlink("net.onnx", "model.txt")
    before = Path(output).read_bytes()
    assert main(["net.onnx", "-o", output]) == 2
    assert Path(output).read_bytes() == before and "could overwrite a model" in capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    ["llama -o llama/config.json", "llama/config.json -o llama/tokenizer.json", "a.py -o c.json -- --cfg=c.json"],
)
def test_nor_is_a_file_of_a_config_or_a_script(line, capsys):
    Path("llama").mkdir()
    for name in ("llama/config.json", "llama/tokenizer.json", "c.json", "a.py"):
        Path(name).write_text("{}")
    assert main(line.split()) == 2 and "could overwrite a model" in capsys.readouterr().err


def test_a_read_only_file_stays():
    Path("kept.txt").write_text("kept")
    Path("kept.txt").chmod(0o444)
    assert (main(["net.onnx", "-o", "kept.txt"]), Path("kept.txt").read_text()) == (2, "kept")


@pytest.mark.parametrize("redirection", ["/dev/stderr 2>>log", "/dev/fd/3 3>>log", "log >>log"])
def test_a_log_behind_a_stream_is_appended_to(redirection):
    Path("log").write_text("earlier\n")
    assert shell(f"net.onnx -o {redirection}").returncode == 0
    assert Path("log").read_text().startswith("earlier\nnet.onnx")


@pytest.mark.parametrize(
    ("redirection", "status"), [(">&-", 2), (">/dev/full", 2), (">&- 2>&-", 2), ("2>&-", 0), ("2>/dev/full", 0)]
)
def test_a_closed_or_full_stream_is_never_taken_for_a_verdict(redirection, status):
    done = shell(f"net.onnx --mode infer --optimizer sgd {redirection}")
    assert done.returncode == status and "internal error" not in done.stderr


def test_slow_work_shows_progress_on_a_terminal(monkeypatch):
    screen, terminal = pty.openpty()
    monkeypatch.setattr(status_line, "QUIET_SECONDS", 0.0)
    with open(terminal, "w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        with status_line.status_line():
            report_progress("Trying batch 8")
            shown = b""
            while b"Trying batch 8" not in shown:
                time.sleep(0.05)
                shown += os.read(screen, 4096)
        assert os.read(screen, 4096).endswith(b" \r")
    os.close(screen)


def test_the_terminal_gets_a_short_report_on_code_and_a_file_gets_all_of_it(monkeypatch, capsys):
    monkeypatch.setattr("memest.cli.commands._call", lambda *_, **__: DECODER)
    monkeypatch.setenv("COLUMNS", "100")

    def printed(*options):
        assert main(["train.py", *options]) == 0
        return capsys.readouterr().out

    assert len(printed().splitlines()) <= 80 < len(DECODER.layers) < len((whole := printed("--full")).splitlines())
    printed("-o", "report.txt")
    assert Path("report.txt").read_text(encoding="utf-8") == whole
