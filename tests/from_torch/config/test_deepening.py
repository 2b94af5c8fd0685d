"""A deep model's trace, made from two shallow copies, is the one that running all of its layers gives."""

from importlib.util import find_spec

import pytest

from memest.from_torch.config import front_end
from memest.front_ends import open_model
from memest.planning.job import Job

pytest.importorskip("peft")
pytest.importorskip("bitsandbytes")
needs_liger = pytest.mark.skipif(not find_spec("liger_kernel"), reason="Liger is not installed")

SHARDED = {"parallel": "fsdp", "devices": 4}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def outline(folder, settings):
    job = Job.of(*open_model(folder, "2x64", settings))
    simulation, buffers, streams = job.simulation, {}, {}
    events = [
        (
            allocates,
            buffers.setdefault(x, len(buffers)),
            streams.setdefault(x.stream, len(streams)),
            x.size,
            x.kind,
            *at,
        )
        for part in simulation.timeline.parts
        for allocates, x, *at in part
    ]
    return events, simulation.layers, simulation.optimizer_state, simulation.host, simulation.context, job.workload


@pytest.fixture
def is_deepened(monkeypatch):
    """Asserts that the timeline is the whole model's, and says whether the copies gave it."""

    def is_deepened(folder, settings):
        answers, deepened = [], front_end.deepened
        monkeypatch.setattr(front_end, "deepened", lambda *given: answers.append(deepened(*given)) or answers[-1])
        short = outline(folder, settings)
        monkeypatch.setattr(front_end, "pattern_of", lambda _: None)
        assert short == outline(folder, settings)
        return any(answers)

    return is_deepened


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "adafactor", "precision": "amp-bf16", "accumulate": True},
        {"mode": "infer"},
        {"lora": 8, "quantize": "nf4", "checkpoint": "auto"},
        pytest.param({"liger": "all", "optimizer": "adamw-8bit"}, marks=needs_liger),
        {**SHARDED, "checkpoint": "auto"},
        {**SHARDED, "offload": "all"},
    ],
    ids=str,
)
def test_each_recipe(save_config, is_deepened, settings):
    assert is_deepened(save_config(num_hidden_layers=15), settings)


@pytest.mark.parametrize(
    ("architecture", "fields"),
    [
        ("Gemma2ForCausalLM", {"sliding_window": 16, "head_dim": 32}),
        ("Qwen3MoeForCausalLM", {**EXPERTS, "mlp_only_layers": [0, 1]}),
    ],
)
def test_layers_that_alternate_or_start_otherwise(save_config, is_deepened, architecture, fields):
    assert is_deepened(save_config(architecture, num_hidden_layers=25, **fields), {})


@pytest.mark.parametrize(
    ("architecture", "fields", "settings"),
    [
        ("Qwen3MoeForCausalLM", {**EXPERTS, "mlp_only_layers": [12]}, {}),
        ("Qwen2ForCausalLM", {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 12}, {}),
        ("LlamaForCausalLM", {}, {"lora": 4, "lora_targets": "*layers.1?.mlp.up_proj"}),
        ("LlamaForCausalLM", {}, {"devices": 2}),
    ],
)
def test_a_job_with_other_late_layers_or_with_buckets_is_traced_whole(
    save_config, is_deepened, architecture, fields, settings
):
    assert not is_deepened(save_config(architecture, num_hidden_layers=15, **fields), settings)
