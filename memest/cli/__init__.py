"""The command line: arguments in, the public API, a report out."""

from __future__ import annotations

import atexit
import gc
import sys
from argparse import Namespace
from collections.abc import Sequence

from memest.cli.arguments import parse, split_at_dashes
from memest.cli.commands import BAD_INPUT, COMMANDS
from memest.cli.streams import tell, tell_lines
from memest.errors import MemestError, ModelError, ShapeError
from memest.front_ends import kind_of

INTERRUPTED = 130  # 128 + SIGINT, as shells report it


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done; 1 it does not fit, memest is not sure, or out of tolerance; 2 bad input."""
    own, after_dashes = split_at_dashes(sys.argv[1:] if argv is None else argv)
    # A run makes many small objects and few cycles, and the garbage collector would take a third of its time.
    gc.set_threshold(2_000_000)
    atexit.register(gc.freeze)
    arguments = Namespace()
    try:
        command, arguments = parse(own, after_dashes)
        return COMMANDS[command](arguments)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if "--debug" in own:
            raise
        # Python's own status for a crash is 1, which a script would read as "it does not fit".
        message = f"memest: error: {error if isinstance(error, MemestError) else _describe_bug(error)}"
        # An error of the user's code quotes its traceback. In one about a file, a line break is part of a name in it.
        is_about_a_file = isinstance(error, ModelError | ShapeError) and _runs_no_code(arguments)
        (tell if is_about_a_file else tell_lines)(message)
        return BAD_INPUT


def _runs_no_code(arguments: Namespace) -> bool:
    return kind_of(vars(arguments).get("model")) == "onnx" and not vars(arguments).get("module")


def _describe_bug(error: Exception) -> str:
    return f"internal error, {type(error).__name__}: {error}. This is a bug in memest; --debug shows where."
