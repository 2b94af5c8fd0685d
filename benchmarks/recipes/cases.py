"""Jobs with Liger, ZeRO, offloading and sharded 4-bit weights. Each is a model, its input and memest's keywords."""

import os

import transformers

os.environ["LIGER_FUSED_MOE_AUTOTUNE"] = "0"  # tuning those kernels takes minutes

DECODER = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "num_hidden_layers": 6,
    "vocab_size": 48000,
    "pad_token_id": 0,
}
DEEP = {**DECODER, "num_hidden_layers": 20}  # enough for the trace to come from shallow copies
LLAMA_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}

# The class of the model, and the fields of its config that differ from the class's defaults.
MODELS = {
    "bert": ("BertForMaskedLM", {"num_hidden_layers": 6}),
    "gemma2": ("Gemma2ForCausalLM", {**DECODER, "sliding_window": 512}),
    "gemma3": ("Gemma3ForCausalLM", {**DECODER, "sliding_window": 512}),
    "gpt2": ("GPT2LMHeadModel", {"n_layer": 6}),
    "llama-8b": ("LlamaForCausalLM", LLAMA_8B),
    "mistral": ("MistralForCausalLM", DEEP),
    "neox": ("GPTNeoXForCausalLM", DECODER),
    "olmo2": ("Olmo2ForCausalLM", DECODER),
    "phi3": ("Phi3ForCausalLM", DECODER),
    "qwen2": ("Qwen2ForCausalLM", {**DECODER, "tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", DEEP),
    "qwen3-moe": ("Qwen3MoeForCausalLM", {**DECODER, "num_hidden_layers": 3, "num_experts": 16}),
}

_TUNED = {"lora": 16, "checkpoint": "auto"}
CASES = {
    "advice for 8B": ("llama-8b", "2x2048", {**_TUNED, "liger": "loss"}),
    "liger with LoRA": ("qwen3", "4x1024", {**_TUNED, "liger": "all"}),
    "liger with soft caps": ("gemma2", "2x1024", {"liger": "all"}),
    "liger under autocast": ("phi3", "2x1024", {"liger": "loss", "precision": "amp-bf16"}),
    "liger with experts": ("qwen3-moe", "2x1024", {"liger": "all"}),
    "zero1 with tied weights": ("qwen2", "2x512", {"parallel": "zero1", "devices": 8}),
    "zero2 in fp32": ("bert", "4x256", {"parallel": "zero2", "devices": 2, "precision": "fp32", "accumulate": True}),
    "zero2 offloaded": ("neox", "2x512", {"parallel": "zero2", "devices": 1, "offload": "optimizer"}),
    "zero3 with liger": ("olmo2", "4x1024", {"parallel": "zero3", "devices": 8, "liger": "all", "checkpoint": "auto"}),
    "zero3 with LoRA": ("qwen2", "2x512", {**_TUNED, "parallel": "zero3", "devices": 4}),
    "zero3 offloaded": ("gpt2", "2x512", {"parallel": "zero3", "devices": 4, "offload": "all"}),
    "zero3 with 4 bits": ("olmo2", "2x512", {"lora": 8, "parallel": "zero3", "devices": 2, "quantize": "nf4"}),
    "fsdp offloaded": ("gemma3", "2x512", {"parallel": "fsdp", "devices": 2, "offload": "all"}),
    "fsdp with 4 bits": ("mistral", "2x1024", {**_TUNED, "parallel": "fsdp", "devices": 4, "quantize": "nf4"}),
}


def config_of(model):
    architecture, fields = MODELS[model]
    return getattr(transformers, architecture).config_class(architectures=[architecture], dtype="bfloat16", **fields)
