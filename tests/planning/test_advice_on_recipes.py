"""Advice for language models: the order of cost, sharding, offloading, and libraries that are missing."""

import shlex
import sys
from importlib.util import find_spec

import pytest

import memest
from memest.cli import main
from memest.planning.changes import combinable_changes
from tests.planning.timelines import opened

pytest.importorskip("peft")
pytest.importorskip("bitsandbytes")
needs_liger = pytest.mark.skipif(not find_spec("liger_kernel"), reason="Liger is not installed")

LLAMA_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256, "dtype": "bfloat16"}
TUNING = {"lora": 16, "checkpoint": "auto", "gpu": "rtx4090"}


@pytest.fixture
def llama_8b(save_config):
    return save_config(small=False, **LLAMA_8B)


def recommended(result):
    (best,) = (each for each in result.advice if each.recommended)
    return best


@needs_liger
def test_llama_8b_on_an_rtx_4090_is_told_to_fuse_its_loss(llama_8b):
    """The H100 measured 19,352,087,552 bytes with it; an RTX 4090 has two cuBLAS workspaces of 8 MiB, not 32."""
    best = recommended(memest.estimate(llama_8b, "2x2048", **TUNING))
    assert (best.flags, best.reaches_goal) == ("--liger loss", True)
    assert best.allocated == pytest.approx(19_352_087_552 - (48 << 20), rel=0.001)


def test_without_liger_it_names_the_loss_and_the_command_and_recommends_what_it_can_estimate(llama_8b, monkeypatch):
    monkeypatch.setitem(sys.modules, "liger_kernel", None)
    result = memest.estimate(llama_8b, "2x2048", **TUNING)
    (named,) = (each for each in result.advice if not each.estimated)
    assert "pip install liger-kernel" in named.note and not named.reaches_goal
    assert "5.87 GiB" in named.cause  # three fp32 tensors of 2 x 2,048 x 128,256
    assert "--accumulate" in recommended(result).flags and "pip install liger-kernel" in " ".join(str(result).split())


def test_without_peft_more_gpus_are_not_the_only_answer(llama_8b, monkeypatch):
    monkeypatch.setitem(sys.modules, "liger_kernel", None)
    monkeypatch.setattr("memest.planning.changes.is_installed", lambda name: name not in ("peft", "liger_kernel"))
    advice = memest.estimate(llama_8b, "1x512", gpu="rtx4090").advice
    assert [each.change for each in advice if "pip install peft" in each.note] == ["LoRA"]


def test_compiling_a_deep_model_is_named_but_not_run(save_config, monkeypatch):
    monkeypatch.setattr("torch.compile", lambda *_, **__: pytest.fail("It compiled."))
    monkeypatch.setattr("memest.planning.advice.combinable_changes", lambda job: [])
    advice = memest.estimate(save_config(num_hidden_layers=40), "8x1024", advise=True).advice
    assert [each.estimated for each in advice if "--compile" in each.note] == [False]


def test_compiling_is_recommended_before_checkpointing_if_it_is_enough(save_config):
    """The logits take 16 x 512 x 50,000 x 4 bytes, 1.5 GiB, and eager code holds three such tensors."""
    folder = save_config("GPT2LMHeadModel", vocab_size=50_000, num_hidden_layers=1, dtype="bfloat16")
    result = memest.estimate(folder, "16x512", memory="4GiB", advise=True)
    assert not result.verdict.fits and recommended(result).flags == "--compile"


def test_what_changes_neither_result_nor_speed_comes_first(save_config):
    job = opened(save_config(hidden_size=2048), "1x16", {"devices": 2})
    order = [" ".join(map(str, change.settings.values())) for change in combinable_changes(job)]
    assert order[:4] == ["expandable-segments", "loss", "all", "adamw-fused"]
    later = ["('auto',)", "zero2", "fsdp", "amp-bf16", "adamw-8bit", "16", "16 nf4", "zero2 optimizer", "fsdp all"]
    assert [each for each in order if each in later] == later


def test_ddp_is_told_to_shard_on_the_gpus_that_it_has(llama_8b):
    """Weights, gradients, buckets and two moments take 10 bytes for each of 8e9 weights, and 1 when sharded."""
    best = recommended(memest.estimate(llama_8b, "1x512", devices=8, gpu="rtx4090"))
    assert best.reaches_goal and "--parallel fsdp" in best.flags and "--devices" not in best.flags
    assert "--lora" not in best.flags


@pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed is not installed")
def test_zero_is_told_to_offload_before_it_is_told_to_train_something_else(save_config):
    """1.3e9 weights: 2.5 GiB in bf16, and with 16 more bytes for each over four GPUs, 7.4 GiB on each."""
    folder = save_config(small=False, num_hidden_layers=2, vocab_size=112_000, dtype="bfloat16")
    words = [str(folder), "--input=1x64", "--parallel=zero2", "--devices=4", "--memory=8GiB"]
    best = recommended(memest.estimate(folder, "1x64", parallel="zero2", devices=4, memory="8GiB"))
    assert "--offload optimizer" in best.flags and "of RAM" in best.change
    assert main([*words, *shlex.split(best.flags)]) == 0


def test_a_model_too_large_for_any_host_gets_more_gpus_and_then_fits(save_config):
    sizes = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128, "num_hidden_layers": 40}
    folder = save_config(small=False, **LLAMA_8B | sizes)
    best = recommended(memest.estimate(folder, "1x512", gpu="a100-40gb", memory="30GiB"))
    assert "--devices" in best.flags and "--quantize nf4" in best.flags and "--offload" not in best.flags
    assert main([str(folder), "--input=1x512", "--gpu=a100-40gb", "--memory=30GiB", *shlex.split(best.flags)]) == 0
