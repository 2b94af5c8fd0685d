"""Snapshots, checked by a replay of their own and by PyTorch's tools."""

import io
import os
import pickle
import pickletools
import pty
import subprocess
import sys
from bisect import bisect_right, insort
from pathlib import Path

import pytest

import memest
from memest.cli import main
from tests.from_torch.configs import save_config  # noqa: F401
from tests.models import example

# All that the unpickler in PyTorch's MemoryViz.js knows.
VIEWER_OPCODES = {
    *("PROTO", "FRAME", "STOP", "MARK", "MEMOIZE", "BINPUT", "LONG_BINPUT", "BINGET", "LONG_BINGET", "NONE", "NEWTRUE"),
    *("NEWFALSE", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "SHORT_BINUNICODE", "BINUNICODE", "EMPTY_LIST"),
    *("LIST", "APPEND", "APPENDS", "EMPTY_DICT", "DICT", "SETITEM", "SETITEMS", "EMPTY_TUPLE", "TUPLE", "TUPLE1"),
    *("TUPLE2", "TUPLE3"),
}
SCRIPT = """\
import torch
from torch import nn
model = nn.Sequential(nn.Sequential(nn.Linear(1024, 4096), nn.ReLU()), nn.Linear(4096, 16)).cuda()
for _ in range(3):
    x_start = torch.randn(8192, 1024, device="cuda")
    model(x_start).sum().backward()
    torch.cuda.empty_cache()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    doubled = 2 * x_start
with torch.cuda.stream(torch.cuda.Stream()):
    halved = x_start / 2
"""
FILES = {
    "default": {},
    "before 2.13": {"torch_version": "2.11"},
    "expandable": {"allocator": "expandable-segments"},
    "short of memory": {"memory": "2400MiB", "context": 0},
    "expandable and short": {"memory": "1900MiB", "context": 0, "allocator": "expandable-segments"},
    "too large": {"memory": "1GiB"},
    "onnxruntime": {"runtime": "onnxruntime"},
    "keep-all": {"runtime": "keep-all"},
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def viz():
    return pytest.importorskip("torch.cuda._memory_viz")


class Ranges:
    """A set of addresses. Adding some that it has, or removing some that it lacks, fails."""

    def __init__(self):
        self.edges, self.size, self.most = [], 0, 0

    def has(self, start, size, inside=True):
        at = bisect_right(self.edges, start)
        return at % 2 == inside and (at == len(self.edges) or start + size <= self.edges[at])

    def change(self, start, size, adds):
        assert start > 0 and size > 0 and start + size < 2**53 and self.has(start, size, not adds)
        for edge in (start, start + size):
            self.edges.remove(edge) if edge in self.edges else insort(self.edges, edge)
        self.size += size if adds else -size
        self.most = max(self.most, self.size)


def checked(result):
    """Replays the trace. It must reach the report's peaks, and end in the state that the segments give."""
    assert {opcode.name for opcode, _, _ in pickletools.genops(result.snapshot)} <= VIEWER_OPCODES
    assert result.snapshot[:2] == b"\x80\x04"
    snapshot, blocks, segments = pickle.loads(result.snapshot), Ranges(), Ranges()
    (trace,) = snapshot["device_traces"]
    for entry in trace:
        action, place = entry["action"], (entry["addr"], entry["size"])
        if action in ("alloc", "free_completed"):
            assert segments.has(*place)
            blocks.change(*place, action == "alloc")
        elif action.startswith("segment"):
            assert blocks.has(*place, inside=False)
            segments.change(*place, action in ("segment_alloc", "segment_map"))
    assert (blocks.most, segments.most) == (result.peak.allocated, result.peak.reserved)
    for segment in snapshot["segments"]:
        segments.change(address := segment["address"], segment["total_size"], False)
        for block in segment["blocks"]:
            assert block["address"] == address
            address += block["size"]
            if block["state"] == "active_allocated":
                blocks.change(block["address"], block["size"], False)
        assert address == segment["address"] + segment["total_size"]
    assert blocks.size == segments.size == 0
    assert "unknown" in {entry.get("category") for entry in trace}  # the viewer fails without one
    return snapshot


@pytest.mark.parametrize("case", FILES)
def test_a_files_snapshot_replays_to_its_report(case):
    result = memest.estimate(example("vgg16_trunk"), "4x3x512x512", snapshot=True, **FILES[case])
    actions = {entry["action"] for entry in checked(result)["device_traces"][0]}
    assert "short" not in case or actions & {"segment_free", "segment_unmap"}


def test_so_does_that_of_a_pick_and_of_the_drivers_pool(monkeypatch):
    checked(memest.fit(example("vgg16_trunk"), "1x3x512x512", gpu="t4", snapshot=True))
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")
    checked(memest.estimate(example("vgg16_trunk"), "4x3x512x512", snapshot=True))


@pytest.mark.parametrize("case", ["default", "expandable", "onnxruntime"])
def test_pytorchs_tools_read_it(viz, case):
    result = memest.estimate(example("vgg16_trunk"), "4x3x512x512", snapshot=True, **FILES[case])
    snapshot = pickle.loads(result.snapshot)
    assert f"total_reserved: {viz.Bytes(result.peak.reserved)}" in viz.segsum(snapshot)
    assert case == "expandable" or ("cudaMalloc(" in (listing := viz.trace(snapshot)) and "MEM[" not in listing)
    for flame_graph in (viz.segments, viz.memory):
        assert sum(int(line.split()[-1]) for line in flame_graph(snapshot, str).splitlines()) == result.peak.reserved
    assert "snapshot.pickle" in viz.trace_plot(snapshot) and "snapshot.pickle" in viz.segment_plot(snapshot)


def test_a_scripts_frames_are_its_layers_and_lines(viz):
    Path("train.py").write_text(SCRIPT)
    snapshot = checked(memest.estimate("train.py", snapshot=True))
    made = [entry for entry in snapshot["device_traces"][0] if entry["action"] == "alloc"]
    hidden = next(entry for entry in made if entry["size"] == 8192 * 4096 * 4)
    assert viz._frames_fmt(hidden["frames"]) == [
        "tensor:0:activations, 8192x4096 float32, addmm",
        "layer:1:0.0 (Linear)",
        "module:0:0",
        "train.py:6:model(x_\u2060start).sum().backward()",
        "step:1:first step, forward",
    ]
    assert any(segment["stream"] for segment in snapshot["segments"])
    assert any(segment["segment_pool_id"] != (0, 0) for segment in snapshot["segments"])


def test_a_module_and_a_model_by_name_have_one(save_config):  # noqa: F811
    module = pytest.importorskip("torch").nn.TransformerEncoderLayer(64, 4)
    for model, inputs, layer in ((module, "8x16x64", "linear1"), (save_config(), "2x64", "model.layers.1.mlp")):
        trace = checked(memest.estimate(model, inputs, snapshot=True))["device_traces"][0]
        assert any(frame["name"].startswith(layer) for entry in trace for frame in entry["frames"])


def test_a_file_needs_no_torch_and_may_go_down_a_pipe():
    code = "import sys, memest.cli as c; sys.modules['torch'] = None; sys.exit(c.main())"
    output = subprocess.check_output([sys.executable, "-c", code, example("unet"), "--format", "snapshot"])
    assert pickle.load(stream := io.BytesIO(output))["segments"] and not stream.read()


def test_only_memests_own_pickle_is_replaced(capsys):
    model = str(example("vgg16_trunk"))
    assert main([model, "-o", "step.pickle"]) == 0 and "memory_viz" in capsys.readouterr().err
    first = Path("step.pickle").read_bytes()
    assert main([model, "-i", "1x5", "-o", "step.pickle"]) == 2 and Path("step.pickle").read_bytes() == first
    assert main([model, "-b", "3", "-o", "step.pickle"]) == 0 and Path("step.pickle").read_bytes() != first
    kept = {"data.pkl": pickle.dumps([1], 0), "real.pickle": pickle.dumps({"segments": []}), "d.p": pickle.dumps(1)}
    for name, content in kept.items():
        Path(name).write_bytes(content)
        os.symlink(name, link := f"{name}.txt")
        assert [main([model, "-o", output]) for output in (name, link)] == [2, 2]
        assert Path(name).read_bytes() == content and "memest didn't write" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["compare missing.onnx", "verify missing.onnx", "gpus", "diff a.json b.json"])
def test_other_commands_refuse_it_before_they_start(command, capsys):
    assert main([*command.split(), "-o", "step.pickle"]) == 2 and not os.listdir()
    assert "writes no .pickle file" in capsys.readouterr().err


def test_it_never_goes_to_a_terminal(monkeypatch, capsys):
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        for output in ([], ["-o", "-"], ["-o", os.ttyname(terminal)]):
            assert main(["missing.onnx", "--format", "snapshot", *output]) == 2
            assert "is binary" in capsys.readouterr().err
    os.close(screen)
