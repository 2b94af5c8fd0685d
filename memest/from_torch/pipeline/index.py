"""Finds a pipeline's model_index.json, in a folder or on the Hub. It needs neither torch nor diffusers."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from memest.errors import ModelError
from memest.from_torch.config.hub import fetch_beside, fetch_if_present, is_hub_name, parse_hub_name
from memest.units import MIB, format_size

INDEX = "model_index.json"
_LARGEST_CONFIG = 16 * MIB
# Configs, and the vocabularies and chat templates of tokenizers.
_FETCHED = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken")
_LISTS_OF_WEIGHTS = "*.index*.json"


class Index(NamedTuple):
    name: str  # as reports show it
    folder: Path
    fields: dict[str, Any]

    @property
    def parts(self) -> dict[str, tuple[str, str]]:
        """The library and the class of each part that has a folder."""
        pairs = ((name, each) for name, each in self.fields.items() if isinstance(each, list) and len(each) == 2)
        return {
            name: (library, kind)
            for name, (library, kind) in pairs
            if name.isidentifier() and name[0] != "_" and isinstance(library, str) and isinstance(kind, str)
        }


def find_index(model: str | os.PathLike[str]) -> Index | None:
    """None for what is no pipeline. From the Hub, it fetches the configs and the tokenizers of the parts too."""
    text = os.fsdecode(model)
    if is_hub_name(text) and not os.path.exists(text):
        name = parse_hub_name(text).with_file(INDEX)
        if not (file := fetch_if_present(name)):
            return None
        index = Index(str(name), file.parent, read_json(file))
        wanted = [f"{part}/{pattern}" for part in index.parts for pattern in _FETCHED]
        return index._replace(folder=fetch_beside(name, [INDEX, *wanted], _LISTS_OF_WEIGHTS) or file.parent)
    path = Path(text).expanduser().absolute()
    file = path if path.name == INDEX else path / INDEX
    return Index(text, file.parent, read_json(file)) if os.path.isfile(file) else None


def read_json(file: Path) -> dict[str, Any]:
    try:
        if (size := file.stat().st_size) > _LARGEST_CONFIG:
            raise ModelError(f"{file} has {format_size(size)}, which is too much for a config.")
        fields = json.loads(file.read_bytes())
    except OSError as error:
        cure = "A pipeline needs the config of each part, though no weights. Download the folder's .json files again."
        raise ModelError(f"{file} can't be read: {error.strerror}. {cure}") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{file} is not valid JSON: {error}. Download the raw file again.") from None
    if not isinstance(fields, dict):
        raise ModelError(f"{file} is not a config: it holds no JSON object. Download the raw file again.")
    return fields
