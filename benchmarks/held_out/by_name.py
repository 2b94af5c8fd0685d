"""Hugging Face models and recipes on which no rule may be corrected. Each has a few narrow layers."""

import transformers

ENCODER = {"num_hidden_layers": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "vocab_size": 32000}
SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8, **ENCODER}
DECODER = {**SIZES, "num_key_value_heads": 4}
DEEP = {**DECODER, "num_hidden_layers": 10}
EXPERTS = {**DECODER, "num_hidden_layers": 3, "intermediate_size": 512, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 256, "q_lora_rank": 384, "num_key_value_heads": 8, "first_k_dense_replace": 1}
ROUTED = {"n_routed_experts": 8, "moe_intermediate_size": 512, "n_group": 2, "topk_group": 1}
TRANSLATOR = {"d_model": 512, "encoder_layers": 3, "decoder_layers": 3, "vocab_size": 32000}

# The class of the model, and the fields of its config that differ from the class's defaults.
MODELS = {
    "arcee": ("ArceeForCausalLM", DECODER),
    "camembert": ("CamembertForMaskedLM", ENCODER),
    "deepseek": ("DeepseekV3ForCausalLM", {**EXPERTS, **LATENT, **ROUTED}),
    "dinov2": ("Dinov2WithRegistersForImageClassification", {"num_hidden_layers": 4}),
    "ernie": ("Ernie4_5ForCausalLM", DEEP),
    "eurobert": ("EuroBertForTokenClassification", {**DECODER, "mask_token_id": 3}),
    "glm4": ("Glm4ForCausalLM", DECODER),
    "granite-moe": ("GraniteMoeForCausalLM", {**EXPERTS, "num_local_experts": 8}),
    "helium": ("HeliumForCausalLM", DECODER),
    "lfm2": ("Lfm2ForCausalLM", {**DECODER, "full_attn_idxs": [1, 3]}),
    "longt5": ("LongT5ForConditionalGeneration", {"num_layers": 3, "decoder_start_token_id": 0}),
    "ministral": ("MinistralForCausalLM", {**DECODER, "head_dim": 128, "sliding_window": 256}),
    "olmo3": ("Olmo3ForCausalLM", {**DECODER, "sliding_window": 256}),
    "phi-moe": ("PhimoeForCausalLM", {**EXPERTS, "num_local_experts": 8}),
    "plbart": ("PLBartForConditionalGeneration", {**TRANSLATOR, "d_model": 768, "decoder_start_token_id": 2}),
    "seed": ("SeedOssForCausalLM", DECODER),
    "smollm3": ("SmolLM3ForCausalLM", DEEP),
    "xlm-roberta": ("XLMRobertaXLForSequenceClassification", SIZES),
}

_BF16, _MIXED = {"precision": "bf16"}, {"precision": "amp-bf16"}
_TUNED = {**_BF16, "lora": 16, "checkpoint": "auto"}
# The model, its input and memest's keywords
JOBS = [
    ("arcee", "2x1024", _BF16),
    ("arcee", "4x512", {**_BF16, "lora": 8, "quantize": "int8"}),
    ("arcee", "2x512", {**_BF16, "devices": 4, "parallel": "zero2"}),
    ("camembert", "8x256", _MIXED),
    ("deepseek", "2x1024", _BF16),
    ("deepseek", "8x256", {**_BF16, "generate": 40}),
    ("dinov2", "32x3x224x224", _MIXED),
    ("ernie", "2x1024", {**_TUNED, "quantize": "nf4"}),
    ("ernie", "2x512", {**_MIXED, "devices": 8, "parallel": "fsdp"}),
    ("eurobert", "8x512", {**_BF16, "lora": 8}),
    ("glm4", "2x1024", {**_BF16, "liger": "all"}),
    ("glm4", "2x512", {**_BF16, "optimizer": "adamw-8bit"}),
    ("granite-moe", "2x1024", _MIXED),
    ("helium", "2x512", {**_BF16, "devices": 2, "parallel": "ddp"}),
    ("helium", "8x512", {"precision": "fp16", "generate": 30, "quantize": "nf4"}),
    ("lfm2", "2x1024", _TUNED),
    ("lfm2", "8x512", {**_BF16, "generate": 40}),
    ("longt5", "4x512", {"precision": "fp32", "optimizer": "adafactor"}),
    ("ministral", "16x200", {**_BF16, "generate": 100}),
    ("ministral", "2x1024", {**_BF16, "attention": "eager"}),
    ("olmo3", "4x1024", {**_TUNED, "liger": "loss"}),
    ("olmo3", "2x512", {**_BF16, "devices": 2, "parallel": "fsdp", "offload": "all"}),
    ("phi-moe", "2x1024", {**_BF16, "checkpoint": "auto"}),
    ("plbart", "8x256", {**_MIXED, "optimizer": "adamw-fused"}),
    ("plbart", "16x512", {"precision": "fp16", "generate": 30}),
    ("seed", "2x512", {**_BF16, "devices": 8, "parallel": "zero3"}),
    ("seed", "2x512", {**_BF16, "devices": 2, "parallel": "zero1"}),
    ("smollm3", "4x1024", {**_BF16, "liger": "all", "checkpoint": "auto"}),
    ("smollm3", "2x512", {**_TUNED, "devices": 4, "parallel": "fsdp", "quantize": "nf4"}),
    ("xlm-roberta", "32x512", {"precision": "fp16", "mode": "infer"}),
]


def config_of(model):
    architecture, fields = MODELS[model]
    return getattr(transformers, architecture).config_class(architectures=[architecture], **fields)
