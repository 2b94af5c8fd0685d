"""Messages for a model that raises an exception of its own."""

from __future__ import annotations

import traceback

from memest.errors import ModelError, ShapeError
from memest.from_torch.gpu.record.source_lines import shown_name

_LONGEST_MESSAGE = 400


class RunError(ModelError, ShapeError):
    """The model fails on these inputs. Whether the model or the shapes are at fault can't be told."""


def describe(error: BaseException) -> str:
    """The exception, and the innermost line outside PyTorch and memest that led to it."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    frame, name = next(((each, name) for each in frames if (name := shown_name(each.filename))), (None, ""))
    place = f" at {name}:{frame.lineno}" if frame else ""
    text = " ".join(str(error).split())[:_LONGEST_MESSAGE].rstrip(".")
    return f"It raised {type(error).__name__}{place}{': ' if text else ''}{text}."
