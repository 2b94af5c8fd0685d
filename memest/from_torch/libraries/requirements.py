"""Imports an optional library, or says how to install it."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from memest.errors import ModelError
from memest.notes import Label, Note

_PACKAGES = {"transformers": '"transformers>=5"', "huggingface_hub": '"transformers>=5"'}
_MISSING = (
    "{} needs {}, which {}. Run: pip install {}  "
    '(In a clone of memest, pip install ".[hf]" installs all the libraries for language models.)'
)


def require(library: str, purpose: Label) -> Any:
    try:
        return import_module(library)
    except ImportError as error:
        lacking = "is not installed" if error.name == library else f"can't be imported ({error})"
        raise ModelError(Note(_MISSING, purpose, library, lacking, _PACKAGES.get(library, library))) from error
