"""The rules of the standard step that hold whether it is simulated from a file, traced, or run on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from memest.errors import OptionError
from memest.notes import Note, Setting, Text, deciding

# The second step is the first with optimizer state; the third is the first to start from its cache.
STEPS = 3

_IMAGE_CHANNELS = 3
_SHOWN_PATHS = 5


def choose_loss(shape: Sequence[int], input_shape: Sequence[int], is_projected: bool) -> str:
    """Class scores get cross-entropy, an image or a single number gets MSE, and features get their mean.

    `shape` is that of the first output. It is projected if a Linear or a convolution made it, with nothing after that
    but views, casts, resizing and softmax.
    """
    rank = len(shape)
    classes = shape[-1] if rank == 3 else shape[1] if rank > 1 else 1
    if classes == 1 or (rank > 3 and (classes == _IMAGE_CHANNELS or tuple(shape) == tuple(input_shape))):
        return "mse"
    return "cross-entropy" if rank == 2 or is_projected else "mean"


def assumed_loss(loss: str) -> Note:
    return deciding(
        Note("The loss is assumed to be {}, going by the output. {} sets another.", loss, Setting("loss")), "loss"
    )


def nothing_to_train(cause: Text) -> OptionError:
    return OptionError(Note("{}, so there is nothing to train. Pass {}.", cause, Setting("mode", "infer")))


def unmatched_pattern(option: str, pattern: str, paths: Sequence[str]) -> OptionError:
    """A pattern of `freeze` or `checkpoint` that takes nothing would pass for a saving that isn't there."""
    from difflib import get_close_matches

    endings = [path for path in paths if fnmatchcase(path, f"*.{pattern}")]
    nearest = endings or get_close_matches(pattern, paths) or sorted(paths, key=lambda path: path.count("."))
    examples = ", ".join(nearest[:_SHOWN_PATHS])
    return OptionError(Note("{} matches no module. Paths look like: {}.", Setting(option, pattern), examples))
