"""Turns a name, a file or a folder into a transformers config."""

from __future__ import annotations

import json
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from memest.errors import ModelError
from memest.from_torch.config.hub import HubName, fetch_config, is_hub_name, parse_hub_name
from memest.from_torch.libraries.outside_kernels import extensions_for_building
from memest.from_torch.libraries.requirements import require
from memest.notes import Note, Setting, Text
from memest.options.parsing import nearest
from memest.units import MIB, format_size

_LARGEST_FILE = 16 * MIB  # a classifier with 20,000 named labels has a config of 2 MiB
_MAX_LAYERS = 1024
_OLDEST_TRANSFORMERS = 5


class ConfigFile(NamedTuple):
    name: str  # as reports show it
    fields: dict[str, Any]
    origin: str  # the repository or the folder, where the model's own code is looked for
    revision: str | None = None
    hub_name: HubName | None = None


def read_config_file(model: str | os.PathLike[str]) -> ConfigFile:
    text = os.fsdecode(model)
    if is_hub_name(text) and not os.path.exists(text):
        name = parse_hub_name(text)
        return ConfigFile(str(name), _fields(fetch_config(name), str(name)), name.repo, name.revision, name)
    path = Path(text).expanduser()
    file = next(filter(Path.is_file, (path / "config.json", path / "adapter_config.json")), path)
    return ConfigFile(text, _fields(file, str(file)), str(file.parent))


def read_image_settings(file: ConfigFile) -> dict[str, Any] | None:
    """Those of the model's image processor, from the files beside its config, in the order that transformers reads."""
    for name, key in (("processor_config.json", "image_processor"), ("preprocessor_config.json", None)):
        path = Path(file.origin, name)
        if hub := file.hub_name:
            try:
                path = fetch_config(hub._replace(file=hub.file.removesuffix("config.json") + name))
            except ModelError:
                continue
        if path.is_file() and path.stat().st_size <= _LARGEST_FILE:
            fields = json.loads(path.read_bytes())
            if settings := fields.get(key) if key else fields:
                return dict(settings)
    return None


def _fields(path: Path, name: str) -> dict[str, Any]:
    try:
        if (size := path.stat().st_size) > _LARGEST_FILE:
            limit = format_size(_LARGEST_FILE)
            raise ModelError(f"{name} has {format_size(size)}, and a config has at most {limit}. Give config.json.")
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"{name} can't be read: {error.strerror}. Check the path, or write hf:ORG/NAME.") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(
            f"{name} is not valid JSON: {error}. If you saved it from a browser, save the raw file, not the page."
        ) from None
    if not isinstance(fields, dict) or not (fields.keys() & {"model_type", "pretrained_cfg", "auto_map"}):
        raise ModelError(Note("{} {}", name, _what_it_is(fields if isinstance(fields, dict) else {})))
    return fields


def _what_it_is(fields: dict[str, Any]) -> Text:
    if "peft_type" in fields:
        base, rank = fields.get("base_model_name_or_path") or "ORG/NAME", Setting("lora", fields.get("r", 16))
        return Note("describes an adapter, not a model. Estimate its base model, hf:{}, with {}.", base, rank)
    if "_diffusers_version" in fields:
        return "is the config of one part of a diffusers pipeline. Give the pipeline's name, or its folder."
    return 'has no "model_type", so it is not the config of a transformers model. Give the model\'s config.json.'


def build_config(file: ConfigFile, trust_remote_code: bool) -> Any:
    transformers = require("transformers", "Reading a model's config")
    if int(transformers.__version__.partition(".")[0]) < _OLDEST_TRANSFORMERS:
        raise ModelError(
            f"Reading a config needs transformers {_OLDEST_TRANSFORMERS} or later, and this is "
            f"{transformers.__version__}. Run: pip install --upgrade transformers"
        )
    model_type, remote = file.fields.get("model_type", "timm_wrapper"), file.fields.get("auto_map") or {}
    if not (trust_remote_code and "AutoConfig" in remote) and str(model_type) not in transformers.CONFIG_MAPPING:
        if remote:
            raise needs_remote_code(file)
        raise ModelError(
            f"{file.name} has the model type {model_type!r}, which transformers {transformers.__version__} doesn't "
            f"know.{nearest(str(model_type), transformers.CONFIG_MAPPING.keys())} If the model is new, run: "
            "pip install --upgrade transformers"
        )
    try:
        if trust_remote_code and "AutoConfig" in remote:
            config = remote_class(file, remote["AutoConfig"]).from_dict(dict(file.fields))
        else:
            _check_depth(file)
            config = _through_auto_config(file.fields)
    except ModelError:
        raise
    except Exception as error:  # each config class checks its fields in its own way
        raise ModelError(f"transformers refuses {file.name}: {' '.join(str(error).split())}") from error
    config.name_or_path = file.origin
    return config


def _through_auto_config(fields: dict[str, Any]) -> Any:
    """AutoConfig has rules of its own for some model types, and reads only files of plain UTF-8."""
    from transformers import AutoConfig

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _check_depth(file: ConfigFile) -> None:
    for key, value in file.fields.items():
        if key.endswith(("_layers", "_layer")) and isinstance(value, int) and value > _MAX_LAYERS:
            raise ModelError(f"{file.name} sets {key} to {value:,}, and memest traces at most {_MAX_LAYERS:,} layers.")


def remote_class(file: ConfigFile, reference: str) -> Any:
    """Downloads and runs the model's own code. Call it only with the user's consent."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    try:
        with extensions_for_building(file.fields):
            return get_class_from_dynamic_module(reference, file.origin, revision=file.revision)
    except Exception as error:  # the code is a stranger's, and may raise anything
        raise ModelError(f"The code that comes with {file.name} can't be loaded: {error}") from error


def needs_remote_code(file: ConfigFile) -> ModelError:
    message = (
        "{} comes with its own Python code, which memest would have to run. "
        "Read that code in {}, and if you trust it, add {}."
    )
    return ModelError(Note(message, file.name, file.origin, Setting("trust_remote_code", True)))
