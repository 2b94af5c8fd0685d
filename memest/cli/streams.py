"""Writes reports and messages to the standard streams, which may be closed or full."""

from __future__ import annotations

import errno
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from memest.cli.output_file import write_file
from memest.errors import OptionError
from memest.report.text import printable


def tell(message: str) -> None:
    """Writes one line to standard error. Messages quote names from the model, so they are made printable too."""
    write_to_stderr(printable(message) + "\n")


def tell_lines(message: str) -> None:
    """Like `tell`, for text that keeps its lines, such as a traceback."""
    for line in message.splitlines():
        tell(line.expandtabs())


def write_to_stderr(text: str) -> None:
    with suppress(OSError):  # a lost message must not change the exit status
        _write(sys.stderr, text)


def require_binary_output(path: Path | None) -> None:
    """Binary data would garble a terminal, and the messages on standard error would spoil it."""
    if path is None:
        is_unfit = sys.stdout is not None and not sys.stdout.closed and sys.stdout.isatty()
    else:
        is_device = path.is_char_device() and not path.samefile(os.devnull)
        is_unfit = is_device or (sys.stderr is not None and stream_behind(path) is sys.stderr)
    if is_unfit:
        raise OptionError("a snapshot is binary, so it needs a file or a pipe of its own. Pass --output step.pickle.")


def deliver(report: str | bytes, path: Path | None) -> None:
    try:
        if path is None:
            _write(sys.stdout, report)
        elif stream := stream_behind(path):
            _write(stream, report)
        else:
            write_file(path, report)
    except OSError as error:
        place = path or "standard output"
        raise OptionError(f"can't write to {place}: {error.strerror}. Choose another file with --output.") from error


def stream_behind(path: Path) -> TextIO | None:
    """The standard stream that already writes to this file, as with `-o /dev/stderr 2>>log`."""
    for stream in filter(None, (sys.stderr, sys.stdout)):
        with suppress(OSError, ValueError):
            if os.path.samestat(path.stat(), os.fstat(stream.fileno())) and not path.samefile(os.devnull):
                return stream
    return None


def _write(stream: TextIO | None, text: str | bytes) -> None:
    if stream is None or stream.closed:
        raise OSError(errno.EBADF, "it is closed")
    encoding = stream.encoding or "utf-8"
    try:
        if isinstance(text, bytes):
            stream.buffer.write(text)
        else:
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        # Python flushes again as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if not isinstance(error, BrokenPipeError):
            raise
