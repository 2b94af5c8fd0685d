"""The errors that memest raises on purpose. Each message names the cause and the cure."""

from memest.notes import Text, as_string, worded


class MemestError(Exception):
    """Base of every error that the user can put right."""

    keywords = False  # whether the message names options as Python keywords, not as flags

    def __init__(self, text: Text = "") -> None:
        super().__init__(as_string(text))

    def __str__(self) -> str:
        return worded(self.text, self.keywords)

    @property
    def text(self) -> Text:
        """The message, for use as a fact of another note."""
        text: Text = self.args[0]
        return text


class ModelError(MemestError):
    """The model file is missing, damaged, not ONNX, or past a stated limit."""


class ShapeError(MemestError):
    """The input shapes don't suit the model, or a size can't be worked out."""


class OptionError(MemestError, ValueError):
    """An option has a value that means nothing, or contradicts another."""


class MeasureError(MemestError):
    """A real pass can't be run on this machine."""
