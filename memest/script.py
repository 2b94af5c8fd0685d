"""A training script and its arguments, as the model of an estimate."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from memest.errors import OptionError


@dataclass(frozen=True, init=False)
class Script:
    """A Python file, and the arguments to run it with: a list, or one string as typed in a shell.

    `{batch}` and `{size}` in an argument stand for the number that `fit` searches for.
    """

    path: str
    args: tuple[str, ...]

    def __init__(self, path: str | os.PathLike[str], args: str | Iterable[object] = ()) -> None:
        try:
            words = shlex.split(args) if isinstance(args, str) else map(str, args)
        except ValueError as error:
            raise OptionError(f"The script's arguments can't be split into words: {error}.") from None
        object.__setattr__(self, "path", os.path.expanduser(path))
        object.__setattr__(self, "args", tuple(words))
