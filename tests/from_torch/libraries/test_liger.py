from importlib.util import find_spec

import pytest
import torch

import memest
from memest.errors import OptionError

pytestmark = pytest.mark.skipif(not find_spec("liger_kernel"), reason="Liger is not installed")

TOKENS, VOCABULARY = 4 * 512, 50_000


def test_a_fused_loss_never_holds_the_logits(save_config):
    """The plain loss holds three fp32 tensors of their size in backward."""
    folder = save_config(vocab_size=VOCABULARY, dtype="bfloat16")
    plain, fused = (memest.estimate(folder, "4x512", liger=each).peak.allocated for each in (None, "loss"))
    assert fused < 2 * TOKENS * VOCABULARY and plain > 3 * 4 * TOKENS * VOCABULARY


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "Gemma2ForCausalLM", "GraniteForCausalLM"])
def test_transformers_and_torch_are_left_as_they_were(save_config, architecture):
    """Liger replaces classes, methods and functions, and for Granite torch's own cross_entropy."""
    folder, loss = save_config(architecture), torch.nn.functional.cross_entropy
    before = memest.estimate(folder, "2x64")
    assert any(row.type.startswith("Liger") for row in memest.estimate(folder, "2x64", liger="all").layers)
    after = memest.estimate(folder, "2x64")
    assert (after.peak, after.layers) == (before.peak, before.layers) and torch.nn.functional.cross_entropy is loss


def test_the_kernels_for_experts_leave_no_doubt_and_a_second_trace_tunes_as_briefly(save_config, monkeypatch):
    from triton.backends.nvidia.driver import CudaDriver

    flushes = []  # the real benchmark flushes the cache before each of its many calls
    monkeypatch.setattr(CudaDriver, "clear_cache", lambda _, cache: flushes.append(cache))
    folder = save_config("MixtralForCausalLM", num_hidden_layers=1)
    first, second = (memest.estimate(folder, "2x64", liger="all", mode="infer") for _ in range(2))
    assert not first.incomplete and first.peak == second.peak and not flushes


@pytest.mark.parametrize(
    ("architecture", "settings", "message"),
    [
        ("BertForMaskedLM", {"liger": "all"}, "no kernels for the model type bert.* It has them for .*llama"),
        ("LlamaForSequenceClassification", {"liger": "loss"}, "none for a LlamaForSequenceClassification. Use .*all"),
        ("LlamaForCausalLM", {"liger": "loss", "mode": "infer"}, "inference, which has no loss"),
    ],
)
def test_where_it_would_change_nothing_it_is_refused(save_config, architecture, settings, message):
    with pytest.raises(OptionError, match=message):
        memest.estimate(save_config(architecture), "2x16", **settings)


def test_a_module_is_pointed_to_its_config():
    with pytest.raises(OptionError, match=r"doesn't apply to a module. Give the model's name or its config"):
        memest.estimate(torch.nn.Linear(4, 4), (2, 4), liger="loss")
