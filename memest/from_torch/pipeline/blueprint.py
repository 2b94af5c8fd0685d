"""What a pipeline is made of: its class, its models with their roles, and its tokenizers and scheduler."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from importlib import import_module
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import nn

from memest.errors import MemestError, ModelError
from memest.from_torch.libraries.requirements import quiet_libraries, require
from memest.from_torch.libraries.transformers.names import from_config
from memest.from_torch.pipeline.index import INDEX, Index, read_json
from memest.options.parsing import nearest

PURPOSE = "Reading a diffusion pipeline"
USE_A_SCRIPT = "Give memest a script that runs it."
_TIME_ARGUMENTS = frozenset(("timestep", "timesteps", "timestep_ratio", "t", "time", "sigma"))
_MAX_LAYERS = 1024


class Role(Enum):
    TEXT_ENCODER = "text encoders"
    DENOISER = "denoiser"
    AUTOENCODER = "autoencoder"
    OTHER = "other"


@dataclass(frozen=True)
class Model:
    """A part of a pipeline that has weights."""

    name: str
    kind: Any
    folder: Path
    fields: dict[str, Any]  # of its config
    _skeletons: dict[torch.dtype, nn.Module] = field(default_factory=dict, compare=False)

    @property
    def is_from_transformers(self) -> bool:
        return issubclass(self.kind, import_module("transformers").PreTrainedModel)

    @property
    def role(self) -> Role:
        if self.is_from_transformers:
            return Role.TEXT_ENCODER if "text_encoder" in self.name else Role.OTHER
        if hasattr(self.kind, "encode") and hasattr(self.kind, "decode"):
            return Role.AUTOENCODER
        return Role.DENOISER if _TIME_ARGUMENTS & signature(self.kind.forward).parameters.keys() else Role.OTHER

    def skeleton(self, dtype: torch.dtype) -> nn.Module:
        """As from_pretrained builds it before it reads the weights: buffers have values, and parameters have none."""
        if dtype not in self._skeletons:
            with quiet_libraries(), _reading(self.folder):
                self._skeletons[dtype] = self._build(dtype).eval()
        return self._skeletons[dtype]

    def _build(self, dtype: torch.dtype) -> Any:
        fields = {name: value for name, value in self.fields.items() if name != "quantization_config"}
        without_weights, before = require("accelerate", PURPOSE).init_empty_weights, torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            with without_weights(include_buffers=False):
                if not self.is_from_transformers:
                    return self.kind.from_config(fields)
                model = from_config(self.kind, self.kind.config_class.from_dict(copy.deepcopy(fields)), dtype=dtype)
        finally:
            torch.set_default_dtype(before)
        model.tie_weights()  # accelerate has given each module a parameter of its own
        return model


@dataclass(frozen=True)
class Blueprint:
    name: str
    kind: Any
    models: tuple[Model, ...]
    others: Mapping[str, Any]  # the rest of the constructor's arguments, such as tokenizers and the scheduler

    def with_role(self, *roles: Role) -> list[Model]:
        return [each for each in self.models if each.role in roles]

    def assemble(self, modules: Mapping[str, nn.Module]) -> Any:
        """A model that is not among the modules is left out."""
        scheduler = import_module("diffusers").SchedulerMixin  # it keeps the state of a run
        others = {name: copy.deepcopy(x) if isinstance(x, scheduler) else x for name, x in self.others.items()}
        pipeline = self.kind(**others, **{each.name: modules.get(each.name) for each in self.models})
        pipeline.set_progress_bar_config(disable=True)
        return pipeline


def read_blueprint(index: Index) -> Blueprint:
    with quiet_libraries():
        diffusers, _, _ = (require(each, PURPOSE) for each in ("diffusers", "transformers", "accelerate"))
        kind = _class_named(index, "diffusers", index.fields.get("_class_name"))
        if not issubclass(kind, diffusers.DiffusionPipeline):
            raise ModelError(f"{index.name} names {kind.__name__}, which is no DiffusionPipeline. {USE_A_SCRIPT}")
        models, others, parts = [], dict[str, Any](), index.parts
        for name, argument in signature(kind).parameters.items():
            if name not in parts:
                stated = index.fields.get(name)
                if name in index.fields or argument.default is argument.empty:
                    others[name] = None if stated == [None, None] else stated
            elif issubclass(part := _class_named(index, *parts[name]), nn.Module):
                models.append(_model(name, part, index.folder / name))
            else:
                others[name] = _tokenizer_or_scheduler(part, index.folder / name)
    blueprint = Blueprint(index.name, kind, tuple(models), others)
    if not blueprint.with_role(Role.DENOISER):
        raise ModelError(f"{index.name} is a {kind.__name__} with no denoiser that memest can find. {USE_A_SCRIPT}")
    return blueprint


def _class_named(index: Index, library: str, name: object) -> Any:
    """Only from diffusers and transformers, since importing any module that a config names would run its code."""
    diffusers = import_module("diffusers")
    if name is None:
        raise ModelError(f'The {INDEX} of {index.name} has no "_class_name", so it describes no pipeline.')
    if library in ("diffusers", "transformers"):
        module = require(library, PURPOSE)
    else:  # a model that only one pipeline uses stands in that pipeline's package
        module = getattr(diffusers.pipelines, library, None) if library.isidentifier() else None
    if module is None or not isinstance(name, str):
        raise ModelError(
            f"{index.name} needs code from outside diffusers and transformers, for {name}, and memest doesn't run "
            f"that by name. {USE_A_SCRIPT}"
        )
    with _reading(index.folder):
        renamed = name.replace("FeatureExtractor", "ImageProcessor")  # in transformers 5
        kind = getattr(module, name, None) or getattr(module, renamed, None)
    if not isinstance(kind, type):
        package = "transformers" if library == "transformers" else "diffusers"
        raise ModelError(
            f"{index.name} needs {name}, which {package} {import_module(package).__version__} doesn't have."
            f"{nearest(name, dir(module))} If the model is new, run: pip install --upgrade {package}"
        )
    if kind.__module__.startswith("diffusers.utils.dummy"):
        with _reading(index.folder):
            kind()  # a placeholder, which raises an error that names the missing library
    return kind


def _model(name: str, kind: Any, folder: Path) -> Model:
    fields = read_json(folder / "config.json")
    for key, value in fields.items():
        if "layers" in key and isinstance(value, int) and value > _MAX_LAYERS:
            raise ModelError(f"{folder} sets {key} to {value:,}, and memest traces at most {_MAX_LAYERS:,} layers.")
    return Model(name, kind, folder, fields)


def _tokenizer_or_scheduler(kind: Any, folder: Path) -> Any:
    if not folder.is_dir():
        raise ModelError(f"{folder} is missing. A pipeline needs its tokenizers and its configs, though no weights.")
    if any(folder.glob("*.model")) and not (folder / "tokenizer.json").exists():
        require("sentencepiece", f"Reading {folder}")  # without it, transformers asks for tiktoken, which is no cure
    with _reading(folder):
        settings = {"trust_remote_code": False} if kind.__module__.startswith("transformers") else {}
        return kind.from_pretrained(folder, local_files_only=True, **settings)


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except MemestError:
        raise
    except Exception as error:  # each class checks its config in its own way
        cause = " ".join(str(error).split())[:400]
        raise ModelError(f"{folder} can't be loaded. It raised {type(error).__name__}: {cause}") from error
