"""Checks and writes the file that --output names. No report may destroy another file, or half replace an old one."""

from __future__ import annotations

import os
import re
import stat
from codecs import BOM_UTF16
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from memest.errors import ModelError, OptionError
from memest.file_kinds import FileKind, kind_of
from memest.script import Command, Script
from memest.snapshot_file import is_own_snapshot

_CODE_AND_WEIGHTS = (".py", ".ipynb", ".sh", ".pt", ".pth", ".ckpt", ".safetensors", ".gguf")
_PICKLES = (".pickle", ".pkl")
_HEAD = 4096  # bytes
_REPORTS = (".html", ".json", ".csv", ".md", ".tex", ".txt")
_OF_A_MODEL_FOLDER = re.compile(r"config|token|vocab|merges|index|model|README")


def output_path(output: str | None, model: str | Script | Command | None = None) -> Path | None:
    """None stands for standard output. This is checked before the work starts, since that may take minutes."""
    if output is None or output in ("-", "/dev/stdout"):
        return None
    path = Path(os.path.expanduser(output))
    if os.path.isdir(path) or output.endswith(("/", os.sep)):
        raise OptionError(f"--output: {output!r} is a folder. Name a file, such as {path / 'report.html'}.")
    if not os.path.isdir(path.parent):
        raise OptionError(f"--output: the folder {path.parent} does not exist. Make it, or name another.")
    if _could_hold_a_model(path, model):
        raise OptionError(f"--output: a report in {output} could overwrite a model. Name another, such as report.txt.")
    if _holds_binary_data(path):
        raise OptionError(f"--output: {output} holds data that memest didn't write. Name another file, or delete it.")
    # The superuser may write any file, so the permission bits count too.
    if os.path.isfile(path) and not (os.access(path, os.W_OK) and path.stat().st_mode & stat.S_IWUSR):
        raise OptionError(f"--output: {output} is read-only. Name another file.")
    return path


def refuse_inputs(path: Path | None, inputs: Iterable[str]) -> None:
    for name in inputs:
        if path and _is_same_file(path, Path(os.path.expanduser(name))):
            raise OptionError(f"--output: that would overwrite {name}, which is to be read. Name another file.")


def write_file(path: Path, report: str | bytes) -> None:
    mode, encoding = ("b", None) if isinstance(report, bytes) else ("", "utf-8")
    is_descriptor = re.match(r"/dev/(fd/|std)|/proc/", os.path.abspath(path))
    if is_descriptor or (path.exists() and not path.is_file()):
        with path.open(f"a{mode}", encoding=encoding) as stream:
            stream.write(report)
        return
    # Writes beside the file and renames, so that a failure leaves the old one whole.
    path = path.resolve()
    draft = path.with_name(f".memest-{os.urandom(6).hex()}.tmp")
    try:
        with draft.open(f"x{mode}", encoding=encoding) as file:
            with suppress(FileNotFoundError):
                draft.chmod(path.stat().st_mode)
            file.write(report)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _holds_binary_data(path: Path) -> bool:
    """Such as weights, a data set or a snapshot of a real run. A report is text, or one of memest's own snapshots."""
    if not os.path.isfile(path) or not path.stat().st_size:
        return False
    head = b""
    with suppress(OSError), path.open("rb") as file:
        head = file.read(_HEAD)
    is_named_so = any(each.suffix.lower() in _PICKLES for each in (path, path.resolve()))
    is_binary = kind_of(head) is FileKind.PICKLE or (b"\0" in head and not head.startswith(BOM_UTF16))
    return (is_named_so or is_binary) and not is_own_snapshot(head)


def _could_hold_a_model(path: Path, model: str | Script | Command | None) -> bool:
    suffixes = {path.suffix.lower(), Path(os.path.realpath(path)).suffix.lower()}
    if ".onnx" in suffixes or (os.path.isfile(path) and suffixes.intersection(_CODE_AND_WEIGHTS)):
        return True
    if model is None or (path.suffix in _REPORTS and not os.path.lexists(path)):
        return False  # a new report, the usual case, doesn't wait for the model to be read
    return any(_is_same_file(path, each) for each in _files_of(model))


def _files_of(model: str | Script | Command) -> Iterator[Path]:
    if isinstance(model, Script | Command):
        words = (model.path, *model.args) if isinstance(model, Script) else model.words
        arguments = (each for word in words for each in (word, *re.split(r"""[\s=;|&<>'"]""", word)))
        yield from (Path(word) for word in arguments if os.path.isfile(word))
        return
    given = Path(os.path.expanduser(model))
    yield given
    if os.path.isdir(given) or given.name in ("config.json", "model_index.json"):
        folder = given if os.path.isdir(given) else given.parent
        files = (*folder.glob("*"), *folder.glob("*/*")) if (folder / "model_index.json").exists() else folder.glob("*")
        yield from (each for each in files if _OF_A_MODEL_FOLDER.search(each.name) or each.suffix == ".bin")
    elif os.path.isfile(given) and given.suffix.lower() not in (".py", ".json"):
        from memest.from_onnx.reading.external_files import files_of

        with suppress(ModelError):  # the estimate reports it
            yield from files_of(given)


def _is_same_file(one: Path, other: Path) -> bool:
    with suppress(OSError):
        return one.samefile(other)
    return os.path.realpath(one) == os.path.realpath(other)
