"""--parallel zero1 to zero3, --offload, and 4-bit weights that are sharded."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from torch import nn

import memest
from memest.errors import ModelError, OptionError
from memest.from_torch.libraries.distributed.rank_zero import as_rank_zero
from tests.docs.pages import ROOT

needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed is not installed")

WIDTH, LAYERS = 1024, 8
WEIGHTS = LAYERS * WIDTH * WIDTH


def estimate(**settings):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False)) for _ in range(LAYERS)))
    return memest.estimate(model, (4, WIDTH), **{"precision": "bf16", **settings})


@needs_deepspeed
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_shards_two_fp32_moments_and_leaves_the_process_as_it_was(stage, capfd):
    before = dict(os.environ), nn.functional.linear
    result = estimate(parallel=f"zero{stage}", devices=4)
    assert result.totals.optimizer == 2 * 4 * WEIGHTS // 4 and result.host is None and not result.warnings
    assert nn.functional.linear is before[1] and os.environ.get("WORLD_SIZE") == before[0].get("WORLD_SIZE")
    assert not torch.distributed.is_initialized() and not capfd.readouterr().out


@needs_deepspeed
def test_mixed_precision_is_deepspeeds_own():
    mixed, half = (estimate(parallel="zero2", devices=2, precision=each) for each in ("amp-bf16", "bf16"))
    assert mixed.peak == half.peak and any("DeepSpeed's own mixed precision" in each for each in mixed.assumptions)


@pytest.mark.parametrize(
    ("parallel", "offload", "bytes_per_weight"),
    [
        ("fsdp", "all", 2 + 2 + 2 * 2),  # a weight, its gradient and two moments
        pytest.param("zero2", "optimizer", 4 + 4 + 2 * 4, marks=needs_deepspeed),  # the same in fp32
        pytest.param("zero3", "all", 2 + 4 + 2 * 4, marks=needs_deepspeed),
    ],
)
def test_what_is_offloaded_counts_on_the_host_and_one_gpu_needs_no_number(parallel, offload, bytes_per_weight):
    result = estimate(parallel=parallel, offload=offload)
    assert result.totals.optimizer == 0 and not result.warnings and result.host.processes == 1
    assert result.host.tensors >= bytes_per_weight * WEIGHTS


def test_a_machine_is_taken_to_have_eight_gpus():
    assert estimate(parallel="fsdp", offload="all", devices=32).host.processes == 8


@needs_deepspeed
def test_it_makes_no_difference_that_deepspeed_was_imported_without_a_gpu():
    code = "import deepspeed, sys; from tests.from_torch.libraries.test_zero_and_offloading import estimate; "
    code += "print(estimate(parallel='zero3', devices=2).peak.allocated, deepspeed.get_accelerator().device_name())"
    environment = os.environ | {"DS_ACCELERATOR": "cpu"}
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.stdout.split()[-2:] == [str(estimate(parallel="zero3", devices=2).peak.allocated), "cpu"], done.stderr


def test_4_bit_weights_are_sharded_and_never_whole_on_one_gpu():
    """All but the head are packed, at half a byte for each weight."""
    pytest.importorskip("bitsandbytes")
    two, four = (estimate(parallel="fsdp", quantize="nf4", mode="infer", devices=each) for each in (2, 4))
    whole = (LAYERS - 1) * WIDTH * WIDTH // 2 + 2 * WIDTH * WIDTH
    shards = [each.peak.breakdown["weights"] for each in (two, four)]
    assert shards[0] - shards[1] == whole // 2 - whole // 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"offload": "optimizer"}, "needs DeepSpeed's ZeRO. Give it with parallel=.zero2"),
        ({"offload": "optimizer", "parallel": "fsdp", "devices": 2}, "FSDP has only offload=.all"),
        ({"offload": "all", "parallel": "zero2"}, "Give it with parallel=.fsdp. or parallel=.zero3"),
        ({"offload": "models"}, "is for a diffusion pipeline.*use parallel=.fsdp"),
        ({"offload": "layers", "parallel": "fsdp"}, "is for a diffusion pipeline"),
        ({"offload": "optimizer", "parallel": "zero3", "mode": "infer"}, "doesn't apply to inference"),
        ({"offload": "all", "parallel": "fsdp", "optimizer": "adamw-8bit"}, "keeps its state on the GPU"),
        ({"parallel": "zero2", "devices": 2, "mode": "infer"}, "shards nothing in inference.*zero3"),
        ({"parallel": "zero1", "devices": 2, "optimizer": "none"}, "needs an optimizer"),
        ({"parallel": "zero3"}, "needs the number of GPUs"),
    ],
)
def test_a_combination_that_means_nothing_is_told_what_to_type(settings, message):
    with pytest.raises(OptionError, match=message):
        estimate(**settings)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16])
def test_a_real_pass_can_gather_in_place(dtype):
    """FSDP gathers into the buffer that holds its own shard, as bytes if the weights have several dtypes."""
    with as_rank_zero(None):
        torch.distributed.init_process_group("nccl", rank=0, world_size=3)
        gathered = torch.tensor([1, 2, 0, 0, 0, 0], dtype=dtype)
        torch.distributed.all_gather_into_tensor(gathered, gathered[:2])
    assert gathered.tolist() == [1, 2] * 3


def test_a_missing_deepspeed_gets_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(ModelError, match=r"not installed. Run: DS_BUILD_OPS=0 pip install deepspeed .*\.\[deepspeed\]"):
        estimate(parallel="zero2", devices=2)


@pytest.mark.parametrize(
    ("case", "library"),
    [
        ("liger under autocast", "liger_kernel"),
        ("zero2 offloaded", "deepspeed"),
        ("zero3 offloaded", "deepspeed"),
        ("zero3 with 4 bits", "deepspeed"),
        ("fsdp offloaded", "peft"),
        ("fsdp with 4 bits", "bitsandbytes"),
    ],
)
def test_the_estimate_is_what_the_h100_measured(case, library):
    if not all(map(find_spec, (library, "transformers", "peft"))):
        pytest.skip(f"{library}, transformers or peft is not installed")
    from benchmarks.recipes.score import HERE, estimate

    runs = map(json.loads, (HERE / "peaks.jsonl").read_text().splitlines())
    recorded, found = next(each for each in runs if each["case"] == case and not each["cap"]), estimate(case)
    assert found["allocated"] == pytest.approx(recorded["allocated"], rel=0.005)
    assert found["process"] == pytest.approx(recorded["process"], rel=0.03)
    assert (found["pinned"] or 0) == pytest.approx(recorded["pinned"], rel=0.005, abs=1 << 20)
