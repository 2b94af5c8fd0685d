"""Inference on ONNX Runtime's CUDA provider, with its default settings."""

from memest.from_onnx.onnxruntime.simulation import make_allocator, simulate

__all__ = ["make_allocator", "simulate"]
