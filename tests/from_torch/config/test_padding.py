"""The remark on a job that fits only without padding."""

from unittest import mock

import pytest

import memest
from memest.from_torch.config.front_end import open_config
from memest.from_torch.config.program import ConfigProgram
from memest.planning.job import Job

PADDED = ["4x2048", "attention_mask:4x2048"]


def test_the_answer_says_what_padding_adds_only_if_that_changes_the_verdict(save_config):
    folder = save_config(dtype="bfloat16")
    plain, padded = (memest.estimate(folder, each, gpu="a100-40gb").verdict.needed for each in ("4x2048", PADDED))
    result = memest.estimate(folder, "4x2048", gpu="a100-40gb", memory=(plain + padded) // 2)
    assert result.verdict.fits and "add --input attention_mask:4x2048" in result.remarks[0]
    for memory in (padded + (1 << 20), plain - (1 << 20)):
        assert not memest.estimate(folder, "4x2048", gpu="a100-40gb", memory=memory).remarks


def test_with_memory_to_spare_no_padded_batch_is_traced(save_config):
    with mock.patch.object(ConfigProgram, "make_inputs", autospec=True, side_effect=ConfigProgram.make_inputs) as made:
        memest.estimate(save_config(), "4x256", gpu="a100-40gb")
    assert made.called and not any("attention_mask" in call.args[0].options.inputs for call in made.call_args_list)


@pytest.mark.parametrize("settings", [{}, {"checkpoint": "auto"}, {"mode": "infer"}, {"generate": 64}])
@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "GemmaForCausalLM"])
def test_the_bound_is_above_what_a_padded_batch_adds(save_config, architecture, settings):
    folder = save_config(architecture, dtype="bfloat16", num_hidden_layers=4, max_position_embeddings=4096)
    plain, padded = (
        Job.of(*open_config(folder, each, {"gpu": "a100-40gb", **settings})) for each in ("4x2048", PADDED)
    )
    assert 0 < padded.usage().allocated - plain.usage().allocated <= plain.simulation.padding.most
