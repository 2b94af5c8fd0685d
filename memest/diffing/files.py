"""Reads a JSON report from a file, or says what the file is instead."""

from __future__ import annotations

import json
import os
import re
from typing import Any

from memest.errors import OptionError
from memest.file_kinds import kind_of
from memest.snapshot_file import is_own_snapshot

HOW_TO_MAKE_ONE = "Make a report with `memest MODEL -o report.json`."

_HEAD = 4096  # bytes that tell a file's kind, so that gigabytes of weights are never read
_BY_TEXT = {
    r"memest: ": "a copy of memest's messages on standard error",
    r"(%.*\n)*\\(documentclass|begin|(sub)?section)": "a LaTeX document",
    r'([\w" ]+,){2,}[\w" ]+\r?\n': "a CSV table",
    r"(?ms).*^Step: \w+, ": "a report in plain text or Markdown",
}
_BY_SUFFIX = {
    ".onnx": "an ONNX model",
    ".py": "a Python script",
    ".sh": "a shell script",
    ".csv": "a CSV table",
    ".md": "a Markdown document",
    ".tex": "a LaTeX document",
    ".yaml": "a YAML file",
    ".yml": "a YAML file",
}
_BY_KEY = {
    "nbformat": "a Jupyter notebook",
    "model_type": "a Hugging Face model's config",
    "architectures": "a Hugging Face model's config",
    "peft_type": "a peft adapter's config",
    "_class_name": "a diffusers config",
    "irVersion": "an ONNX model",
    "ir_version": "an ONNX model",
    "catalogue": "the list that `memest gpus` writes",
    "lines_are_whole": "the output of `memest diff`",
    "traceEvents": "a profiler's trace",
}


def read_report(path: str) -> dict[str, Any]:
    try:
        with open(os.path.expanduser(path), "rb") as file:  # it is opened only once, since it may be a pipe
            head = file.read(_HEAD)
            if kind := _kind_unless_json(head, os.path.splitext(path)[1].lower()):
                raise _wrong_kind(path, kind)
            found = json.loads(head + file.read())  # from bytes, it reads UTF-8 and UTF-16, with or without a BOM
    except OSError as error:
        if os.path.isdir(os.path.expanduser(path)):
            raise _wrong_kind(path, "a folder") from None
        raise OptionError(f"can't read {path!r}: {error.strerror}. {HOW_TO_MAKE_ONE}") from None
    except (ValueError, RecursionError) as error:
        if isinstance(error, OptionError):
            raise
        raise OptionError(f"{path!r} is {_fault(error)}. {HOW_TO_MAKE_ONE}") from None
    keys = found.keys() if isinstance(found, dict) else set()
    if kind := next((kind for key, kind in _BY_KEY.items() if key in keys), ""):
        raise _wrong_kind(path, kind)
    if "version" not in keys or not keys & {"model", "peak", "answer"}:
        raise _wrong_kind(path, "JSON of another kind")
    return dict(found)


def _wrong_kind(path: str, kind: str) -> OptionError:
    return OptionError(f"{path!r} is {kind}, not a JSON report of memest. {HOW_TO_MAKE_ONE}")


def _kind_unless_json(head: bytes, suffix: str) -> str:
    if is_own_snapshot(head):
        return "a memory snapshot"
    text = head.decode(json.detect_encoding(head), "replace").strip()
    if known := kind_of(head) or kind_of(text.encode()):  # PowerShell saves a page in UTF-16
        return known.value
    if not text:
        return "an empty file"
    if text[0] in "{[":
        return ""
    kind = next((kind for start, kind in _BY_TEXT.items() if re.match(start, text)), "")
    return (
        kind or _BY_SUFFIX.get(suffix) or ("a binary file" if re.search("[\0-\b\ufffd]", text[:-1]) else "plain text")
    )


def _fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        if error.msg == "Extra data":
            return f"JSON with more text from line {error.lineno} on, as `>>` and `2>&1` leave it"
        rest = error.doc[error.pos :].strip()
        if not error.msg.startswith("Unterminated") and re.search(r"[\s,}\]]", rest):
            return f"damaged JSON, from line {error.lineno} on"
        return "JSON that is cut short"
    is_cut = isinstance(error, UnicodeDecodeError) and error.end == len(error.object)
    return "JSON that is cut short" if is_cut else "damaged JSON"
