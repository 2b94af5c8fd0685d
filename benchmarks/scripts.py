"""Checks that a long script takes seconds, and that a large model takes little host memory.

    python -m benchmarks.scripts [--runs N] [--nanogpt CLONE] [--accuracy]

Times are CPU seconds of the command and its child processes, compared within this run. --nanogpt also times the
default run of a clone of github.com/karpathy/nanoGPT, uncompiled and on random tokens. --accuracy instead compares
the estimates of tests/from_torch/command/recorded with their runs on an H100.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

RECORDED = Path(__file__).parents[1] / "tests" / "from_torch" / "command" / "recorded"
MOST_TIMES_THE_IMPORT = {"90 epochs of ResNet-50": 3, "600,000 iterations of nanoGPT": 5}
MOST_HOST_GIB = 4

CLASSIFIER = """
import torch, torchvision
from torch.utils.data import DataLoader, Dataset

class Images(Dataset):
    def __init__(self, length): self.length = length
    def __len__(self): return self.length
    def __getitem__(self, index): return torch.randn(3, 224, 224), index % 1000

model = torchvision.models.resnet50().cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
for epoch in range(90):
    model.train()
    for step, (images, labels) in enumerate(DataLoader(Images(64 * 20_000), 64, shuffle=True, num_workers=2)):
        loss = torch.nn.functional.cross_entropy(model(images.cuda()), labels.cuda())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(loss.item())
    model.eval()
    with torch.no_grad():
        for images, labels in DataLoader(Images(50_000), 64, num_workers=2):
            (model(images.cuda()).argmax(1) == labels.cuda()).sum().item()
    torch.save(model.state_dict(), "last.pt")
"""

LARGE_MODEL = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM

config = LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
model = LlamaForCausalLM(config).to(torch.bfloat16).cuda()
tokens = torch.randint(1000, (1, 512)).cuda()
model(tokens, labels=tokens).loss.backward()
torch.save(model.state_dict(), "last.pt")
model.save_pretrained("last")
"""

_ESTIMATE = "-m", "memest", "--gpu=h100", "--format=json"


def run(arguments: list[str], folder: str) -> tuple[float, float, str]:
    """CPU seconds, the peak resident GiB of the largest process, and the output."""
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=output)
        usage: resource.struct_rusage = os.wait4(process.pid, 0)[2]
        output.seek(0)
        return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20, output.read()


def estimate(script: str | None, folder: str, *arguments: str) -> tuple[float, float, int]:
    """Without a script, it takes the folder's own."""
    if script:
        Path(folder, "train.py").write_text(script)
    seconds, host, output = run([*_ESTIMATE, "train.py", "--", *arguments], folder)
    report = json.loads(output)
    if report["incomplete"]:
        raise SystemExit(f"The estimate is incomplete: {report['doubts']}")
    return seconds, host, report["peak"]["breakdown"]["weights"]


def with_tokens(clone: Path, folder: Path) -> str:
    """A copy of nanoGPT that has data to train on."""
    shutil.copytree(clone, folder, ignore=shutil.ignore_patterns(".git", "*.bin"))
    for split in ("train", "val"):
        tokens = np.random.default_rng(0).integers(50_000, size=10**6, dtype=np.uint16)
        tokens.tofile(folder / "data" / "openwebtext" / f"{split}.bin")
    return str(folder)


def print_accuracy(folder: str) -> None:
    for line in (RECORDED / "peaks.jsonl").read_text().splitlines():
        real = json.loads(line)
        output = run([*_ESTIMATE, "--torch-version=2.11", str(RECORDED / real["script"])], folder)[2]
        peak = json.loads(output)["peak"]
        errors = (f"{name} {peak[name] / real[name] - 1:+.2%}" for name in ("allocated", "reserved", "process"))
        print(f"{real['script']:18}", *errors, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--nanogpt", type=Path)
    parser.add_argument("--accuracy", action="store_true")
    arguments = parser.parse_args()
    runs = range(arguments.runs)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.accuracy:
            return print_accuracy(folder)
        baseline = min(run(["-c", "import torchvision"], folder)[0] for _ in runs)
        seconds = [min(estimate(CLASSIFIER, folder)[0] for _ in runs)]
        if arguments.nanogpt:
            copy = with_tokens(arguments.nanogpt, Path(folder, "nanogpt"))
            seconds.append(min(estimate(None, copy, "--compile=False")[0] for _ in runs))
        _, host, weights = estimate(LARGE_MODEL, folder)
    timed = list(zip(MOST_TIMES_THE_IMPORT.items(), seconds))
    for (name, most), taken in timed:
        print(f"{name}: {taken:.1f} s, {taken / baseline:.1f} times the import (at most {most})")
    print(f"{weights / 2e9:.1f}B weights built on the CPU: {host:.2f} GiB of host memory (at most {MOST_HOST_GIB})")
    sys.exit(any(taken > most * baseline for (_, most), taken in timed) or host > MOST_HOST_GIB)


if __name__ == "__main__":
    main()
