"""The errors that memest raises on purpose. Each message names the cause and the cure."""


class MemestError(Exception):
    """Base of every error that the user can put right."""


class ModelError(MemestError):
    """The model file is missing, damaged, not ONNX, or past a stated limit."""


class ShapeError(MemestError):
    """The input shapes don't suit the model, or a size can't be worked out."""


class OptionError(MemestError, ValueError):
    """An option has a value that means nothing, or contradicts another."""


class MeasureError(MemestError):
    """A real pass can't be run on this machine."""
