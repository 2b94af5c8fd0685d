"""Reads an ONNX file, without its weights, into plain Python objects."""
