"""ONNX file and input shapes to a graph with a concrete shape and dtype on every tensor."""

from memest.graph.model import Model, load
from memest.graph.types import Declared, Graph, Node, Shape, Tensor

__all__ = ["Declared", "Graph", "Model", "Node", "Shape", "Tensor", "load"]
