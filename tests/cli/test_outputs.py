"""No report destroys a file, and no broken stream changes the answer."""

import os
import pty
import shlex
import subprocess
import sys
import time
from dataclasses import replace
from math import ceil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from memest.cli import main, status_line
from memest.progress import report_progress
from memest.result import Coverage
from tests.report.samples import TRACEBACK
from tests.report.test_shortening import DECODER, sentences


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


@pytest.mark.parametrize("name", ["weights.npy", "weights.npz", "pytorch_model.bin", "checkpoint.pth.tar"])
def test_binary_data_stays_whatever_its_name(name, capsys):
    with open(name, "wb") as file:
        (np.save if name.endswith(".npy") else np.savez)(file, np.ones(4))
    before = Path(name).read_bytes()
    assert main(["net.onnx", "-o", name]) == 2 and "holds data" in capsys.readouterr().err
    assert Path(name).read_bytes() == before


def test_a_report_that_powershell_saved_can_be_replaced():
    Path("report.txt").write_text("net.onnx\n", encoding="utf-16")
    assert main(["net.onnx", "-o", "report.txt"]) == 0 and Path("report.txt").read_bytes().startswith(b"net.onnx")


def test_the_config_of_a_pipelines_part_stays(capsys):
    Path("sd/unet").mkdir(parents=True)
    for name in ("sd/model_index.json", "sd/unet/config.json"):
        Path(name).write_text("{}")
    assert main(["sd", "-o", "sd/unet/config.json"]) == 2 and "could overwrite a model" in capsys.readouterr().err


@pytest.mark.parametrize("columns", [80, 100, 160])
def test_warnings_and_a_traceback_count_among_the_80_lines(monkeypatch, capsys, columns):
    crashed = replace(DECODER, warnings=sentences("Warning", 3), coverage=Coverage(3, "", TRACEBACK))
    monkeypatch.setattr("memest.cli.commands._call", lambda *_, **__: crashed)
    monkeypatch.setenv("COLUMNS", str(columns))
    main(["train.py"])
    out, err = capsys.readouterr()
    assert "Warning 2" in err and "Traceback" in err
    assert sum(max(ceil(len(line) / columns), 1) for line in (out + err).splitlines()) <= 80
