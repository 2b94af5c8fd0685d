"""Scripts in many styles, against their whole runs on an H100, which benchmarks/record_scripts.py recorded."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

import memest

FOLDER = Path(__file__).parent / "recorded"
RECORDED = {each["script"]: each for each in map(json.loads, (FOLDER / "peaks.jsonl").read_text().splitlines())}

# The libraries that each needs, and the kinds of step that it has besides training. The other scripts take longer,
# and are left to `python -m benchmarks.scripts --accuracy`.
SCRIPTS = {
    "char_gpt.py": ((), {"validation", "generation"}),
    "contrastive.py": ((), {"validation"}),
    "diffusion.py": (("tqdm",), {"validation"}),
    "translate.py": (("tqdm",), {"validation"}),
    "tagger.py": ((), set()),
    "accelerated.py": (("accelerate", "transformers"), {"validation"}),
    "lightning_vae.py": (("lightning",), {"validation"}),
}


def require(*libraries):
    if missing := [name for name in libraries if not find_spec(name)]:
        pytest.skip(f"{missing[0]} is not installed")


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_peak_is_that_of_the_whole_run(warm, tmp_path, name):
    libraries, kinds = SCRIPTS[name]
    require(*libraries)
    result = memest.estimate(FOLDER / name, gpu="h100", torch_version="2.11")
    assert result.peak.allocated == pytest.approx(RECORDED[name]["allocated"], rel=0.01)
    assert result.peak.process == pytest.approx(RECORDED[name]["process"], rel=0.06)
    assert {each.kind for each in result.step_peaks} == {"set-up", "first step", "training", *kinds}
    assert (result.leak is not None) == (name == "tagger.py")
    assert not result.incomplete and not list(tmp_path.iterdir())


def test_trainer_is_cut_and_still_evaluates_and_runs_its_longest_text(estimate, tmp_path):
    require("transformers", "accelerate")
    (old := tmp_path / "out" / "checkpoint-1").mkdir(parents=True)
    result = estimate(
        """
        import torch
        from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

        def collate(rows):
            ids = torch.ones(len(rows), max(rows), dtype=int)
            return {"input_ids": ids, "labels": ids[:, 0]}

        model = BertForSequenceClassification(BertConfig(hidden_size=96, num_hidden_layers=1))
        arguments = TrainingArguments(
            "out", num_train_epochs=90, gradient_accumulation_steps=16, eval_strategy="steps", eval_steps=5000,
            save_strategy="epoch", save_total_limit=1,
        )
        lengths = [500 if at == 30_000 else 20 + at % 9 for at in range(40_000)]
        Trainer(model, arguments, collate, lengths, [20] * 9000).train()
        """,
        prelude="",
    )
    assert not result.incomplete and result.coverage.steps < 400
    assert result.inputs[0].shape == (8, 500)
    assert "validation" in [each.kind for each in result.step_peaks]
    assert list((tmp_path / "out").iterdir()) == [old]
