"""The ways in which a config's trace saves time give the timeline that tracing everything gives."""

import pytest

import memest
from memest.from_torch.config import front_end
from memest.from_torch.config.program import ConfigProgram
from memest.front_ends import open_model
from memest.planning.job import Job

pytest.importorskip("peft")
pytest.importorskip("bitsandbytes")


def outline(job):
    events = [
        (allocates, x.size, x.kind, x.origin) for part in job.simulation.timeline.parts for allocates, x, *_ in part
    ]
    return events, job.simulation.layers, job.workload


@pytest.mark.parametrize(
    ("architecture", "fields", "settings"),
    [
        ("LlamaForCausalLM", {}, {"lora": 8, "checkpoint": "auto", "quantize": "nf4"}),
        ("Gemma2ForCausalLM", {"sliding_window": 16, "head_dim": 32}, {"precision": "bf16", "mode": "infer"}),
    ],
)
def test_another_batch_follows_from_a_few_layers(save_config, monkeypatch, architecture, fields, settings):
    """2 x 64 tokens equal the hidden size, so activations and weights' gradients have the same shapes."""
    folder, answers, rescaled = save_config(architecture, num_hidden_layers=9, **fields), [], front_end.rescaled
    monkeypatch.setattr(front_end, "rescaled", lambda *traces: answers.append(rescaled(*traces)) or answers[-1])
    job = Job.of(*open_model(folder, "2x64", settings))
    assert job.simulation
    assert outline(job.at_batch(5)) == outline(Job.of(*open_model(folder, "5x64", settings)))
    assert len(answers) == 1
    assert answers[0] is not None


def test_a_layer_of_a_kind_that_the_few_lack_makes_it_trace_them_all(save_config):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "decoder_sparse_step": 9}
    folder = save_config("Qwen3MoeForCausalLM", num_hidden_layers=9, **experts)
    job = Job.of(*open_model(folder, "2x16", {"mode": "infer"}))
    assert job.simulation
    assert outline(job.at_batch(3)) == outline(Job.of(*open_model(folder, "3x16", {"mode": "infer"})))


@pytest.mark.parametrize("settings", [{"precision": "amp-bf16"}, {"optimizer": "sgd-momentum", "accumulate": True}])
def test_one_step_replayed_gives_the_peak_of_three_traced(save_config, monkeypatch, settings):
    folder = save_config(vocab_size=30_000, tie_word_embeddings=True)
    replayed = memest.estimate(folder, "2x64", **settings).peak
    monkeypatch.setattr(ConfigProgram, "has_equal_steps", False)
    traced = memest.estimate(folder, "2x64", **settings).peak
    assert replayed.allocated == pytest.approx(traced.allocated, abs=2048)  # the last step's loss
    assert replayed.reserved == traced.reserved
