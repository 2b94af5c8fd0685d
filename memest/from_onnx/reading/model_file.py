"""Opens a model file, and says what it is when it is not ONNX."""

from __future__ import annotations

import re
import shlex
import stat
import warnings
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from memest.errors import ModelError
from memest.file_kinds import FileKind, kind_of
from memest.from_onnx.reading.limits import MAX_TEXT_BYTES
from memest.from_onnx.reading.without_weights import without_weights

_PARSE_WHOLE_BELOW = 16 << 20  # protobuf's own parser is quicker, while the memory doesn't matter
_EXPORT = "Build the model in PyTorch and export it: torch.onnx.export(model, (example,), 'model.onnx')."
_COMMAND = "For a training job, give its command after `--`, as in: memest -- python train.py"
# How ONNX's text formats begin, after any comments, with onnx's names for them.
_BLANK = rb"(\xef\xbb\xbf)?(\s|#[^\n]*\n)*"
_TEXT_FORMATS = (
    (_BLANK + rb"(ir_version|producer_name|graph|opset_import)\s*[:{]", "textproto"),
    (_BLANK + rb"<\s*(ir_version|opset_import)\s*:", "onnxtxt"),
    (_BLANK + rb'\{\s*"ir(_v|V)ersion"', "json"),
)
# What follows the name of another kind of file in its message.
_CURES = {
    FileKind.LFS_POINTER: ", not the model. Fetch the model with `git lfs pull`.",
    FileKind.WEB_PAGE: ", not an ONNX model. Download it again by its raw link "
    "(on Hugging Face, /resolve/ in place of /blob/).",
    FileKind.CHECKPOINT: f", not ONNX. {_EXPORT}",
    FileKind.SAFETENSORS: f": weights without a graph, not ONNX. {_EXPORT}",
    FileKind.PICKLE: f", such as a PyTorch checkpoint, not ONNX. {_EXPORT}",
    FileKind.ARCHIVE: ". Unpack it and give the .onnx file inside.",
    FileKind.KERAS: ", not ONNX. Convert it with tf2onnx.",
    FileKind.ORT: ". Give the .onnx file that it was made from.",
    FileKind.PROGRAM: f", not an ONNX model. {_COMMAND}",
    FileKind.GGUF: ", not ONNX. Export the original model to ONNX.",
}
# How other text begins.
_OTHER_TEXTS = (
    (
        _BLANK + rb"(name\s*:|input\s*:|layers?\s*:?\s*\{|node\s*\{)",
        "is a text proto of Caffe or TensorFlow, or a bare graph, not an ONNX model. Convert it to an .onnx file.",
    ),
    (rb"graph \S* ?\(", "is a listing of a graph, as printable_graph writes it. Give the .onnx file itself."),
    (rb"\xff\xfe|\xfe\xff", "is UTF-16 text, not a binary ONNX model. Give the .onnx file, or save the text as UTF-8."),
    (rb"\s*\{\s*\"", "is JSON, not an ONNX model. Give the .onnx file; if this was a download, it failed."),
)
_WEIGHT_SUFFIXES = {".pt", ".pth", ".ckpt", ".bin", ".safetensors"}


def read_model(path: Path) -> onnx.ModelProto:
    """The file's model. Large tensors may be left out, with a note of where they lie."""
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise ModelError(f"{path} is a folder. Give the .onnx file{_example(path, '')}.")
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"{path} is not a regular file. Save the model to disk and give that file.")
        with path.open("rb") as file:
            head = file.read(512)
            file.seek(0)
            if text_format := next((name for start, name in _TEXT_FORMATS if re.match(start, head)), None):
                return _from_text(path, text_format, status.st_size)
            _refuse_impostor(path, head)
            whole = status.st_size < _PARSE_WHOLE_BELOW
            model = onnx.ModelProto()
            model.ParseFromString(file.read() if whole else without_weights(file, status.st_size))
    except FileNotFoundError:
        raise ModelError(f"{path} does not exist. Give an .onnx file{_example(path.parent, path.name)}.") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ModelError(f"Can't read {path}: {reason}. Check the path and its permissions.") from None
    except DecodeError:
        raise _unreadable(path) from None
    # A file that is cut between two fields still parses. The opsets come after the graph.
    if not model.HasField("graph") or (not model.opset_import and model.ir_version >= 3):
        raise _unreadable(path)
    return model


def _from_text(path: Path, text_format: str, size: int) -> onnx.ModelProto:
    cure = "Give the binary .onnx file, which onnx.save(model, 'model.onnx') writes."
    if size > MAX_TEXT_BYTES:
        raise ModelError(
            f"{path} is ONNX as text, and past memest's limit of {MAX_TEXT_BYTES >> 20} MiB for that. {cure}"
        )
    try:
        with warnings.catch_warnings(action="ignore"):  # onnx calls its own syntax experimental
            return onnx.load_model_from_string(path.read_text("utf-8-sig"), text_format)
    except Exception as error:  # each format's parser has errors of its own
        reason = " ".join(str(error).split())[:120]
        raise ModelError(f"{path} is ONNX as text, but it can't be parsed ({reason}). {cure}") from None


def _refuse_impostor(path: Path, head: bytes) -> None:
    if not head:
        raise ModelError(f"{path} is empty. Download or export the model again.")
    if (kind := kind_of(head)) and kind is not FileKind.ONNX:
        raise ModelError(f"{path} is {kind.value}{_CURES[kind]}")
    for start, what in _OTHER_TEXTS:
        if re.match(start, head, re.DOTALL):
            raise ModelError(f"{path} {what}")


def _unreadable(path: Path) -> ModelError:
    if path.suffix.lower() in _WEIGHT_SUFFIXES:
        return ModelError(f"{path} looks like a checkpoint, not ONNX. {_EXPORT}")
    if path.name.endswith(("data", "_data")):
        return ModelError(f"{path} looks like a model's external weights. Give the .onnx file beside it.")
    if path.suffix.lower() in (".yaml", ".yml", ".toml", ".cfg", ".ini", ".gin"):
        return ModelError(
            f"{path} is a file of settings, not a model. Give the command that reads it, as in: "
            f"memest -- python train.py --config {shlex.quote(str(path))}"
        )
    if path.suffix.lower() != ".onnx" and _is_text(path):
        return ModelError(f"{path} is a text file, but no ONNX model, script or notebook. {_COMMAND}")
    return ModelError(f"{path} is cut short, damaged or not an ONNX model. Download or export it again.")


def _is_text(path: Path) -> bool:
    with path.open("rb") as file:
        return not re.search(rb"[\x00-\x08]", file.read(512))


def _example(folder: Path, like: str) -> str:
    from difflib import get_close_matches

    names = sorted(file.name for file in folder.glob("*.onnx"))
    nearest = get_close_matches(like, names, 1) if like else names
    return f", such as {folder / nearest[0]}" if nearest else ""
