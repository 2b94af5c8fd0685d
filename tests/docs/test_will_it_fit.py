import json
import shlex

import pytest

from memest.cli import main
from tests.docs.pages import blocks

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")
pytest.importorskip("bitsandbytes")

QWEN3_8B = {"num_hidden_layers": 36, "intermediate_size": 12288, "num_key_value_heads": 8, "dtype": "bfloat16"}


@pytest.fixture
def cached_config(tmp_path, monkeypatch):
    """The Hub's cache as it is after a first run, with the network off."""
    from huggingface_hub import constants

    repo, commit = tmp_path / "models--Qwen--Qwen3-8B", "a" * 40
    config = transformers.Qwen3Config(architectures=["Qwen3ForCausalLM"], **QWEN3_8B)
    config.save_pretrained(repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("command", blocks("docs/how-to/will-it-fit.md", "sh"))
def test_a_command_gives_the_verdict_that_the_page_states(cached_config, capsys, command):
    fits = "# doesn't fit" not in command
    assert main([*shlex.split(command, comments=True)[1:], "--format=json"]) == (0 if fits else 1)
    answer = json.loads(capsys.readouterr().out)
    assert (answer["verdict"]["fits"], answer["batch"] >= 2) == (fits, True)
    assert fits or any(each["reaches_goal"] and "--lora" in each["flags"] for each in answer["advice"])
