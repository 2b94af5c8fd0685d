"""Quantized layers and 8-bit optimizers from bitsandbytes."""
