"""Where a report and its messages go."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from memest.errors import OptionError
from memest.report.text import printable


def tell(message: str) -> None:
    """One line on standard error. Messages quote names from the model, so they are made printable too."""
    _write(sys.stderr, printable(message) + "\n")


def deliver(report: str, path: Path | None) -> None:
    try:
        if path is None:
            _write(sys.stdout, report)
        elif path.exists() and not path.is_file():  # a pipe or a device
            path.write_text(report, encoding="utf-8")
        else:
            _replace(path.resolve(), report)
    except OSError as error:
        place = path or "standard output"
        raise OptionError(f"can't write to {place}: {error.strerror}. Choose another file with --output.") from error


def output_path(output: str | None, model: str | None = None) -> Path | None:
    """Checked before the work starts, since that may take minutes."""
    if output in (None, "-", "/dev/stdout"):
        return None
    path = Path(os.path.expanduser(str(output)))
    if os.path.isdir(path) or str(output).endswith(("/", os.sep)):
        raise OptionError(f"--output: {output!r} is a folder. Name a file, such as {path / 'report.html'}.")
    if not os.path.isdir(path.parent):
        raise OptionError(f"--output: the folder {path.parent} does not exist. Make it, or name another.")
    if path.suffix.lower() == ".onnx" or (model and os.path.realpath(path) == os.path.realpath(model)):
        raise OptionError(f"--output: a report in {output} could overwrite a model. Name another, such as report.txt.")
    return path


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        # Python flushes again as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if not isinstance(error, BrokenPipeError):
            raise


def _replace(path: Path, text: str) -> None:
    """Writes beside the file and renames, so that a failure leaves the old one whole."""
    draft = path.with_name(f".memest-{os.urandom(6).hex()}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            with suppress(FileNotFoundError):
                draft.chmod(path.stat().st_mode)
            file.write(text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
