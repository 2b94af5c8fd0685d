"""Imports an optional library, or says how to install it."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from memest.errors import ModelError

_PACKAGES = {"transformers": '"transformers>=5"', "huggingface_hub": '"transformers>=5"'}


def require(library: str, purpose: str) -> Any:
    try:
        return import_module(library)
    except ImportError as error:
        lacking = "is not installed" if error.name == library else f"can't be imported ({error})"
        raise ModelError(
            f"{purpose} needs {library}, which {lacking}. Run: pip install {_PACKAGES.get(library, library)}  "
            '(In a clone of memest, pip install ".[hf]" installs all the libraries for language models.)'
        ) from error
