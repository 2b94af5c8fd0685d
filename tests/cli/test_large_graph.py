"""What the command line says about a graph that is too large for unasked advice."""

from pathlib import Path

from memest.cli import main

RESNET = Path(__file__).parents[2] / "models" / "resnet50.onnx"


def test_a_large_graph_that_does_not_fit_offers_advice_once(monkeypatch, capsys):
    monkeypatch.setattr("memest.from_onnx.front_end.LARGE_GRAPH", 10)
    assert main([str(RESNET), "--batch=4096", "--gpu=t4"]) == 1
    assert "".join(capsys.readouterr()).count("--advise") == 1
