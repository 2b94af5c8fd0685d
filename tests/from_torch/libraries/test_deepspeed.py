import json
from importlib.util import find_spec

import pytest

import memest
from memest.errors import OptionError
from memest.units import GIB

pytestmark = pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed is not installed")

PRELUDE = """\
import deepspeed, torch
from torch import nn
def engine_of(model, zero, **more):
    config = {"train_micro_batch_size_per_gpu": 8, "optimizer": {"type": "Adam"}, "zero_optimization": zero, **more}
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
def step(engine, width):
    dtype = next(engine.parameters()).dtype
    engine.backward(engine(torch.ones(8, width, device="cuda", dtype=dtype)).float().mean())
    engine.step()
"""


@pytest.fixture
def estimate(tmp_path, monkeypatch):
    def estimate(text, **settings):
        (tmp_path / "train.py").write_text(PRELUDE + text)
        return memest.estimate(memest.Script("train.py"), gpu="h100", **settings)

    monkeypatch.chdir(tmp_path)
    return estimate


@pytest.mark.parametrize("stage", [2, 3])
def test_a_long_loop_is_cut_and_a_branch_on_the_engines_counter_is_seen(estimate, stage):
    text = f"""
model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
zero = {{"stage": {stage}, "sub_group_size": 100_000, "reduce_bucket_size": 100_000}}
engine = engine_of(model, zero, fp16={{"enabled": True}}, gradient_accumulation_steps=4)
for _ in range(20_000):
    step(engine, 512)
    if engine.global_steps == 3000:
        torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
engine.save_checkpoint("last")
engine.load_checkpoint("last")
"""
    result = estimate(text, devices=4)
    assert result.doubts == () and result.coverage.steps < 100 and result.peak.allocated > GIB
    assert (result.step.optimizer, result.step.precision) == ("fusedadam", "fp16")
    assert result.totals.optimizer == 2 * 4 * 4 * 513 * 512 // 4  # two moments in fp32, for a quarter of the weights


def test_offloaded_state_is_counted_but_takes_no_memory_here(estimate):
    text = """
import psutil
before = psutil.Process().memory_info().rss
model = nn.Sequential(*(nn.Linear(8192, 8192, bias=False, dtype=torch.bfloat16) for _ in range(16)))
engine = engine_of(model, {"stage": 2, "offload_optimizer": {"device": "cpu"}}, bf16={"enabled": True})
for _ in range(3):
    step(engine, 8192)
assert psutil.Process().memory_info().rss - before < 1 << 29
"""
    result, weights = estimate(text, devices=2), 16 * 8192 * 8192
    assert result.doubts == () and result.totals.optimizer == 0
    # The master weights, their gradients and two moments in fp32, and at most two more copies of half that size.
    assert 16 * weights // 2 <= result.host.tensors <= 20 * weights // 2
    assert result.host.per_machine == 2 * result.host.per_process


def test_from_pretrained_loads_into_a_model_that_is_never_whole_on_the_gpu(estimate, tmp_path):
    sizes = {"vocab_size": 64, "n_positions": 64, "n_embd": 1024, "n_head": 8, "n_layer": 8}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", **sizes}))
    text = """
import transformers
from transformers.integrations import HfDeepSpeedConfig
kept = HfDeepSpeedConfig({"train_batch_size": 8, "zero_optimization": {"stage": 3}})
transformers.AutoModelForCausalLM.from_pretrained(".")
"""
    result, whole = estimate(text, devices=8), 4 * 8 * 12 * 1024 * 1024
    assert result.doubts == () and whole // 8 < result.peak.allocated < whole // 2


def test_without_a_launcher_it_needs_no_mpi_and_an_operator_with_no_stand_in_is_refused_by_name(estimate):
    text = """
step(engine_of(nn.Linear(8, 8), {"stage": 1}), 8)
engine_of(nn.Linear(8, 8), {"stage": 3, "offload_optimizer": {"device": "nvme", "nvme_path": "swap"}})
"""
    with pytest.raises(OptionError, match="for offloading to NVMe"):
        estimate(text)


def test_the_free_memory_is_that_of_the_chosen_card_on_a_machine_with_a_driver(estimate):
    text = """
from unittest.mock import Mock
from deepspeed.accelerator import cuda_accelerator, get_accelerator
cuda_accelerator.pynvml = Mock(**{"nvmlDeviceGetMemoryInfo.return_value.free": 0})  # a real card that is full
step(engine_of(nn.Linear(512, 512), {"stage": 2}), 512)
assert get_accelerator().available_memory() > 70 << 30
"""
    result = estimate(text, devices=2)
    assert (result.coverage.error, result.verdict.fits) == ("", True)
