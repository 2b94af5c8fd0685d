"""LoRA, quantized weights, pretrained models and generation, by running their own libraries."""
