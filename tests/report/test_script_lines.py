"""A real script's report names the lines that hold its memory."""

import pytest

import memest

SCRIPT = """import torch
model = torch.nn.Sequential(*[torch.nn.Conv2d(64, 64, 3, padding=1) for _ in range(2)]).cuda()
optimizer = torch.optim.SGD(model.parameters())
images = torch.zeros(8, 64, 64, 64).cuda()
for _ in range(3):
    loss = model(images).mean()
    loss.backward()
    optimizer.step()
model.eval()
with torch.no_grad():
    for _ in range(2):
        model(images)  # the same shapes as in training
"""


def test_each_kind_of_step_shows_its_own_line_of_code(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "train.py").write_text(SCRIPT, encoding="utf-8")
    result = memest.estimate(memest.Script(tmp_path / "train.py", ["--tag", "two words"]))
    rows = [" ".join(line.split()) for line in str(result).splitlines()]
    assert "Arguments: --tag 'two words'" in rows
    assert next(row for row in rows if row.startswith("training ")).endswith("train.py:7 loss.backward()")
    assert "train.py:12 model(images)" in next(row for row in rows if row.startswith("validation "))


def test_the_last_step_of_a_function_still_shows_its_weights():
    torch = pytest.importorskip("torch")

    def train():
        model = torch.nn.Linear(1024, 1024, bias=False).cuda()
        for rows in (8, 64):
            model(torch.zeros(rows, 1024, device="cuda")).sum().backward()

    assert memest.estimate(train).totals.weights == 1024 * 1024 * 4
