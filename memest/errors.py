"""The errors that memest raises on purpose. Each message names the cause and the cure."""

from memest.notes import Text, as_string


class MemestError(Exception):
    """Base of every error that the user can put right."""

    def __init__(self, text: Text = "") -> None:
        super().__init__(as_string(text))

    @property
    def text(self) -> Text:
        """The message, for use as a fact of another note."""
        return self.args[0] if len(self.args) == 1 else str(self)


class ModelError(MemestError):
    """The model file is missing, damaged, not ONNX, or past a stated limit."""


class ShapeError(MemestError):
    """The input shapes don't suit the model, or a size can't be worked out."""


class OptionError(MemestError, ValueError):
    """An option has a value that means nothing, or contradicts another."""


class MeasureError(MemestError):
    """A real pass can't be run on this machine."""
