"""The command line: arguments in, the public API, a report out."""

from __future__ import annotations

import atexit
import gc
import sys
from argparse import Namespace
from collections.abc import Sequence

from memest.cli.arguments import parse
from memest.cli.commands import BAD_INPUT, COMMANDS
from memest.cli.streams import tell
from memest.errors import MemestError
from memest.front_ends import kind_of
from memest.python_caller import from_the_command_line

INTERRUPTED = 130  # 128 + SIGINT, as shells report it


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done, 1 it does not fit or is out of tolerance, 2 bad input."""
    words = list(sys.argv[1:] if argv is None else argv)
    # A run makes many small objects and few cycles, and the garbage collector would take a third of its time.
    gc.set_threshold(2_000_000)
    atexit.register(gc.freeze)
    arguments = Namespace()
    try:
        command, arguments = parse(words)
        with from_the_command_line():
            return COMMANDS[command](arguments)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if "--debug" in words:
            raise
        # Python's own status for a crash is 1, which a script would read as "it does not fit".
        message = f"memest: error: {error if isinstance(error, MemestError) else _describe_bug(error)}"
        # A script's error quotes its output line by line. Elsewhere a line break comes from a name in the model.
        for line in message.split("\n") if kind_of(vars(arguments).get("model")) == "script" else [message]:
            tell(line)
        return BAD_INPUT


def _describe_bug(error: Exception) -> str:
    return f"internal error, {type(error).__name__}: {error}. This is a bug in memest; --debug shows where."
