"""Turns an ONNX file into a timeline. The stages are reading, shapes, layers, and then a runtime."""
