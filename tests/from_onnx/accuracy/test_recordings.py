"""Estimates against native PyTorch models recorded on an H100 with torch 2.11; benchmarks/README.md has the method."""

import json
import lzma
import statistics
from functools import cache
from pathlib import Path

import onnx
import pytest

import memest
from tests.models import ROOT, example

HERE = Path(__file__).parent
ZOO_GRAPHS = {path.name.split(".")[0]: path for path in (HERE / "graphs").iterdir()}
SETTINGS = ("mode", "precision", "optimizer", "loss", "batch", "freeze", "checkpoint", "allocator", "accumulate")


def recorded(path):
    cases = map(json.loads, path.read_text().splitlines())
    return [case for case in cases if case["model"] in ZOO_GRAPHS or example(case["model"]).exists()]


PEAKS = recorded(HERE / "example_peaks.jsonl") + recorded(ROOT / "benchmarks/accuracy/zoo_peaks.jsonl")
PEAKS += recorded(ROOT / "benchmarks/accuracy/sweep_peaks.jsonl")
LIMITS = recorded(ROOT / "benchmarks/accuracy/zoo_limits.jsonl")


@cache
def graph(name):
    return (
        onnx.load_from_string(lzma.decompress(ZOO_GRAPHS[name].read_bytes())) if name in ZOO_GRAPHS else example(name)
    )


def call(function, case, **more):
    inputs = {name: (1, *shape) for name, shape in case["inputs"].items()}
    settings = {name: case[name] for name in SETTINGS if name in case}
    return function(graph(case["model"]), inputs, torch_version="2.11", gpu="h100", **settings, **more)


@cache
def errors(index):
    peak = call(memest.estimate, PEAKS[index]).peak
    return {name: abs(getattr(peak, name) / PEAKS[index][name] - 1) for name in ("allocated", "process")}


def name_of(case):
    return "-".join(str(case[name]) for name in ("model", *SETTINGS, "cap") if name in case)


@pytest.mark.parametrize("index", range(len(PEAKS)), ids=map(name_of, PEAKS))
def test_allocated(index):
    assert errors(index)["allocated"] < (0.02 if PEAKS[index]["mode"] == "train" else 0.12)


@pytest.mark.parametrize("mode", ["train", "infer"])
@pytest.mark.parametrize(("figure", "median", "ninetieth"), [("allocated", 0.002, 0.06), ("process", 0.01, 0.1)])
def test_the_spread_of_the_errors(mode, figure, median, ninetieth):
    found = [errors(index)[figure] for index, case in enumerate(PEAKS) if case["mode"] == mode]
    assert statistics.median(found) < median
    assert statistics.quantiles(found, n=10)[-1] < ninetieth


@pytest.mark.parametrize("case", LIMITS, ids=name_of)
def test_a_pick_ran_and_wastes_little(case):
    batch = call(memest.fit, case, memory=case["cap"], context=0).batch
    assert 0.8 * case["largest_batch"] <= batch <= case["largest_batch"]
