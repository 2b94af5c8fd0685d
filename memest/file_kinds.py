"""Tells what a file is from its first bytes, so that a wrong one can be named without being loaded."""

from __future__ import annotations

import re
from enum import Enum


class FileKind(Enum):
    ONNX = "an ONNX model"
    LFS_POINTER = "a Git LFS pointer"
    WEB_PAGE = "a web page"
    CHECKPOINT = "a PyTorch checkpoint"
    SAFETENSORS = "a safetensors file"
    PICKLE = "a pickle"
    ARCHIVE = "an archive"
    KERAS = "a Keras or TensorFlow Lite model"
    ORT = "in ONNX Runtime's own format"
    PROGRAM = "a compiled program"
    GGUF = "a GGUF file"


_FIRST_BYTES = {
    FileKind.ONNX: rb"\x08(?!...\x00{4})",  # the tag of ir_version, and no safetensors header length
    FileKind.LFS_POINTER: rb"(\xef\xbb\xbf)?version https://git-lfs",
    FileKind.WEB_PAGE: rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)",
    FileKind.CHECKPOINT: rb"PK\x03\x04.*(\.pkl|/version|/byteorder|archive_format)",
    FileKind.SAFETENSORS: rb'.{4}\x00{4}\{\s*["}]',
    FileKind.PICKLE: rb"\x80[\x02-\x05]",
    FileKind.ARCHIVE: rb"PK\x03\x04|\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar",
    FileKind.KERAS: rb"\x89HDF|.{4}TFL3",
    FileKind.ORT: rb".{4}ORTM",
    FileKind.PROGRAM: rb"\x7fELF|MZ|\xcf\xfa\xed\xfe",
    FileKind.GGUF: rb"GGUF",
}


def kind_of(head: bytes) -> FileKind | None:
    return next((kind for kind, start in _FIRST_BYTES.items() if re.match(start, head, re.DOTALL)), None)
