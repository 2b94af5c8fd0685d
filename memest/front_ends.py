"""Chooses the front end for whatever was given as the model."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, cast

from memest.errors import ModelError, OptionError
from memest.from_torch.module.factory import parse_factory
from memest.notes import Note, Setting, Together
from memest.options import Inputs, Options, Settings
from memest.script import Command, Script, language_of
from memest.timeline.front_end import FrontEnd

Opened = tuple[FrontEnd, Options]

_CONFIG_FILES = ("config.json", "adapter_config.json", "model_index.json")
_HUB_NAME = re.compile(r"\s*(hf\s*:|(https?://)?(www\.)?(huggingface|hf)\.co/(?!.*\.onnx))", re.IGNORECASE)


def kind_of(model: Any) -> str:
    """One of "onnx", "module", "config" and "script". Only its files tell a pipeline from a config."""
    if hasattr(model, "named_parameters"):
        return "module"
    if isinstance(model, Script | Command) or callable(model):
        return "script"
    if not _is_name(model):
        return "onnx"
    name = os.path.expanduser(os.fsdecode(model))
    if _HUB_NAME.match(name) or any(os.path.isfile(os.path.join(name, each)) for each in _CONFIG_FILES):
        return "config"
    if parse_factory(name):
        return "module"
    if name.lower().endswith(".json") and _is_onnx_as_json(name):
        return "onnx"
    return "config" if name.lower().endswith(".json") else "script" if language_of(name) else "onnx"


def _is_onnx_as_json(name: str) -> bool:
    with suppress(OSError), open(name, "rb") as file:
        return bool(re.search(rb'"ir(_v|V)ersion"', file.read(64)))
    return False


def open_model(model: Any, inputs: Inputs, settings: Settings, varies_batch: bool = False) -> Opened:
    """`varies_batch` says that other batches will be asked for."""
    kind = kind_of(model)
    if kind == "config" and find_spec("torch") and (opened := _open_if_pipeline(model, inputs, settings)):
        return opened
    _refuse_options_of_pipelines(settings)
    if kind == "onnx":
        options = Options.of(inputs, **settings)  # a mistyped option is refused before onnx is imported
        from memest.from_onnx.front_end import OnnxFrontEnd
        from memest.from_onnx.model import load

        return OnnxFrontEnd(load(model)), options
    if find_spec("torch") is None and kind == "config":
        raise ModelError(
            'A Hugging Face model needs torch and transformers. Run pip install ".[hf]" in a clone of memest, or: '
            'pip install "torch>=2.11" "transformers>=5" peft accelerate bitsandbytes diffusers'
        )
    if find_spec("torch") is None:
        raise ModelError('Reading PyTorch code needs torch. Any build will do: pip install "torch>=2.11"')
    if kind != "script":
        return _open_code(kind, model, inputs, settings)
    from memest.from_torch.command.front_end import open_script
    from memest.planning.processes import FullestProcesses

    front_end, options = open_script(Script(model) if _is_name(model) else model, inputs, settings, varies_batch)
    return cast(FrontEnd, FullestProcesses(front_end)), options


def _open_if_pipeline(model: Any, inputs: Inputs, settings: Settings) -> Opened | None:
    """It runs no code but that of diffusers and transformers, so it stays in this process."""
    from memest.from_torch.pipeline.index import find_index

    options = Options.of(inputs, **settings)
    if (index := find_index(model)) is None:
        return None
    from memest.from_torch.pipeline.front_end import open_pipeline

    return open_pipeline(index, options)


def _refuse_options_of_pipelines(settings: Settings) -> None:
    options = Options.of(None, **settings)
    if options.vae_tiling or options.offload in ("models", "layers"):
        setting = Setting("vae_tiling", True) if options.vae_tiling else Setting("offload", options.offload)
        problem = "{} is for a diffusion pipeline that is given by its name, or by a folder with a model_index.json."
        instead = Together((Setting("parallel", "fsdp"), Setting("offload", "all")))
        cure = "" if options.vae_tiling else Note(" For a module or a config, use {}.", instead)
        raise OptionError(Note(problem + "{}", setting, cure))


def _open_code(kind: str, model: Any, inputs: Inputs, settings: Settings) -> Opened:
    """A module that is already built stays in this process. Other code of the user's runs in a protected one."""
    from memest.running.proxy import Opening, open_protected

    options = Options.of(None, **settings)
    brings_code = _is_name(model) and (kind == "module" or options.trust_remote_code)
    if kind == "module" and options.runtime != "torch":
        export = Opening("memest.measure.export:export_model", model, inputs, settings)
        return cast(Opened, (export.protected() if brings_code else export()).opened())
    opening = Opening(f"memest.from_torch.{kind}.front_end:open_{kind}", model, inputs, settings)
    return open_protected(opening) if brings_code else cast(Opened, opening())


def _is_name(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)
