"""A spike of a known size stands for whatever a late step does, so the peak shows whether that step ran."""

import os

import pytest

from memest.from_torch.libraries.install import FOLLOWED_LIBRARIES
from memest.from_torch.loops.rewriting import WatchedImports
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
    assert 3 <= result.coverage.steps <= 30
    assert "cut loops short" in result.coverage.summary
    assert result.peak.allocated // GIB == 1
    assert not result.incomplete and not result.coverage.error


LATE = {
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
}


@pytest.mark.parametrize("when", LATE)
def test_what_happens_late_is_seen(estimate, when):
    assert estimate(LATE[when]).peak.allocated // GIB == 1


def test_a_branch_that_the_run_never_reaches_is_not_taken(estimate):
    result = estimate("for i in range(4000):\n    step()\n    if i % 5000 == 4999: spike(1024)")
    assert result.peak.allocated < GIB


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


def test_the_largest_batch_of_a_loader_runs_with_the_optimizers_state(estimate):
    result = estimate("""
        lengths = [1024 if at == 3000 else 1 + at % 7 for at in range(5000)]
        for batch in torch.utils.data.DataLoader(lengths, 1, collate_fn=lambda rows: {"ids": torch.zeros(rows[0])}):
            step()
            spike(len(batch.pop("ids")))
    """)
    assert result.peak.allocated // GIB == 1
    assert "read all 5,000 and ran the largest" in result.coverage.summary


def test_steps_runs_a_loop_further(estimate):
    script = "for i in range(10**6): step(); spike(1 + 1023 * (str(i) == '25'))"
    assert estimate(script).peak.allocated < GIB < estimate(script, steps=30).peak.allocated


def test_loops_in_a_sibling_module_are_cut(estimate, tmp_path):
    (tmp_path / "engine.py").write_text("def train(step):\n    while True:\n        step()\n")
    assert "engine.py:2" in estimate("import engine\nengine.train(step)").coverage.summary
    assert sorted(each.name for each in tmp_path.iterdir()) == ["engine.py", "train.py"]


def test_a_loop_inside_a_library_is_stopped(estimate):
    result = estimate("import collections\ncollections.deque(iter(step, 1), 0)")
    assert result.coverage.summary.count("inside a library") == 1 and "No loop" not in result.coverage.summary
    assert [each.kind for each in result.step_peaks] == ["set-up", "first step", "training"]


def test_a_script_that_needs_every_result_runs_again_with_fewer_cuts(estimate):
    result = estimate("""
        values = []
        with torch.no_grad():
            for _ in range(1000):
                values.append(model(torch.zeros(8, 256).cuda()).cpu())
        torch.stack(values).view(8000, 256)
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


KEEPS = "kept = []\n{loop}\n    step()\n    kept.append(torch.empty({size} << 20, dtype=torch.uint8, device='cuda'))"


@pytest.mark.parametrize(
    "loop", ["while True:", "for _ in range(10**6):", "for _ in range(90):\n  for _ in range(900):"]
)
def test_a_leak_is_named_with_the_step_that_runs_out(estimate, loop):
    result = estimate(KEEPS.format(loop=loop, size=40), memory="200GiB", context=0)
    assert result.leak.per_step == 40 * MIB
    assert result.leak.source == f"train.py:{14 + loop.count(chr(10))}"
    assert result.leak.out_of_memory_step == pytest.approx(200 * 1024 / 40, abs=5)
    assert not result.verdict.fits


def test_a_leak_that_ends_in_time_counts_for_all_its_steps(estimate):
    result = estimate(KEEPS.format(loop="for _ in range(5000):", size=2))
    assert result.coverage.steps < 5000 and result.leak.out_of_memory_step is None
    assert result.leak.full_at_step > result.coverage.steps
    assert result.peak.allocated == pytest.approx(5000 * 2 * MIB, rel=0.01)


def test_a_list_of_losses_and_an_unrolled_network_are_no_leaks(estimate):
    result = estimate("""
        losses = []
        for _ in range(1000):
            x = torch.zeros(4096, 256).cuda()
            for _ in range(12):
                x = model(x)
            x.sum().backward()
            optimizer.step()
            losses.append(x.sum().detach())
    """)
    assert result.leak is None and not result.warnings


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


def test_a_checkout_of_a_followed_library_is_not_rewritten(tmp_path):
    for name in ("transformers", "mine"):
        (tmp_path / f"{name}.py").write_text("")
    finder = WatchedImports(lambda path: True, FOLLOWED_LIBRARIES)
    assert finder.find_spec("transformers", [str(tmp_path)]) is None and finder.find_spec("mine", [str(tmp_path)])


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
