import json

import pytest

SMALL = {
    "vocab_size": 1000,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@pytest.fixture
def save_config(tmp_path):
    """Saves the config of a transformers class in a folder of its own, and returns the folder."""
    transformers = pytest.importorskip("transformers")

    def save(architecture="LlamaForCausalLM", small=True, **fields):
        fields = {"architectures": [architecture], **(SMALL if small else {}), **fields}
        if small and "Causal" in architecture:
            fields.setdefault("num_key_value_heads", 2)
        extra = {key: fields.pop(key) for key in ("quantization_config", "auto_map") if key in fields}
        folder = tmp_path / f"model-{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        config = getattr(transformers, architecture).config_class(**fields)
        (folder / "config.json").write_text(json.dumps(json.loads(config.to_json_string()) | extra, indent=2))
        return folder

    return save
