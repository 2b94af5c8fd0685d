"""Opens a model file, and says what it is when it is not ONNX."""

from __future__ import annotations

import re
import stat
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from memest.errors import ModelError
from memest.from_onnx.reading.without_weights import without_weights

_PARSE_WHOLE_BELOW = 16 << 20  # protobuf's own parser is quicker, while the memory doesn't matter
_EXPORT = "Build the model in PyTorch and export it: torch.onnx.export(model, (example,), 'model.onnx')."
# How other files begin. An ONNX file starts with none of these.
_IMPOSTORS = (
    (
        rb"(\xef\xbb\xbf)?version https://git-lfs",
        "is a Git LFS pointer, not the model. Fetch the model with `git lfs pull`.",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)",
        "is a web page, not an ONNX model. Download it again by its raw link "
        "(on Hugging Face, /resolve/ in place of /blob/).",
    ),
    (rb"PK\x03\x04.*(\.pkl|/version|/byteorder|archive_format)", f"is a PyTorch checkpoint, not ONNX. {_EXPORT}"),
    (rb'.{4}\x00{4}\{\s*["}]', f"is a safetensors file: weights without a graph, not ONNX. {_EXPORT}"),
    (rb"\x80[\x02-\x05]", f"is a pickle, such as a PyTorch checkpoint, not ONNX. {_EXPORT}"),
    (rb"PK\x03\x04|\x1f\x8b|BZh|\xfd7zXZ|.{257}ustar", "is an archive. Unpack it and give the .onnx file inside."),
    (rb"\x89HDF|.{4}TFL3", "is a Keras or TensorFlow Lite model, not ONNX. Convert it with tf2onnx."),
    (rb".{4}ORTM", "is in ONNX Runtime's own format. Give the .onnx file that it was made from."),
    (rb"GGUF", "is a GGUF file, not ONNX. Export the original model to ONNX."),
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


def _refuse_impostor(path: Path, head: bytes) -> None:
    if not head:
        raise ModelError(f"{path} is empty. Download or export the model again.")
    if head[0] == 0x08 and head[4:8] != bytes(4):  # the tag of ir_version, and no safetensors header length
        return
    for start, what in _IMPOSTORS:
        if re.match(start, head, re.DOTALL):
            raise ModelError(f"{path} {what}")


def _unreadable(path: Path) -> ModelError:
    if path.suffix.lower() in _WEIGHT_SUFFIXES:
        return ModelError(f"{path} looks like a checkpoint, not ONNX. {_EXPORT}")
    if path.name.endswith(("data", "_data")):
        return ModelError(f"{path} looks like a model's external weights. Give the .onnx file beside it.")
    return ModelError(f"{path} is cut short, damaged or not an ONNX model. Download or export it again.")


def _example(folder: Path, like: str) -> str:
    from difflib import get_close_matches

    names = sorted(file.name for file in folder.glob("*.onnx"))
    nearest = get_close_matches(like, names, 1) if like else names
    return f", such as {folder / nearest[0]}" if nearest else ""
