"""A spike of a known size stands for whatever a late step does, so the peak shows whether that step ran."""

import os

import pytest

from memest.units import GIB, MIB

ENDLESS = {
    "range": "for _ in range(10**9): step()",
    "epochs": "for epoch in range(90):\n    for _ in range(20_000): step()",
    "while": "while True: step()",
    "count": "import itertools\nfor _ in itertools.count(): step()",
    "cycle": "import itertools\nfor rows in itertools.cycle([8, 8]): step(rows)",
    "generator": "def rows():\n    while True: yield 8\nfor each in rows(): step(each)",
    "list": "for x in [torch.zeros(8)] * 50_000: step(len(x))",
    "loader": "for x in torch.utils.data.DataLoader(range(10**7), 8, num_workers=2): step(len(x))",
    "epochs of uneven batches": "lengths = [1 + at % 7 for at in range(900)]\n"
    "loader = torch.utils.data.DataLoader(lengths, collate_fn=lambda rows: torch.zeros(rows[0]))\n"
    "for _ in range(90):\n    for x in loader: step(len(x))",
    "after a tuple that can't be sliced": "class Names(tuple):\n    def __getitem__(self, name): raise KeyError(name)\n"
    "for _ in Names('ab'): pass\nwhile True: step()",
    "comprehension": "[step(len(x)) for x in torch.utils.data.DataLoader(range(10**7), 8)]",
    "accumulation": "while True:\n    for _ in range(512): model(torch.zeros(8, 256).cuda()).sum().backward()\n"
    "    optimizer.step()",
}


@pytest.mark.parametrize("loop", ENDLESS)
def test_a_long_loop_ends_by_itself_and_the_code_after_it_runs(estimate, loop):
    result = estimate(f"{ENDLESS[loop]}\nspike(1024)")
    assert 3 <= result.coverage.steps <= 120
    assert "cut loops short" in result.coverage.summary
    assert result.peak.allocated // GIB == 1
    assert not result.incomplete and not result.coverage.error


LATE = {
    "a list that each step extends": "def parts(n):\n    made = [8] * 2\n    made.append(n)\n    return made\n"
    "for i in range(10**6):\n    for rows in parts(4): step(rows)\n    if i == 4321: spike(1024)",
    "every n steps": "for i in range(10**6):\n    step()\n    if i % 5000 == 4999: spike(1024)",
    "not a remainder": "n = 0\nwhile True:\n    step()\n    n += 1\n    if not n % 5000: spike(1024)",
    "one epoch": "for e in range(90):\n    if e == 40: spike(1024)\n    for _ in range(999): step()",
    "reversed operands": "n = 0\nwhile True:\n    step()\n    n += 64\n    if 10**7 < n: spike(1024); break",
    "a milestone": "sizes = {30: 1024}\nfor e in range(9000):\n    step()\n    if e in sizes: spike(sizes[e])",
    "a short circuit": "n = 0\nwhile True:\n    if n > 0 and n % 900 == 0: spike(1024)\n    step()\n    n += 1",
    "a schedule": "for i in range(4097): step(); spike(max(1, i - 3072))",
    "a count over epochs": "n = 0\nfor e in range(90):\n    for _ in torch.utils.data.DataLoader(range(700)):\n"
    "        step()\n        n += 1\n        if n == 5000: spike(1024)",
    "a count of updates": "n = 0\nfor i in range(10**6):\n    model(torch.zeros(8, 256).cuda()).sum().backward()\n"
    "    if (i + 1) % 64 == 0:\n        optimizer.step()\n        n += 1\n        if n % 500 == 0: spike(1024)",
    "a called function": "class Log:\n    n = 0\n    def tick(self):\n        self.n += 1\n"
    "        if self.n % 777 == 0: spike(1024)\nlog = Log()\nwhile True: step(); log.tick()",
    "a length in a list": "for n in [1] * 7000 + [1024] + [1] * 7000: step(); spike(n)",
    "a random size": "import random\nfor _ in range(9000): step(); spike(random.choice([1, 2, 3, 4, 1024]))",
    "a generator's batch": "def xs():\n    for i in range(9000): yield torch.zeros(1024 if i == 7000 else 1 + i % 3)\n"
    "for x in xs(): step(); spike(len(x))",
    "a phase": "for size in (1, 1, 1, 1024, 1):\n    for _ in range(999): step(); spike(size)",
    "a batch in a list": "xs = [torch.zeros(1)] * 9000\nxs[7000] = torch.zeros(1024)\n"
    "for i, x in enumerate(xs): step(); spike(len(x))",
    "a share of the run": "for i in range(9000):\n    step()\n    if 0.5 < i / 9000 < 0.501: spike(1024)",
    "a table": "import numpy as np\nsizes = np.ones(9000, int)\nsizes[4321] = 1024\n"
    "for i in range(9000): step(); spike(int(sizes[i]))",
    "a tensor of sizes": "sizes = torch.ones(9000).long()\nsizes[4321] = 1024\nfor n in sizes: step(); spike(int(n))",
    "an exception": "sizes = {4321: 1024}\nfor i in range(9000):\n    step()\n    try: spike(sizes[i])\n"
    "    except KeyError: pass",
    "a closure": "def every(n):\n    calls = 0\n    def is_due():\n        nonlocal calls\n        calls += 1\n"
    "        return calls == n\n    return is_due\nis_due = every(4321)\nfor _ in range(9000):\n    step()\n"
    "    if is_due(): spike(1024)",
    "a callback in a list": "calls = [lambda i: None, lambda i: i == 4321 and spike(1024)]\nfor i in range(9000):\n"
    "    step()\n    for call in calls: call(i)",
    "a table of functions": "phases = [step, step, lambda: (step(), spike(1024)), step]\n"
    "for i in range(8000): phases[i // 2000]()",
    "a phase by name": "class Phases:\n    def warm(self): step()\n    def full(self): step(); spike(1024)\n"
    "p = Phases()\nfor i in range(9000): getattr(p, 'full' if 4000 < i < 4100 else 'warm')()",
    "a counter in a model": "class Net(nn.Linear):\n    calls = 0\n    def forward(self, x):\n        self.calls += 1\n"
    "        if self.calls == 4321: spike(1024)\n        return super().forward(x)\n"
    "model = nn.Sequential(Net(256, 256)).cuda()\nfor _ in range(9000): step()",
    "a hook": "seen = [0]\ndef hook(*_):\n    seen[0] += 1\n    if seen[0] == 4321: spike(1024)\n"
    "model.register_forward_hook(hook)\nfor _ in range(9000): step()",
    "a count of samples": "seen = 0\nfor x in torch.utils.data.DataLoader(range(90_000), 10):\n    step()\n"
    "    seen += len(x)\n    if seen == 43_210: spike(1024)",
    "an iterator's count": "import itertools\nsteps = itertools.count()\nfor _ in range(9000):\n    step()\n"
    "    if next(steps) == 4321: spike(1024)",
    "an epoch counted by a handler": "loader, epoch = torch.utils.data.DataLoader(range(500)), 0\nit = iter(loader)\n"
    "for _ in range(9000):\n    try: next(it)\n    except StopIteration: it = iter(loader); epoch += 1\n"
    "    step()\n    if epoch == 9: spike(1024)",
    "a generator around a loader": "def numbered(loader):\n    for i, x in enumerate(loader): yield i, x\n"
    "for i, x in numbered(torch.utils.data.DataLoader(range(9000))):\n    step()\n    if i == 4321: spike(1024)",
    "a progress bar": "from tqdm import tqdm\nfor i, x in enumerate(tqdm(torch.utils.data.DataLoader(range(9000)))):\n"
    "    step()\n    if i == 4321: spike(1024)",
    "a data set that grows": "class Rows(torch.utils.data.Dataset):\n    size = 1\n    def __len__(self): return 900\n"
    "    def __getitem__(self, i): return torch.zeros(self.size)\nrows = Rows()\nfor e in range(90):\n"
    "    rows.size = 1024 if e == 43 else 1\n"
    "    for x in torch.utils.data.DataLoader(rows, 2): step(); spike(x.shape[1])",
    "a long sweep": "import itertools\nfor a, b in itertools.product([1, 32, 2, 4], [2, 1, 32, 8, 4]):\n"
    "    for _ in range(999): step(); torch.empty(a, b << 20, dtype=torch.uint8, device='cuda')",
    "a sweep of configurations": "for c in [dict(n=1024 if i == 17 else 1 + i, rate=0.1) for i in range(30)]:\n"
    "    for _ in range(999): step(); spike(c['n'])",
    "two branches at once": "for i in range(1, 9000):\n    step()\n"
    "    a = torch.empty(512 << 18, device='cuda') if i % 71 == 0 else None\n    if i % 97 == 0: spike(512)\n    del a",
    "the steps after a change": "big = False\nfor i in range(9000):\n    step()\n    if big: spike(1024)\n"
    "    big = 4000 < i < 4003",
    "far beyond the rest": "for i in range(10**9):\n    step()\n    if i == 777_777_777: spike(1024)",
    "code in a string": "exec('for i in range(9000):\\n    step()\\n    if i == 4321: spike(1024)')",
    "a pool of threads": "from concurrent.futures import ThreadPoolExecutor\ndef train():\n    for i in range(9000):\n"
    "        step()\n        if i == 4321: spike(1024)\nThreadPoolExecutor().submit(train)",
}


@pytest.mark.parametrize("when", LATE)
def test_what_happens_late_is_seen(estimate, when):
    result = estimate(LATE[when])
    assert result.peak.allocated // GIB == 1 and not result.doubts
    assert result.coverage.steps < 250


LOOKED_UP = {
    "a table of records": """
        import dataclasses
        Stage = dataclasses.make_dataclass("Stage", ["size"])
        stages = [Stage(1), Stage(1024), Stage(2)]
        for i in range(9000): step(); spike(stages[i // 3000].size)""",
    "the first record that applies": """
        from types import SimpleNamespace as Stage
        stages = [Stage(end=99, n=1), Stage(end=5000, n=1024), Stage(end=10**6, n=2)]
        for i in range(9000): step(); spike(next(each for each in stages if i < each.end).n)""",
    "a table with columns": """
        sizes = torch.ones(9000, 2).long()
        sizes[4321, 1] = 1024
        for i in range(9000): step(); spike(int(sizes[i, 1]))""",
    "a default": "calls = {4321: lambda: spike(1024)}\nfor i in range(9000): step(); calls.get(i, int)()",
    "a name that is put together": """
        from types import SimpleNamespace
        stages = SimpleNamespace(stage0=step, stage1=lambda: (step(), spike(1024)), stage2=step)
        for i in range(9000): getattr(stages, f"stage{i // 3000}")()""",
    "an iterator of sizes": """
        from itertools import chain, repeat
        sizes = chain(repeat(1, 4321), [1024], repeat(1))
        for _ in range(9000): step(); spike(next(sizes))""",
    "a generator of sizes": """
        sizes = (1024 if i == 4321 else 1 for i in range(9001))
        for _ in range(9000): step(); spike(next(sizes))
        assert list(sizes) == [1]""",
    "a count in an array": """
        counts = torch.zeros(3).numpy()
        for _ in range(9000):
            step(); counts[1] += 1
            if counts[1] == 4321: spike(1024)
        assert counts[1] == 9000""",
    "a learning rate": """
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4000)
        for i in range(9000):
            step(); schedule.step()
            if optimizer.param_groups[0]["lr"] < 0.05 and i < 8000: spike(1024)""",
    "a flag in the data": """
        for batch in torch.utils.data.DataLoader([{"task": "b" if i == 4321 else "a"} for i in range(9000)]):
            step()
            if batch["task"][0] == "b": spike(1024)""",
    "the longest of some texts": """
        texts = ["a" * (1024 if i == 4321 else 1 + i % 7) for i in range(9000)]
        for at in range(0, 9000, 8): step(); spike(max(len(each) for each in texts[at : at + 8]))""",
    "a length between the least and the greatest": """
        for i in range(9000):
            x = torch.zeros(1 + i // 50, device="cuda"); step()
            if len(x) == 57: spike(1024)""",
    "a model that is unrolled further": """
        for i in range(9000):
            x = torch.zeros(4096, 256, device="cuda")
            for _ in range(256 if i == 4321 else 1 + i % 3): x = model(x)
            x.sum().backward()""",
    "an end that the loss may bring forward": """
        i = 0
        while True:
            step(); i += 1
            done = model.weight.sum().item() > 1e30
            done |= i >= 4321
            if done: break
        spike(1024 * (i == 4321))""",
    "a group of batches": """
        updates = 0
        for epoch in range(90):
            for group in range(300):
                batches = []
                for _ in range(4 if group < 299 else 1): batches.append(torch.zeros(8))
                for x in batches: step(len(x)); updates += 1
        spike(1024 * (updates == 90 * 1197))""",
}


@pytest.mark.parametrize("source", LOOKED_UP)
def test_a_size_or_a_branch_is_seen_wherever_it_comes_from(estimate, source):
    result = estimate(LOOKED_UP[source])
    assert result.peak.allocated // GIB == 1 and not result.doubts and result.coverage.steps < 250


def test_a_size_from_an_iterator_that_cannot_be_read_ahead_is_a_doubt(estimate):
    result = estimate("""
        def sizes():
            while True: yield 1024 if i == 4321 else 1
        schedule = sizes()
        for i in range(9000): step(); spike(next(schedule))
    """)
    (doubt,) = result.doubts
    assert "value at train.py:14" in doubt


def test_a_size_that_follows_the_clock_is_a_doubt(estimate):
    result = estimate(
        "import time\nstart = time.time()\nfor _ in range(10**6): step(8 + int((time.time() - start) / 600))"
    )
    (doubt,) = result.doubts
    assert "value at train.py:13" in doubt


def test_a_loop_that_skips_a_batch_when_memory_runs_out_is_still_cut(estimate):
    result = estimate("""
        import random
        skipped = 0
        for i in range(9000):
            try:
                step(random.choice([8, 4000]))
                torch.ones(1, device="cuda") * i
            except torch.OutOfMemoryError:
                skipped += 1
    """)
    assert result.coverage.steps < 50 and not result.doubts


def test_a_branch_that_the_run_never_reaches_is_not_taken(estimate):
    result = estimate("for i in range(4000):\n    step()\n    if i % 5000 == 4999: spike(1024)")
    assert result.peak.allocated < GIB


def test_a_schedule_sees_its_true_step(estimate):
    result = estimate("""
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: 1)
        done, total = 0, 0.0
        for epoch in range(30):
            for i in range(2000):
                step()
                schedule.step()
                assert done < 7000 or 0 <= (done - 7000) / 53_000 < 1
                done, total = done + 1, total + i / 2
        assert (done, total, schedule.last_epoch) == (60_000, 30 * 1999 * 500, 60_000)
    """)
    assert not result.coverage.error and result.coverage.steps < 30


def test_a_sampler_inside_a_model_is_cut(estimate):
    result = estimate("""
        class Sampler(nn.Module):
            def forward(self, x):
                for t in torch.linspace(999, 0, 1000, device="cuda"):
                    x = x - self.net(x) * t
                    if t < 1: spike(1024)
                return x
        sampler = Sampler()
        sampler.net = nn.Sequential(*[nn.Linear(256, 256) for _ in range(20)]).cuda()
        with torch.no_grad():
            sampler(torch.zeros(8, 256).cuda())
    """)
    assert result.peak.allocated // GIB == 1 and "of 1,000 steps at train.py:13" in result.coverage.summary


@pytest.mark.parametrize("loop", ["for _ in range(30_000):", "while text.shape[1] < 31_000:"])
def test_a_text_that_grows_by_a_token_is_seen_at_its_full_length(estimate, loop):
    result = estimate(f"""
        embed, text = nn.Embedding(9, 8660).cuda(), torch.zeros(1, 1000, dtype=torch.long, device="cuda")
        with torch.no_grad():
            {loop}
                text = torch.cat([text, embed(text)[:, -1, :9].argmax(-1, keepdim=True)], 1)
    """)
    assert result.peak.allocated // GIB == 1 and not result.doubts


def test_a_loop_through_layers_is_never_cut(estimate):
    result = estimate("""
        x = torch.zeros(8, 256).cuda()
        layers = [nn.Linear(256, 256).cuda() for _ in range(30)]
        with torch.no_grad():
            for i in range(30):
                x = layers[i](x)
                spike(1 + 1023 * (str(i) == "20"))
    """)
    assert result.peak.allocated // GIB == 1
    assert "No loop was cut" in result.coverage.summary


def test_steps_runs_a_loop_further(estimate):
    assert estimate("for i in range(10**6): step()", steps=30).coverage.steps >= 30


def test_loops_in_a_sibling_module_are_cut(estimate, tmp_path):
    (tmp_path / "engine.py").write_text("def train(step):\n    while True:\n        step()\n")
    assert "engine.py:2" in estimate("import engine\nengine.train(step)").coverage.summary
    assert sorted(each.name for each in tmp_path.iterdir()) == ["engine.py", "train.py"]


def test_a_loop_that_cannot_be_cut_is_stopped_and_is_a_doubt(estimate):
    result = estimate("""
        import collections
        model = nn.Sequential(*[nn.Linear(256, 256) for _ in range(4)]).cuda()
        model.register_forward_hook(lambda *_: [torch.empty(1, device="cuda") for _ in range(60)] and None)
        collections.deque(iter(step, 1), 0)
    """)
    (doubt,) = result.doubts
    assert "train.py:6" in doubt and "stopped" in doubt and not result.verdict.fits


def test_a_complete_run_carries_no_caveat(estimate):
    result = estimate("for i in range(10**6): step()")
    assert result.verdict.fits and not result.doubts
    assert result.coverage.summary.endswith("of 1,000,000 steps at train.py:11.")


def test_skipped_steps_leave_their_results(estimate):
    result = estimate("""
        values, sizes = [], []
        with torch.no_grad():
            for x in torch.utils.data.DataLoader(torch.zeros(8003, 256), 8):
                values.append(model(x.cuda()).cpu())
                sizes.extend(x[:, 0].tolist())
        assert len(torch.cat(values)) == len(sizes) == 8003
    """)
    assert not result.coverage.error and result.coverage.steps < 10


def test_a_script_that_needs_every_result_runs_again_with_fewer_cuts(estimate):
    result = estimate("""
        import queue
        values = queue.SimpleQueue()
        with torch.no_grad():
            for _ in range(1000):
                values.put(model(torch.zeros(8, 256).cuda()).cpu())
        assert values.qsize() == 1000
        spike(1024)
    """)
    assert not result.coverage.error and result.peak.allocated // GIB == 1


def test_each_kind_of_step_has_its_peak_and_line(estimate):
    result = estimate("""
        for epoch in range(90):
            model.train()
            for _ in range(1000):
                step()
            model.eval()
            with torch.no_grad():
                for _ in range(1000):
                    model(torch.zeros(1 << 18, 256, device="cuda"))
    """)
    kinds = {each.kind: each for each in result.step_peaks}
    assert list(kinds) == ["set-up", "first step", "training", "validation"]
    assert kinds["validation"].allocated - kinds["training"].allocated == pytest.approx(512 * MIB, rel=0.01)
    assert result.peak.source == kinds["validation"].source == "train.py:18"


def test_watching_a_loop_keeps_none_of_its_tensors_alive(estimate):
    result = estimate("""
        from torch.utils.data import DataLoader, TensorDataset
        def use_rollout():
            rollout = torch.zeros(1 << 28, device="cuda")
            for part in rollout.chunk(4):
                step()
            for part in DataLoader(TensorDataset(rollout[:64]), 8):
                step()
        for _ in range(1000):
            use_rollout()
    """)
    assert result.peak.allocated // GIB == 1 and result.leak is None


@pytest.fixture
def two_utils(estimate, tmp_path):
    """Estimates a script that has imported the functions `a` and `b`, each from a utils.py of its own."""

    def run(script, **bodies):
        for name, body in bodies.items():
            (tmp_path / name).mkdir()
            (tmp_path / name / "utils.py").write_text(f"def run(step, spike):\n{body}")
        return estimate(f"from a.utils import run as a\nfrom b.utils import run as b\n{script}")

    return run


def test_a_loop_is_not_taken_for_an_idle_one_at_the_same_line_of_a_namesake(two_utils):
    result = two_utils(
        "for _ in range(50): a(step, spike)\nb(step, spike)\nspike(1024)",
        a="    for _ in range(3): pass",
        b="    for _ in range(10**9): step()",
    )
    assert result.peak.allocated // GIB == 1 and f"at {os.path.join('b', 'utils.py')}:2" in result.coverage.summary


def test_a_comparison_has_its_own_counter_beside_one_in_a_namesake(two_utils):
    body = "    for i in range(10**6):\n        step()\n        if i == {}: spike({})"
    result = two_utils("a(step, spike)\nb(step, spike)", a=body.format(1, 1), b=body.format(5000, 1024))
    assert result.peak.allocated // GIB == 1


def test_a_leak_is_charged_to_its_own_file(two_utils):
    """Taken as one line, the two smaller tensors would outweigh the one that the script makes."""
    body = "    import torch\n    return torch.empty({} << 20, dtype=torch.uint8, device='cuda')"
    keep = "kept += a(0, 0), b(0, 0), torch.empty({} << 20, dtype=torch.uint8, device='cuda')"
    script = f"kept = []\nwhile True:\n    step()\n    {keep.format(30)}"
    assert two_utils(script, a=body.format(20), b=body.format(20)).leak.source == "train.py:16"
