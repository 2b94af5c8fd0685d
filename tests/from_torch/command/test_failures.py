"""A failure that memest caused says so, and one that a real run would have too stays the script's."""

import pytest

MEMESTS = {
    "the pretend GPU": ("torch._C._cuda_getDeviceCountOfTheFuture()", "pretend GPU can't do what the code asks"),
    "an extension": ("raise RuntimeError('x must be a CUDA tensor')", "wants a tensor on a real GPU"),
    "a bug": (
        "from memest.from_torch.gpu.device.device import active_recorder; del active_recorder().layers.calls; step()",
        "A bug in memest",
    ),
    "a check of a stand-in": (
        "def score(): return model(torch.ones(256).cuda()).mean().item()\nbest = score()\nassert best > 0.9",
        "memest gave a stand-in for it at train.py:11",
    ),
    "a branch on a stand-in": (
        "if model(torch.ones(256).cuda()).mean() > 0.9:\n    best = 1\nprint(best)",
        "memest gave a stand-in for it at train.py:11",
    ),
}
SCRIPTS = {
    "shapes": "model(torch.ones(3, 7).cuda())",
    "devices": "torch.ones(3).cuda() + torch.ones(3)",
    "numpy": "torch.ones(3).cuda().numpy()",
    "arguments": "torch.zeros(3, colour='red')",
    "a missing file": "open('meta.pkl')",
    "a key after a stand-in": "print(model(torch.ones(256).cuda()).mean().item())\n{}['meta']",
}


def test_a_failure_in_a_librarys_transform_is_not_blamed_on_a_stand_in(estimate):
    result = estimate("""
    import fractions
    class Texts(torch.utils.data.Dataset):
        def __len__(self): return 4
        def __getitem__(self, at): return float(fractions.Fraction("1" if at < 3 else "one"))
    data = torch.utils.data.DataLoader(Texts())
    for x in data:
        at = model(torch.ones(256).cuda()).mean().item()
    """)
    assert "Fraction" in result.coverage.error and not result.coverage.memest_failed


@pytest.mark.parametrize(("script", "doubt"), MEMESTS.values(), ids=MEMESTS)
def test_a_failure_of_memest_says_so(estimate, script, doubt):
    result = estimate(script)
    assert result.coverage.memest_failed and result.verdict.unsure and doubt in result.doubts[0]


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_the_scripts_own_failure_is_named_with_its_line(estimate, script):
    result = estimate(script)
    line = 11 + script.count("\n")
    assert not result.coverage.memest_failed and f"stopped with an error at train.py:{line}" in result.doubts[0]
