"""The answer names what takes the memory, with its own cure, and only where that is the cause."""

import pytest

from memest.report import headline
from memest.units import MIB, format_size

DEEP = """
    deep = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(16))).cuda()
    x = torch.zeros(1 << 16, 256, device="cuda")  # 64 MiB, as each layer's result is
"""


def causes(result):
    return " ".join(f"{tip.cause} {tip.change}: {tip.note}" for tip in result.advice if tip.cause)


@pytest.mark.parametrize(
    "script",
    [
        "deep.eval()(x)",
        "for _ in range(3): step()\n    for _ in range(3): deep(x).argmax(1)",
        "for _ in range(3):\n        target = deep(x).detach()\n        (model(x) - target).sum().backward()",
    ],
    ids=["inference", "validation", "a teacher"],
)
def test_a_graph_that_no_backward_pass_uses(estimate, script):
    result = estimate(f"{DEEP}    {script}", memory="1GiB", context=0)
    assert f"{format_size(15 * 64 * MIB)} of the peak" in causes(result) and "no_grad" in headline(result)


@pytest.mark.parametrize("script", ["deep(x).sum().backward()", "with torch.no_grad(): deep(x)"])
def test_a_graph_that_is_used_or_never_built_is_no_cause(estimate, script):
    result = estimate(f"{DEEP}    {script}", memory="128MiB", context=0)
    assert not result.verdict.fits and not causes(result)


LOADS = """
    torch.save({"weight": torch.zeros(4096, 4096)}, "last.pt")
    wide = nn.Linear(4096, 4096, bias=False).cuda()
    state = torch.load("last.pt", map_location="cuda")
"""


def test_a_checkpoint_that_no_step_uses(estimate):
    result = estimate(f"{LOADS}    wide.load_state_dict(state)\n    wide(wide.weight)", memory="200MiB", context=0)
    assert "64.0 MiB of the peak, made at train.py:13, stays" in causes(result) and "map_location" in causes(result)


def test_a_checkpoint_that_is_loaded_between_epochs(estimate):
    script = """
        torch.save({name: torch.zeros(4096, 4096).cuda() for name in "abc"}, "best.pt")
        for _ in range(3): step()
        best = torch.load("best.pt")
        for _ in range(3): step()
        step(1 << 16)
    """
    assert "192.0 MiB of the peak, made at train.py:13, stays" in causes(estimate(script, memory="300MiB", context=0))


def test_a_graph_that_is_built_without_modules(estimate):
    script = "x = torch.zeros(1 << 16, 256, device='cuda')\nfor _ in range(16): x = (x @ model.weight).tanh()"
    assert "no_grad" in causes(estimate(script, memory="512MiB", context=0))


def test_what_is_loaded_and_then_used_is_no_cause(estimate):
    result = estimate(f"{LOADS}    wide(state['weight']).sum().backward()", memory="200MiB", context=0)
    assert not result.verdict.fits and not causes(result)


def test_results_that_are_collected_on_the_gpu(estimate):
    script = "with torch.no_grad():\n    kept = [model(torch.zeros(1 << 16, 256).cuda()) for _ in range(12)]"
    assert "Collect the results on the CPU" in causes(estimate(script, memory="512MiB", context=0))


def test_the_logits_that_trainer_collects(estimate):
    pytest.importorskip("transformers")
    script = """
        from transformers import Trainer, TrainingArguments
        class Wide(nn.Linear):
            def forward(self, x, labels):
                return {"loss": x.mean(), "logits": super().forward(x)}
        data = [{"x": torch.zeros(64, 4), "labels": 0}] * 64
        arguments = TrainingArguments("out", report_to=[])
        Trainer(Wide(4, 1 << 16), arguments, eval_dataset=data, compute_metrics=lambda _: {}).evaluate()
    """
    found = causes(estimate(script, memory="1GiB", context=0))
    assert "eval_accumulation_steps" in found and "preprocess_logits_for_metrics" in found


def test_fragmentation(estimate):
    # Each segment of 100 MiB keeps a tensor of 2 MiB, so none can be released for the large one.
    script = """
        def block(mebibytes): return torch.zeros(mebibytes << 20, dtype=torch.uint8, device="cuda")
        def pinned(_): return [block(98), block(2)]
        step()
        large = list(map(block, [100] * 8))
        del large
        small = [pair[1] for pair in list(map(pinned, range(8)))]
        block(700)
    """
    result = estimate(script, memory="1200MiB", context=0)
    assert "fragmentation" in causes(result) and "expandable_segments:True" in causes(result)


def test_a_memory_fraction_that_is_too_small(estimate):
    assert "Raise that fraction" in causes(estimate("torch.cuda.set_per_process_memory_fraction(0.01)\nspike(1024)"))


@pytest.mark.parametrize(("dtype", "is_advised"), [("float32", True), ("bfloat16", False), ("float16", False)])
def test_half_precision_is_advised_only_for_wider_weights(estimate, dtype, is_advised):
    script = f"wide = nn.Linear(8192, 8192, device='cuda', dtype=torch.{dtype})\nwith torch.no_grad(): wide(wide.bias)"
    changes = " ".join(tip.change for tip in estimate(script, memory="100MiB", context=0).advice)
    assert ("half precision" in changes) == is_advised and "4 bits" in changes


@pytest.mark.parametrize(("rows", "is_named"), [("x[model(x)[:, 0] > 0]", True), ("x", False)])
def test_the_answer_says_when_an_upper_bound_decides_the_peak(estimate, rows, is_named):
    result = estimate(f"{DEEP}    x[model(x)[:, 0] > 0]\n    deep({rows}).sum().backward()")
    assert ("An upper bound decides it" in " ".join(headline(result).split())) == is_named


@pytest.mark.parametrize(
    "inputs",
    [
        "{'boxes': ones(123, 4), 'images': ones(16, 3, 32, 32)}",
        "[ones(3, 32, 32)] * 16, [{'boxes': ones(7, 4)}] * 16",
        "ones(64, 64), ones(16, 64)",
    ],
    ids=["boxes first", "a list of images", "a mask first"],
)
def test_the_batch_is_that_of_the_data(estimate, inputs):
    script = f"""
        class Model(nn.Linear):
            def forward(self, *inputs): return self.weight.sum()
        def ones(*shape): return torch.ones(shape, device="cuda")
        Model(2, 2).cuda()({inputs}).backward()
    """
    assert estimate(script).batch == 16


@pytest.mark.parametrize(
    ("layer", "call"),
    [
        ("nn.Conv2d(3, 64, 1)", "self.layer(x).sum() + other.mean()"),
        ("nn.LSTM(8, 8)", "self.layer(x)[0].sum()"),
        ("nn.LSTM(8, 8)", "self.layer(x.transpose(0, 1))[0].sum()"),
        ("nn.TransformerEncoderLayer(8, 1)", "self.layer(x).sum()"),
    ],
    ids=["masks outweigh the images", "time first", "the model transposes", "time first in attention"],
)
def test_the_batch_is_that_which_the_model_works_on(estimate, layer, call):
    shape = (16, 3, 8, 8) if "Conv" in layer else (16, 35, 8) if "transpose" in call else (35, 16, 8)
    script = f"""
        class Model(nn.Module):
            def forward(self, other, x): return {call}
        def ones(*shape): return torch.ones(shape, device="cuda")
        net = Model()
        net.layer = {layer}
        net.cuda()(ones(123, 8, 8), ones{shape}).backward()
    """
    assert estimate(script).batch == 16
