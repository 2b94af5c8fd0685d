"""The real pass on a GPU. torch and onnxruntime are imported only in the child process that runs it."""

from memest.measure.verification import confirm, verify

__all__ = ["confirm", "verify"]
