import pytest
import torch
from torch import nn

import memest
from memest.errors import OptionError
from memest.from_torch.libraries.transformers import generation

transformers = pytest.importorskip("transformers")

BART = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 2, "vocab_size": 100, "forced_eos_token_id": None}


def real_cache_bytes(folder, shape, tokens):
    config = transformers.AutoConfig.from_pretrained(folder)
    model, prompt = getattr(transformers, config.architectures[0])(config).eval(), torch.full(shape, 5)
    cache = model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, return_dict_in_generate=True)
    cache = cache.past_key_values
    parts = (cache.self_attention_cache, cache.cross_attention_cache) if config.is_encoder_decoder else (cache,)
    return sum(layer.keys.nbytes + layer.values.nbytes for part in parts for layer in part.layers)


@pytest.mark.parametrize(
    ("architecture", "fields"),
    [
        ("LlamaForCausalLM", {}),
        ("Gemma2ForCausalLM", {"sliding_window": 24, "head_dim": 32}),
        ("BartForConditionalGeneration", {"small": False, **BART}),
    ],
)
def test_the_cache_is_as_large_as_a_real_one(save_config, architecture, fields):
    folder = save_config(architecture, **fields)
    result = memest.estimate(folder, "2x8", generate=40)
    assert result.totals.kv_cache == real_cache_bytes(folder, (2, 8), 40)
    assert result.outputs[0].shape == (2, 41 if "Bart" in architecture else 48)
    assert result.step.mode == "infer"


def test_the_default_prompt_leaves_room_for_the_new_tokens(save_config):
    result = memest.estimate(save_config("GPT2LMHeadModel", max_position_embeddings=64), generate=24)
    assert (result.inputs[0].shape, result.outputs[0].shape) == ((1, 40), (1, 64))


def test_whisper_ends_although_it_searches_its_tokens_for_timestamps(save_config):
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 50}
    result = memest.estimate(save_config("WhisperForConditionalGeneration", small=False, **sizes), generate=20)
    assert result.totals.kv_cache == 2 * 384 * 4 * (20 + 50)


def test_thousands_of_tokens_take_five_steps(save_config, monkeypatch):
    calls, forward = [], transformers.LlamaModel.forward
    monkeypatch.setattr(transformers.LlamaModel, "forward", lambda *a, **k: calls.append(1) or forward(*a, **k))
    folder = save_config(max_position_embeddings=32768)
    few = memest.estimate(folder, "4x16", generate=5)
    steps_for_five = len(calls)
    many = memest.estimate(folder, "4x16", generate=20_000)
    assert len(calls) == 2 * steps_for_five
    assert many.totals.kv_cache * (16 + 4) == few.totals.kv_cache * (16 + 19_999)


@pytest.mark.parametrize("window", [None, 30])
def test_skipping_ahead_gives_the_memory_of_tracing_every_token(save_config, monkeypatch, window):
    """A batch so large that the cache outgrows its block every eight tokens."""
    folder = save_config("MistralForCausalLM", sliding_window=window, num_hidden_layers=1, num_key_value_heads=4)
    skipped = memest.estimate(folder, "512x4", generate=50, gpu="h100").peak
    monkeypatch.setattr(generation, "can_extend", lambda _: False)
    traced = memest.estimate(folder, "512x4", generate=50, gpu="h100").peak
    assert traced.reserved > 1.2 * traced.allocated
    assert skipped.allocated == pytest.approx(traced.allocated, rel=0.02)
    assert skipped.reserved == pytest.approx(traced.reserved, rel=0.05)


def test_reserved_memory_stops_at_the_cards(save_config):
    folder = save_config(num_key_value_heads=4, max_position_embeddings=8192)
    result = memest.estimate(folder, "256x4", generate=4000, gpu="t4")
    assert result.verdict.fits
    assert 2 * result.peak.allocated < result.peak.process <= result.verdict.memory


class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 50)

    def forward(self, tokens):
        return self.table(tokens)

    def generate(self, tokens, max_new_tokens):
        for _ in range(max_new_tokens):
            tokens = torch.cat([tokens, self(tokens)[:, -1:].argmax(-1)], dim=1)
        return tokens


def test_a_module_generates_with_its_own_method():
    assert memest.estimate(Writer(), "2x8", generate=5000).outputs[0].shape == (2, 5008)
    with pytest.raises(OptionError, match="Linear has none"):
        memest.estimate(nn.Linear(4, 4), "2x4", generate=5)
