"""Pretrained models, generation and the Trainer of transformers."""
