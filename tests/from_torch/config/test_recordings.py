"""A few of the H100's recordings in benchmarks/language_accuracy, one for each mechanism."""

import json

import pytest

from tests.docs.pages import ROOT

pytest.importorskip("transformers")
pytest.importorskip("peft")
pytest.importorskip("bitsandbytes")

FOLDER = ROOT / "benchmarks" / "language_accuracy"
RECORDED = {row["command"]: row for row in map(json.loads, (FOLDER / "h100.jsonl").read_text().splitlines())}


@pytest.fixture
def estimated(monkeypatch, tmp_path):
    from benchmarks.language_accuracy.score import estimated

    monkeypatch.setenv("MODEL", str(tmp_path))
    return lambda command: estimated(command, tmp_path)


@pytest.mark.parametrize(
    "command",
    [
        "gemma3 --input 1x1024 --precision bf16 --optimizer adamw-8bit",
        "mistral --input 4x256 --precision bf16 --generate 400",
        "qwen3 --input 2x1024 --precision amp-bf16 --lora 32 --quantize nf4",
        "phi --input 2x512 --precision bf16 --devices 2 --parallel ddp",
        "olmoe --input 2x1024 --precision amp-bf16 --devices 8 --parallel fsdp --checkpoint auto",
        "scripts/qlora.py -- --bits 8",
    ],
)
def test_the_estimate_is_what_the_h100_measured(estimated, command):
    answer = estimated(command)
    assert answer["allocated"] == pytest.approx(RECORDED[command]["allocated"], rel=0.005)
    assert answer["process"] == pytest.approx(RECORDED[command]["process"], rel=0.02)
