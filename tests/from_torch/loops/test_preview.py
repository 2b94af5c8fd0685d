"""Loops that load their own data. One item is far larger than the rest, so the peak shows whether it ran."""

import numpy as np
import pytest
from PIL import Image

from memest.units import GIB

DATA = """
import random, numpy as np
class Rows:
    def __len__(self): return 600
    def __getitem__(self, at): return torch.zeros(1024 if at == 457 else {usual}, 256)
rows = Rows()
class Net(nn.Linear):
    def forward(self, x):
        spike(len(x))
        return super().forward(x)
net = Net(256, 256).cuda()
def train(x):
    loss = net(x.cuda()).sum()
    loss.backward()
    optimizer.step()
    return loss
"""
BY_INDEX = {
    "range": "for i in range(len(rows)): train(rows[i])",
    "permutation": "for i in np.random.permutation(600): train(rows[i])",
    "tensor of indices": "for i in torch.randperm(600): train(rows[i.item()])",
    "list by tensor": "rows = [rows[i] for i in range(600)]\nfor i in torch.randperm(600).split(1): train(rows[i])",
    "torch draws": "for _ in range(3000): train(rows[torch.randint(600, ()).item()])",
    "own generator": "rng = np.random.default_rng(0)\nfor _ in range(3000): train(rows[rng.integers(600, size=2)[0]])",
    "joined": "for i in range(0, 600, 2): train(nn.utils.rnn.pad_sequence([rows[j] for j in (i, i + 1)])[:, 0])",
    "next": "items = (rows[i] for i in range(600))\nfor _ in range(600): train(next(items))",
    "popped": "left = [rows[i] for i in range(600)]\nwhile left: train(left.pop())",
    "grouped": "owners = np.arange(600).repeat([len(rows[i]) for i in range(600)])\n"
    "for i in range(600): train(torch.zeros(len(owners), 256)[np.where(owners == i)[0]])",
    "loader of indices": "rows = [rows[i] for i in range(600)]\n"
    "for ids in torch.utils.data.DataLoader(range(600), 2): train(torch.cat([rows[i] for i in ids]))",
    "comprehension": "losses = [train(rows[i]).item() for i in range(600)]",
    "epochs": "for epoch in range(20):\n    for i in range(600): train(rows[i])",
    "parts": "for part in range(60):\n    for i in range(10): train(rows[10 * part + i])",
    "while": """
i = 0
while i < 600:
    scores: torch.Tensor = net(rows[i].cuda())
    np.asarray(scores.detach().cpu(), float).max()
    i += 1
""",
    "prefetched": """
x = rows[0].cuda()
for i in range(1, 600):
    loss = net(x).sum()
    x = rows[i].cuda()
    loss.backward()
    optimizer.step()
""",
    "method": """
class Trainer:
    def __init__(self): self.at, self.__rows = 0, rows
    def step(self):
        first, second = model(torch.zeros(2, 256, device="cuda"))
        self.at += 1
        print(f"{float(first.sum()):.2f}")
        return train(self.__rows[self.at - 1])
    def run(self, steps):
        total = 0
        for _ in range(steps):
            total += self.step().item()
            if total > 1e9: break
Trainer().run(600)
""",
}


@pytest.mark.parametrize("form", BY_INDEX)
def test_the_largest_sample_is_found_among_equal_ones(estimate, form):
    result = estimate(DATA.format(usual=4) + BY_INDEX[form])
    assert result.peak.allocated // GIB == 1 and not result.doubts
    assert result.coverage.steps < 200


def test_samples_that_differ_are_no_doubt_once_all_are_read(estimate):
    result = estimate(DATA.format(usual="4 + at // 2") + BY_INDEX["permutation"])
    assert result.peak.allocated // GIB == 1 and not result.doubts
    assert "loaded the data of all iterations" in result.coverage.summary


FROM_FILES = {
    "names": "for name in sorted(os.listdir('data')): train(picture(os.path.join('data', name)))",
    "paths": "for path in Path('data').glob('*.png'): train(picture(path))",
    "numbers": "for i in range(300): train(torch.from_numpy(np.load(f'arrays/{i}.npy')))",
    "records": """
records = [SimpleNamespace(file=path) for path in Path('data').iterdir()]
for record in records: train(picture(record.file))
""",
    "loader of names": """
for names in torch.utils.data.DataLoader([f'data/{i:03}.png' for i in range(300)], 2, shuffle=True):
    train(torch.cat([picture(name) for name in names]))
""",
}


@pytest.mark.parametrize("form", FROM_FILES)
def test_the_largest_file_is_found(estimate, tmp_path, form):
    for folder in ("data", "arrays"):
        (tmp_path / folder).mkdir()
    for at in range(300):
        pixels = np.zeros((1024 if at == 211 else 4, 256), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"data/{at:03}.png")
        np.save(tmp_path / f"arrays/{at}.npy", pixels.astype(np.float32))
    imports = "import os\nfrom pathlib import Path\nfrom types import SimpleNamespace\nfrom PIL import Image\n"
    picture = "def picture(path): return torch.tensor(np.array(Image.open(path))).float()\n"
    result = estimate(DATA.format(usual=4) + imports + picture + FROM_FILES[form])
    assert result.peak.allocated // GIB == 1 and not result.doubts


def test_data_that_differs_and_is_not_read_to_its_end_is_a_doubt(estimate):
    (doubt,) = estimate(DATA.format(usual="4 + at % 50") + BY_INDEX["range"], read_samples=1000).doubts
    assert "read_samples" in doubt


LONG = """
import itertools
class Long:
    def __len__(self): return 100_000
    def __getitem__(self, at): return torch.zeros(1024 if at == 90_000 else 4, 256)
long = Long()
def saved(at):
    np.save(f"{at}.npy", long[at].numpy())
    return f"{at}.npy"
def drawn():
    while True: yield long[random.randrange(len(long))]
from PIL import Image
class Pictures(Long):
    def __init__(self, change): self.change = change
    def __getitem__(self, at):
        return torch.tensor(np.float32(self.change(Image.new("L", (256, 1024 if at == 90_000 else 8)))))
def halved(picture): return picture.resize((256, 128 * picture.height // picture.width))
def resized(picture): return picture.resize((256, 4))
def padded(parts): return torch.stack([nn.functional.pad(x, (0, 0, 0, max(map(len, parts)) - len(x))) for x in parts])
def in_rows(parts):
    rows = torch.zeros(len(parts), max(map(len, parts)), 256)
    for row, part in zip(rows, parts): row[: len(part)] = part
    return rows
def cropped_into_rows(parts, batch=2, length=3):
    rows = np.zeros([batch, length, 256], "f4")
    for row, part in zip(rows, parts): row[:] = part[:length]
    return torch.from_numpy(rows)
def made():
    while True: yield torch.randn(4, 256)
"""
UNREAD = {
    "index": "for i in range(100_000): train(long[i])",
    "files": "for i in range(100_000): train(torch.from_numpy(np.load(saved(i))))",
    "loader": "for x in torch.utils.data.DataLoader(long): train(x[0])",
    "loader without collation": "for x in torch.utils.data.DataLoader(long, 2, collate_fn=list): train(x[0])",
    "generator": "for x in (long[i] for i in range(100_000)): train(x)",
    "next": "items = (long[i] for i in range(100_000))\nfor _ in range(100_000): train(next(items))",
    "draws": "for _, x in zip(range(100_000), drawn()): train(x)",
    "scaled by a loader": "for x in torch.utils.data.DataLoader(Pictures(halved)): train(x[0])",
    "scaled by index": "pictures = Pictures(halved)\nfor i in range(100_000): train(pictures[i])",
    "scaled by a generator": "for x in (Pictures(halved)[i] for i in range(100_000)): train(x)",
    "cropped in width": "for x in torch.utils.data.DataLoader(Pictures(lambda x: np.array(x)[:, :256])): train(x[0])",
    "padded by a loader": "for x in torch.utils.data.DataLoader(long, 2, collate_fn=padded): train(x[0])",
    "padded by index": "for i in range(50_000): train(padded([long[i], long[i + 1]])[0])",
    "padded by a generator": "for x in (padded([long[i], long[i + 1]]) for i in range(50_000)): train(x[0])",
    "padded in rows": "for i in range(50_000): train(in_rows([long[i], long[i + 1]])[0])",
    "only labels stacked": "for i in range(100_000): torch.stack([torch.ones(1), torch.ones(1)]); train(long[i])",
    "channels stacked": "for i in range(100_000): train(torch.stack([long[i]] * 3)[0])",
    "own shape": "for x in (long[i].flatten().view(len(long[i]), 256) for i in range(100_000)): train(x)",
    "frames": """
class Clips(Pictures):
    def __getitem__(self, at): return torch.cat([Pictures(resized)[0] for _ in range(256 if at == 90_000 else 8)])
for x in torch.utils.data.DataLoader(Clips(None)): train(x[0])
""",
}
ONE_SHAPE = {
    "stacked": "for i in range(50_000): train(torch.stack([long[i], long[i + 1]]))",
    "stacked by a generator": "for x in (torch.stack([long[i], long[i + 1]]) for i in range(50_000)): train(x)",
    "cropped into rows": "for i in range(50_000): train(cropped_into_rows([long[i], long[i + 1]]))",
    "rows": "for (x,) in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.zeros(9000, 256))): train(x)",
    "resized by a loader": "for x in torch.utils.data.DataLoader(Pictures(resized)): train(x[0])",
    "resized by index": "pictures = Pictures(resized)\nfor i in range(100_000): train(pictures[i])",
    "resized by a generator": "for x in (Pictures(resized)[i] for i in range(100_000)): train(x)",
    "cropped by slices": "for x in torch.utils.data.DataLoader(Pictures(lambda x: np.array(x)[:4, :256])): train(x[0])",
    "joined by a collation that refuses other shapes": """
for x in torch.utils.data.DataLoader(long, 2, collate_fn=lambda parts: torch.tensor([x.tolist() for x in parts])):
    train(x)
""",
    "tokens": "t = torch.arange(10**6)\nfor x in (t[i : i + 512].view(2, 256) for i in range(10**5)): train(x / 2)",
    "made up": "items = made()\nfor _ in range(100_000): train(next(items))",
    "made up and counted": "for x in (torch.randn(4, 256) for _ in range(100_000)): train(x)",
    "in a cycle": "for _, x in zip(range(100_000), itertools.cycle([long[i] for i in range(40)])): train(x)",
    "a few files": "names = [*map(saved, range(9))]\nfor i in range(10**5): train(torch.tensor(np.load(names[i % 9])))",
}


@pytest.mark.parametrize("form", UNREAD)
def test_data_that_is_alike_as_far_as_it_is_read_is_a_doubt(estimate, form):
    result = estimate(DATA.format(usual=4) + LONG + UNREAD[form], read_samples=2000)
    assert "read_samples" in result.doubts[0] and not result.verdict.fits


@pytest.mark.parametrize("form", ONE_SHAPE)
def test_data_that_cannot_get_larger_need_not_be_read_to_its_end(estimate, form):
    assert estimate(DATA.format(usual=4) + LONG + ONE_SHAPE[form], read_samples=2000).doubts == ()


def test_data_of_one_shape_and_an_evaluation_need_no_reading_to_the_end(estimate):
    script = """
for i in range(10**6):
    train(rows[i % 400])
    if i % 20 == 19:
        train(torch.zeros(64, 256))
"""
    result = estimate(DATA.format(usual=4) + script, read_samples=20_000)
    assert result.verdict.fits and "all had one shape" in result.coverage.summary


def test_a_large_item_that_cannot_be_skipped_to_is_a_doubt(estimate, tmp_path):
    (tmp_path / "order.txt").write_text("".join(f"{at}\n" for at in range(600)))
    script = "order = open('order.txt')\nfor _ in range(600): train(rows[int(order.readline())])"
    (doubt,) = estimate(DATA.format(usual=4) + script).doubts
    assert "couldn't skip to it" in doubt


def test_data_that_loads_only_after_a_result_is_read_is_a_doubt(estimate):
    script = """
def work(i):
    if model(torch.zeros(256, device="cuda")).sum() > 0:
        train(rows[i])
for i in range(600): work(i)
"""
    (doubt,) = estimate(DATA.format(usual=4) + script).doubts
    assert "not read ahead" in doubt


def test_the_script_sees_nothing_of_the_preview(estimate, tmp_path):
    script = """
seen = 0
for i in range(600):
    train(rows[i])
    seen += 1
    with open("log.txt", "a") as log: print(i, file=log)
assert seen == 600 and len(open("log.txt").readlines()) < 50
"""
    result = estimate(DATA.format(usual=4) + script)
    assert result.verdict.fits and not (tmp_path / "log.txt").exists()


MASKS = "masks = torch.zeros(4000, 1024, dtype=torch.bool)\nmasks[:, :5] = masks[3210] = True\n"
BY_MASK = {
    "loader": "for m in torch.utils.data.DataLoader(masks, 4): step(); spike(len(m.cuda().nonzero()))",
    "loader, on the CPU": "for m in torch.utils.data.DataLoader(masks, 4): step(); spike(len(m[m].cuda()))",
    "slices": "for i in range(0, 4000, 4): m = masks[i : i + 4].cuda(); step(); spike(len(m[m]))",
    "in the model": """
class Picker(nn.Linear):
    def forward(self, m): spike(len(m[m]))
picker = Picker(1, 1)
for i in range(0, 4000, 4): step(); picker(masks[i : i + 4].cuda())
""",
    "by indices": """
ns, tokens = masks.sum(1), torch.zeros(4000, 1024)
for ids in torch.randperm(4000).split(4): step(); spike(tokens[ids, : ns[ids].max()].cuda().shape[1])
""",
    "by a length": "ns = masks.sum(1)\nfor i in range(0, 4000, 4): step(); spike(int(ns[i : i + 4].max()))",
}


@pytest.mark.parametrize("form", BY_MASK)
def test_a_mask_that_picks_far_more_rows_than_the_first_ones_is_found(estimate, form):
    result = estimate(MASKS + BY_MASK[form])
    assert result.peak.allocated // GIB == 1 and not result.doubts


def test_data_from_another_thread_is_a_doubt(estimate):
    script = """
import queue, threading
batches = queue.Queue(2)
threading.Thread(target=lambda: [batches.put(rows[i]) for i in range(600)], daemon=True).start()
for _ in range(600): train(batches.get())
"""
    (doubt,) = estimate(DATA.format(usual=4) + script).doubts
    assert "another thread" in doubt


@pytest.mark.parametrize(("ends", "put", "get"), [("[mp.Queue(2)] * 2", "put", "get"), ("mp.Pipe()", "send", "recv")])
def test_data_from_another_process_is_a_doubt(estimate, ends, put, get):
    script = f"""
import multiprocessing as mp
here, there = {ends}
mp.get_context("fork").Process(target=lambda: [there.{put}(rows[i].numpy()) for i in range(600)], daemon=True).start()
for _ in range(600): train(torch.from_numpy(here.{get}()))
"""
    (doubt,) = estimate(DATA.format(usual=4) + script).doubts
    assert "another process" in doubt


def test_data_that_a_library_takes_from_another_process_is_a_doubt(estimate):
    script = """
import multiprocessing as mp, operator
batches = mp.Queue(2)
mp.get_context("fork").Process(target=lambda: [batches.put(rows[i].numpy()) for i in range(600)], daemon=True).start()
fetch = operator.methodcaller("get")
for _ in range(600): train(torch.from_numpy(fetch(batches)))
"""
    (doubt,) = estimate(DATA.format(usual=4) + script).doubts
    assert "another process" in doubt


GATHERING = """
import time
gathered, steps, start = [], 0, time.time()
for episode in range(3000):
    for _ in range(int(torch.randint(5, 40, ()))):
        steps += 1
        with torch.no_grad(): model(torch.zeros(256, device="cuda"))
        gathered.append(torch.zeros(8, 256))
        if {condition}:
            spike(len(torch.cat(gathered).cuda()) // 4)
            gathered = []
"""


def test_a_branch_that_uses_up_a_buffer_runs_when_the_buffer_is_full(estimate):
    result = estimate(GATHERING.format(condition="steps % 512 == 0"))
    assert result.peak.allocated // GIB == 1 and not result.doubts


def test_a_buffer_that_the_clock_empties_is_a_doubt(estimate):
    result = estimate(GATHERING.format(condition="time.time() - start > 3600"))
    assert "its buffer full" in result.doubts[0]


def test_epochs_over_shuffled_data_need_not_all_be_read(estimate):
    script = """
for epoch in range(1000):
    for pair in torch.randperm(100).view(-1, 2).tolist():
        train(torch.cat([rows[i] for i in pair]))
"""
    assert estimate(DATA.format(usual="4 + at") + script, read_samples=20_000).verdict.fits


def test_a_preview_takes_nothing_from_another_process(estimate):
    script = """
import os
reading, writing = os.pipe()
os.write(writing, bytes(range(250)) * 3)
os.close(writing)
for i in range(600): os.read(reading, 1); train(rows[i])
assert len(os.read(reading, 750)) > 700
"""
    result = estimate(DATA.format(usual=4) + script)
    assert result.peak.allocated // GIB == 1 and not result.doubts


@pytest.mark.parametrize("allowed", [{"allow_hosts": "localhost:9"}, {"allow_unguarded": True}], ids=str)
def test_there_is_no_preview_where_the_script_may_change_something_for_real(estimate, allowed):
    (doubt,) = estimate(DATA.format(usual=4) + BY_INDEX["range"], **allowed).doubts
    assert "doesn't protect" in doubt


def test_a_preview_deletes_none_of_the_users_files(estimate, tmp_path):
    for at in range(600):
        (tmp_path / f"{at}.txt").write_text(str(at))
    script = "import os\nfor i in range(600): train(rows[int(open(f'{i}.txt').read())]); os.remove(f'{i}.txt')"
    result = estimate(DATA.format(usual=4) + script)
    assert result.peak.allocated // GIB == 1 and len([*tmp_path.glob("*.txt")]) == 600
