"""The batch, the precision and the lines that a report names, when a library runs the loop."""

import subprocess
import sys

import pytest

import memest

LOADER = """
from torch.utils.data import DataLoader
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(8, 8)
    def forward(self, images, boxes):
        return self.inner(images).sum() + self.inner(boxes).repeat(1, 99).sum()
net = Net().cuda()
"""


@pytest.mark.parametrize(
    ("loop", "batch"),
    [
        ("for x in DataLoader(torch.zeros(999, 8), 16): run(x)", 16),  # the boxes take more memory than the images
        ("for x in DataLoader(torch.zeros(16, 8), 16): run(x)", 16),
        ("for x in DataLoader(torch.zeros(999, 8), 16): run(x.repeat(3, 1))", 16),
        ("for x in DataLoader(torch.zeros(9, 99999, 8), 1): run(x[0])", 99999),
        ("next(iter(DataLoader(torch.zeros(99, 8), 5)))\nfor _ in range(9): run(torch.zeros(99999, 8))", 99999),
    ],
)
def test_the_batch_is_that_of_the_loader_that_feeds_the_model(estimate, loop, batch):
    run = 'def run(x): net(x.cuda(), torch.zeros(123, 8, device="cuda")).backward()\n'
    assert estimate(LOADER + run + loop).batch == batch


@pytest.mark.parametrize(("enabled", "precision"), [(True, "amp-fp16"), (False, "fp32")])
def test_autocast_inside_the_called_module_is_seen(estimate, enabled, precision):
    script = f"""
    model.forward = torch.autocast("cuda", torch.float16, enabled={enabled})(model.forward)
    nn.Sequential(model)(torch.zeros(4, 256, device="cuda")).sum().backward()
    with torch.autocast("cuda", torch.bfloat16):
        pass
    """
    assert estimate(script).step.precision == precision


LIBRARY = """\
import torch
class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).repeat(1, 64)
def train():
    model, kept = Net(256, 256).cuda(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(10**6):
        kept.append(model(torch.zeros(64, 256, device="cuda")))
        kept[-1].sum().backward()
        optimizer.step()
"""


@pytest.fixture
def installed(tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "coach.py").write_text(LIBRARY)
    return f"import sys, torch; sys.path.append({str(folder)!r}); import coach\n"


def test_a_line_that_holds_the_whole_job_is_named_with_the_librarys(estimate, installed):
    result = estimate("coach.train()", prelude=installed)
    line = "coach.py:4 (from train.py:2)"
    assert result.leak.source == result.largest_tensors[0].source == line
    assert result.peak.source.endswith("(from train.py:2)") and "repeat(1, 64)" in result.source_lines[line]


def test_a_line_that_calls_a_librarys_model_is_named_alone(estimate, installed):
    result = estimate("coach.Net(256, 256).cuda()(torch.zeros(4096, 256).cuda())", prelude=installed)
    assert result.peak.source == "train.py:2" and "coach.Net" in result.source_lines["train.py:2"]


def test_a_console_script_is_no_file_of_the_users(tmp_path):
    for folder in ("bin", "site-packages/coach-1.dist-info"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "site-packages/coach-1.dist-info/RECORD").write_text("coach.py,,\n../bin/coach,,\n")
    (tmp_path / "site-packages/coach.py").write_text(
        "from memest.from_torch.gpu.record.source_lines import SourceLines, innermost_line, shown_line\n"
        "lines = SourceLines(); lines.note_call_of_model(); line = lines.user_line()\n"
        "print(lines.shown_names()[line], shown_line(innermost_line()))\n"
    )
    printed = {}
    for name in ("coach", "mine"):
        (script := tmp_path / "bin" / name).write_text(
            f"import sys; sys.path.append({str(tmp_path / 'site-packages')!r}); import coach"
        )
        printed[name] = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    assert printed == {"coach": "coach.py:2 coach.py:3\n", "mine": "coach.py:2 (from mine:1) mine:1\n"}


def test_weights_that_fsdp_casts_count_as_mixed_precision(estimate, tmp_path):
    (tmp_path / "train.py").write_text("""
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
torch.distributed.init_process_group("nccl")
model = torch.nn.Sequential(torch.nn.Linear(64, 64)).cuda()
fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
model(torch.zeros(8, 64, device="cuda")).sum().backward()
""")
    command = memest.Command("torchrun --nproc_per_node 2 train.py")
    assert memest.estimate(command, gpu="h100", torch_version="2.11").step.precision == "amp-bf16"


@pytest.mark.parametrize("steps", [200, 20_000])
def test_every_leaked_tensor_is_counted_among_the_largest(estimate, steps):
    result = estimate(f"kept = []\nfor _ in range({steps}):\n    step()\n    kept.append(torch.ones(1 << 18).cuda())")
    assert (result.largest_tensors[0].size, result.largest_tensors[0].count) == (1 << 20, pytest.approx(steps, abs=1))
