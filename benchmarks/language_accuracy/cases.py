"""The models and command lines of the recording. Each has the widths of a published model, and fewer layers."""

import transformers

SMALL = {"num_hidden_layers": 4, "pad_token_id": 0}
QWEN = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2, **SMALL}
EXPERTS = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 32000, **SMALL}
WIDE = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "vocab_size": 32000, **SMALL}

# The class of the model, and the fields of its config that differ from the class's defaults.
MODELS = {
    "mistral": ("MistralForCausalLM", {**WIDE, "num_key_value_heads": 4, "sliding_window": 512}),
    "gemma2": ("Gemma2ForCausalLM", {**SMALL, "vocab_size": 64000, "sliding_window": 512}),
    "gemma3": ("Gemma3ForCausalLM", {**SMALL, "num_hidden_layers": 6, "vocab_size": 64000, "sliding_window": 512}),
    "phi3": ("Phi3ForCausalLM", SMALL),
    "phi": ("PhiForCausalLM", SMALL),
    "qwen2": ("Qwen2ForCausalLM", {**QWEN, "tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", {**QWEN, "vocab_size": 50000}),
    "qwen3-moe": ("Qwen3MoeForCausalLM", {**EXPERTS, "num_experts": 32, "num_experts_per_tok": 4}),
    "qwen2-moe": ("Qwen2MoeForCausalLM", {**EXPERTS, "num_experts": 16, "moe_intermediate_size": 704}),
    "olmoe": ("OlmoeForCausalLM", {**EXPERTS, "num_experts": 16, "intermediate_size": 1024}),
    "neox": ("GPTNeoXForCausalLM", WIDE),
    "opt": ("OPTForCausalLM", {}),
    "falcon": ("FalconForCausalLM", {**SMALL, "hidden_size": 2048, "num_attention_heads": 32}),
    "bloom": ("BloomForCausalLM", {"hidden_size": 1024, "n_head": 16, "n_layer": 4, "vocab_size": 50000}),
    "t5": ("T5ForConditionalGeneration", {"decoder_start_token_id": 0}),
    "bart": ("BartForConditionalGeneration", {"encoder_layers": 4, "decoder_layers": 4}),
    "bert": ("BertForMaskedLM", {}),
    "roberta": ("RobertaForSequenceClassification", {}),
    "deberta": ("DebertaV2ForTokenClassification", {**SMALL, "relative_attention": True, "pos_att_type": ["p2c"]}),
    "distilbert": ("DistilBertForQuestionAnswering", {}),
    "vit": ("ViTForImageClassification", {}),
    "swin": ("SwinForImageClassification", {}),
    "whisper": ("WhisperForConditionalGeneration", {}),
}

COMMANDS = """
mistral --input 2x1024 --precision bf16
mistral --input 4x256 --precision bf16 --generate 400
mistral --input 2x1024 --precision bf16 --lora 16 --quantize int8
mistral --input 2x1024 --precision amp-bf16 --devices 8 --parallel fsdp
gemma2 --input 2x1024 --precision bf16 --lora 8 --checkpoint auto
gemma2 --input 4x1024 --precision bf16 --generate 32
gemma3 --input 1x1024 --precision bf16 --optimizer adamw-8bit
gemma3 --input 8x400 --precision bf16 --generate 200
phi3 --input 2x1024 --precision bf16 --lora 16 --quantize nf4 --checkpoint auto
phi3 --input 8x128 --precision fp16 --generate 200
phi --input 1x1024 --precision amp-bf16 --optimizer adamw-fused --checkpoint auto
phi --input 2x512 --precision bf16 --devices 2 --parallel ddp
qwen2 --input 2x512 --precision bf16 --optimizer adafactor
qwen2 --input 4x1024 --precision bf16 --generate 16 --quantize int8
qwen2 --input 2x512 --precision bf16 --devices 4 --parallel fsdp --checkpoint auto
qwen3 --input 2x1024 --precision amp-bf16 --lora 32 --quantize nf4
qwen3 --input 2x1024 --precision bf16 --lora 16 --devices 4 --parallel ddp
qwen3 --input 2x1024 --precision bf16 --attention eager
qwen3-moe --input 2x1024 --precision bf16
qwen3-moe --input 4x512 --precision bf16 --generate 16
qwen2-moe --input 2x1024 --precision bf16 --lora 8 --checkpoint auto
olmoe --input 2x512 --precision amp-bf16 --optimizer adamw-fused
olmoe --input 2x1024 --precision amp-bf16 --devices 8 --parallel fsdp --checkpoint auto
neox --input 2x1024 --precision bf16
opt --input 4x1024 --precision amp-bf16
opt --input 16x256 --precision fp16 --generate 100
falcon --input 2x512 --precision bf16
bloom --input 2x1024 --precision bf16 --checkpoint auto
t5 --input 8x256 --precision fp32
t5 --input 8x512 --precision bf16 --lora 16
t5 --input 16x256 --precision fp32 --generate 100
bart --input 8x256 --precision amp-bf16
bart --input 8x512 --precision fp16 --generate 64
bert --input 16x256 --precision amp-bf16
bert --input 32x512 --precision fp16 --mode infer
roberta --input 32x128 --precision fp32 --lora 8
deberta --input 8x256 --precision amp-bf16
distilbert --input 16x384 --precision fp32
vit --input 32x3x224x224 --precision amp-bf16
swin --input 32x3x224x224 --precision fp32
whisper --input 8x80x3000 --precision amp-bf16
whisper --input 8x80x3000 --precision fp16 --generate 64
scripts/qlora.py -- --bits 4
scripts/qlora.py -- --bits 8
scripts/qlora.py -- --bits 16
scripts/chat.py --
scripts/sharded.py --devices 4 -- --kind fsdp1
scripts/sharded.py --devices 4 -- --kind zero
scripts/sharded.py --devices 4 -- --kind bucket-view
scripts/trainer.py --devices 4 --
scripts/trainer.py --devices 4 -- --fsdp
""".strip().splitlines()

PRETRAINED = "qwen3"  # the scripts read this model from the folder in the variable MODEL


def config_of(name, **more):
    architecture, fields = MODELS[name]
    return getattr(transformers, architecture).config_class(architectures=[architecture], **fields, **more)
