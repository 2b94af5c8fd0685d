"""ONNX file and input shapes to a graph with a concrete shape and dtype on every tensor."""
