"""The libraries that only some jobs need, and what to tell someone who lacks one. Nothing here imports them."""

from __future__ import annotations

import sys
from importlib.util import find_spec
from typing import NamedTuple

from memest.errors import ModelError
from memest.notes import Label, Note


class _Package(NamedTuple):
    name: str  # as pip takes it
    extra: str = "hf"  # of memest, which installs it too
    variables: str = ""  # that pip needs


_PACKAGES = {
    **dict.fromkeys(("transformers", "huggingface_hub"), _Package('"transformers>=5"')),
    "deepspeed": _Package("deepspeed", "deepspeed", "DS_BUILD_OPS=0 "),
    "diffusers": _Package("diffusers", "diffusion"),
    "liger_kernel": _Package("liger-kernel", "liger"),
}
# Why pip can't install a library there.
_OBSTACLES = {
    ("liger_kernel", "darwin"): "Triton, which it is written in, has no build for macOS",
    ("liger_kernel", "win32"): "Triton, which it is written in, has no official build for Windows",
    ("deepspeed", "win32"): "pip has to compile it on Windows, with Visual C++",
}
_ON_LINUX = {"darwin": "on Linux, as in a container", "win32": "in WSL or on Linux"}


def is_installed(library: str) -> bool:
    return sys.modules[library] is not None if library in sys.modules else find_spec(library) is not None


def how_to_install(library: str) -> str:
    """One or two sentences, the last of which ends with the command."""
    package = _PACKAGES.get(library, _Package(library))
    command = f"{package.variables}pip install {package.name}"
    if obstacle := _OBSTACLES.get((library, sys.platform)):
        return f"{obstacle}. Use memest {_ON_LINUX[sys.platform]}; it needs no GPU there either. There, run: {command}"
    return f"Run: {command}"


def missing(library: str, purpose: Label, lacking: str = "is not installed") -> ModelError:
    template = '{} needs {}, which {}. {}  (In a clone of memest, pip install ".[{}]" installs it too.)'
    extra = _PACKAGES.get(library, _Package(library)).extra
    return ModelError(Note(template, purpose, library, lacking, how_to_install(library), extra))
