"""`memest diff` on files as people save them, and on the reports of an earlier memest."""

import gzip
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import memest
from memest.report import render
from tests.diffing.conftest import SCRIPT
from tests.report.samples import ESTIMATE, MIB, doubted

EARLY = Path(__file__).parent / "early"
REPORT = render(ESTIMATE, "json")


@pytest.fixture(autouse=True)
def reports(models):
    Path("a.json").write_text(REPORT)


def test_the_limit_sets_the_status(run):
    run("net.onnx -b 100000 --gpu t4 -o small.json")
    run("net.onnx -b 200000 --gpu t4 -o large.json")
    Path("unsure.json").write_text(render(doubted(ESTIMATE), "json"))
    lines = ["small.json large.json", "small.json large.json --max-growth 5%", "large.json small.json --max_growth 0"]
    lines += ["--max-growth 1 GB small.json large.json", "a.json unsure.json --max-growth 5%", "a.json unsure.json"]
    assert [run(f"diff {line}")[0] for line in lines] == [0, 1, 0, 0, 1, 0]


def test_the_suffix_chooses_the_format(run):
    status, out, err = run("diff a.json a.json --max-growth 5% -o comment.md")
    assert (status, out) == (0, "") and err.startswith("Passed")
    assert Path("comment.md").read_text().startswith("#### GPU memory of net.onnx\n")
    run("diff a.json a.json -o d.json")
    assert json.loads(Path("d.json").read_text())["peak"]["after"] == ESTIMATE.peak.allocated
    assert "the output of `memest diff`" in run("diff a.json d.json")[2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.json a.json -o ./a.json", "would overwrite a.json"),
        ("a.json a.json -o d.html", "writes no .html file"),
        ("a.json a.json -f csv", "not one of table, markdown, json"),
        ("a.json", "AFTER.json"),
        ("a.json a.json a.json", "give two reports"),
        ("a.json a.json --gpu t4", "not of `memest diff`"),
        ("a.json a.json --max-growth 5", "Write 5% or 5MiB"),
        ("a.json missing.json", "can't read 'missing.json'"),
    ],
)
def test_bad_input_is_refused(run, line, message):
    status, out, err = run(f"diff {line}")
    assert (status, out) == (2, "") and message in err and Path("a.json").read_text() == REPORT


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_from_another_shell_or_editor_reads_the_same(run, encoding):
    Path("saved.txt").write_text(json.dumps(json.loads(REPORT), indent=4), encoding=encoding, newline="\r\n")
    assert run("diff a.json saved.txt") == run("diff a.json a.json")


def test_a_report_may_come_through_a_pipe(run):
    reader, writer = os.pipe()
    os.write(writer, REPORT.encode() + b" " * 5000)
    os.close(writer)
    assert run(f"diff /dev/fd/{reader} a.json") == run("diff a.json a.json")
    os.close(reader)


OTHER_FILES = {
    "an empty file": b"",
    "a pickle": pickle.dumps({"segments": []}),
    "an archive": gzip.compress(REPORT.encode()),
    "a PyTorch checkpoint": b"PK\x03\x04archive/data.pkl",
    "a safetensors file": (10).to_bytes(8, "little") + b'{"a": {}}',
    "a binary file": bytes(range(256)),
    "a Hugging Face model's config": '{"model_type": "llama"}',
    "a Jupyter notebook": '{"cells": [], "nbformat": 4}',
    "JSON of another kind": "[1, 2]",
    "a CSV table": render(ESTIMATE, "csv"),
    "a web page": render(ESTIMATE, "html").encode("utf-16"),
    "a LaTeX document": render(ESTIMATE, "latex"),
    "a report in plain text": render(ESTIMATE, "table").encode("utf-16"),
    "plain text or Markdown": render(ESTIMATE, "markdown"),
    "JSON with more text": REPORT + "memest: warning: a warning\n",
    "damaged JSON, from line 3": REPORT.replace('"model"', '<<<<<<< HEAD\n"model"'),
    "damaged JSON.": "[" * 100_000,
    "no field 'allocated'": REPORT.replace('"allocated"', '"other"'),
    "the wrong type": REPORT.replace(str(ESTIMATE.peak.allocated), "null"),
    "version '99.0.0'": re.sub('"version": ".*"', '"version": "99.0.0"', REPORT),
    "version 2,": re.sub('"version": ".*"', '"version": 2', REPORT),
}


@pytest.mark.parametrize("kind", OTHER_FILES)
def test_another_kind_of_file_is_named(run, kind):
    content = OTHER_FILES[kind]
    Path("b.json").write_bytes(content if isinstance(content, bytes) else content.encode())
    status, _, err = run("diff a.json b.json")
    assert status == 2 and kind in err and "'b.json'" in err and err.count("\n") == 1


def test_so_are_a_model_a_folder_and_memests_other_files(run):
    shutil.copy("net.onnx", "model")
    run("gpus -o gpus.json")
    run("net.onnx -o step.pickle")
    kinds = {"model": "an ONNX model", "train.py": "a Python script", ".": "a folder"}
    for name, kind in (kinds | {"gpus.json": "`memest gpus`", "step.pickle": "a memory snapshot"}).items():
        assert kind in run(f"diff {name} a.json")[2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_that_is_cut_anywhere_is_called_so(encoding):
    whole = REPORT.rstrip().encode(encoding)
    for length in range(5, len(whole), 13):
        Path("cut.json").write_bytes(whole[:length])
        with pytest.raises(memest.OptionError, match="cut short"):
            memest.diff("a.json", "cut.json")


@pytest.mark.parametrize("name", ["onnx", "fit", "compare", "script"])
def test_an_early_report_is_read(name):
    path = EARLY / f"{name}.json"
    found, fields = memest.diff(path, path, max_growth=0), json.loads(path.read_text())
    assert found.passed and found.peak.after == fields["peak"]["allocated"]
    assert found.need.after == fields["verdict"]["memory"] - fields["verdict"]["headroom"]
    assert not any((found.settings, found.layers, found.lines, found.notes))


def test_an_early_report_that_is_incomplete_never_passes():
    Path("b.json").write_text((EARLY / "script.json").read_text().replace('"incomplete": false', '"incomplete": true'))
    assert memest.diff(EARLY / "script.json", "b.json", max_growth="5%").passed is False


def test_an_early_report_of_a_file_against_todays():
    found = memest.diff(EARLY / "onnx.json", memest.estimate("net.onnx", batch=300_000, gpu="t4"))
    assert [each.name for each in found.settings if each.name != "memest"] == ["batch"]
    # MatMul saves its input, and Tanh its output.
    assert {each.name: each.growth for each in found.layers} == dict.fromkeys(("project", "squash"), 200_000 * 32 * 4)


def test_a_scripts_new_line_is_blamed():
    pytest.importorskip("torch")
    before = memest.estimate(memest.Script("train.py", ["8192"]))
    added = "memory = torch.zeros(100, 2**20, device='cuda')"
    Path("train.py").write_text(SCRIPT.replace("batch = ", f"{added}\nbatch = "))
    after = memest.estimate(memest.Script("train.py", ["8192"]))
    for earlier in (before, EARLY / "script.json"):
        found = memest.diff(earlier, after)
        assert (found.lines[0].name, found.lines[0].detail, found.lines[0].after) == ("train.py:6", added, 400 * MIB)
        assert found.layers == () or "unused" in found.layers[0].name
    assert [each.growth for each in memest.diff(before, after).lines] == [400 * MIB]


def test_it_needs_neither_torch_nor_onnx():
    code = "import sys, memest.cli as c; print(c.main(['diff', 'a.json', 'a.json']), *sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1].split()
    assert words[0] == "0" and not {"torch", "onnx"} & set(words)
