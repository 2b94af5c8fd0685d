"""Scripts that configure the allocator, or ask about the card."""

import pytest

import memest
from tests.from_torch.scripts import PRELUDE
from tests.models import MIB
from tests.timeline.test_allocator_settings import CASES

GIB = 1024 * MIB
MOMENTS = [case for case in CASES if case.get("allocated") and "events" not in case]
PINNING = "spike(6000)\nsmall = torch.empty(30 << 20, dtype=torch.uint8, device='cuda')\nspike(6500)"


def setting(text):
    return f"import os\nos.environ['PYTORCH_ALLOC_CONF'] = {text!r}\n{PRELUDE}"


@pytest.mark.parametrize("case", MOMENTS, ids=range(len(MOMENTS)))
def test_a_setting_counts_from_when_it_did_on_the_gpu(estimate, case):
    code = case["code"].rpartition("; print(")[0]
    check = f"assert torch.cuda.memory_allocated() == {case['allocated']}, torch.cuda.memory_allocated()"
    result = estimate(f"import os\nos.environ.update({case['variables']})\n{code}\n{check}", prelude="")
    assert not result.coverage.error and not result.incomplete


def test_max_split_size_keeps_a_small_tensor_out_of_a_large_block(estimate):
    assert not estimate(PINNING, memory="10GiB").verdict.fits
    assert estimate(PINNING, memory="10GiB", prelude=setting("max_split_size_mb:128")).verdict.fits


@pytest.mark.parametrize("text", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_pages_are_reused_for_larger_tensors(estimate, text):
    script = "\n".join(f"spike({size})" for size in range(20, 400, 20))
    assert estimate(script, prelude=setting(text)).peak.reserved < 500 * MIB < 3 * GIB < estimate(script).peak.reserved


def test_a_variable_that_is_set_too_late_is_pointed_out(estimate):
    result = estimate(
        f"import os\nos.environ['PYTORCH_ALLOC_CONF'] = 'max_split_size_mb:128'\n{PINNING}", memory="10GiB"
    )
    assert not result.verdict.fits and any("after CUDA has started" in line for line in result.warnings)


def test_settings_that_change_in_the_middle_of_the_work_are_a_doubt(estimate):
    change = "torch._C._accelerator_setAllocatorSettings('expandable_segments:True')"
    assert not estimate(f"{change}\nspike(900)").incomplete
    assert "train.py:12 changes the allocator" in str(estimate(f"spike(500)\n{change}\nspike(900)").warnings)


@pytest.mark.parametrize(
    ("prelude", "script", "fits"),
    [
        (setting("per_process_memory_fraction:0.1"), "spike(9000)", False),
        (PRELUDE, "torch.cuda.set_per_process_memory_fraction(0.1)\nspike(9000)", False),
        (PRELUDE, "torch.cuda.set_per_process_memory_fraction(0.1)\nspike(7000)", True),
        (PRELUDE, "cap = torch.cuda.set_per_process_memory_fraction\ncap(0.1)\nspike(99)\ncap(1.0)\nspike(9000)", True),
        (
            PRELUDE,
            "cap = torch.cuda.set_per_process_memory_fraction\ncap(0.1)\nspike(9000)\ncap(1.0)\nspike(9900)",
            False,
        ),
    ],
    ids=range(5),
)
def test_the_memory_fraction_caps_the_job(estimate, prelude, script, fits):
    """A tenth of the H100 is 7.9 GiB."""
    result = estimate(script, prelude=prelude)
    assert result.verdict.fits is fits and (fits or "memory fraction" in str(result))


def test_the_free_memory_is_what_was_given(estimate):
    script = "free, total = torch.cuda.mem_get_info()\nassert total > 79 << 30\nspike(free // 2 >> 20)"
    assert estimate(script, memory="8GiB", context=0).peak.allocated / GIB == pytest.approx(4, abs=0.01)


def test_without_a_card_the_memory_is_its_total(warm, tmp_path):
    (tmp_path / "train.py").write_text(f"{PRELUDE}spike(torch.cuda.get_device_properties(0).total_memory >> 21)")
    result = memest.estimate(memest.Script("train.py"), memory="8GiB", torch_version="2.11")
    assert result.peak.allocated / GIB == pytest.approx(4, abs=0.01)


def test_compare_runs_code_that_asks_about_its_card_on_each():
    import torch

    class HalfTheCard(torch.nn.Linear):
        def forward(self, x):
            x.new_empty(torch.cuda.mem_get_info()[1] // 8)
            return super().forward(x)

    cards = memest.compare(HalfTheCard(4, 4), torch.ones(1, 4), gpus=["a100 40gb", "a100 80gb"], mode="infer").cards
    assert [card.allocated / card.memory for card in cards] == pytest.approx([0.5, 0.5], abs=0.01)


@pytest.mark.parametrize(("config", "handle"), [(":4096:8", 32), (":16:8", 0), (":4096:32", 128)])
def test_a_cublas_handle_takes_the_workspace_that_the_script_configures(estimate, config, handle):
    """As `python -m calibration.context` read them on an H200, where a handle takes 64 MiB by default."""

    def context(first_line):
        peak = estimate(f"import os\n{first_line}\nx = torch.ones(8, 8, device='cuda')\nx @ x").peak
        return (peak.process - peak.reserved) / MIB

    assert context(f"os.environ['CUBLAS_WORKSPACE_CONFIG'] = {config!r}") - context("") == pytest.approx(
        handle - 64, abs=1
    )


def test_the_shells_settings_hold_for_a_module_too(monkeypatch):
    import torch

    def peak():
        return memest.estimate(
            torch.nn.Linear(4, 4, bias=False), torch.ones(1, 4), gpu="h100", mode="infer"
        ).peak.allocated

    usual = peak()
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:9")
    assert peak() - usual == 4 * MIB
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "roundup_power2_divisions:2")
    assert peak() - usual == 16 * MIB
