"""What generation and training have in common: a pipeline that is put together from its configs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from memest.errors import OptionError
from memest.from_torch.gpu.device.device import active_recorder
from memest.from_torch.libraries.install import libraries_for_models
from memest.from_torch.libraries.requirements import quiet_libraries
from memest.from_torch.module.example import Arguments
from memest.from_torch.module.step import DTYPES, Program
from memest.from_torch.pipeline.arguments import Call, Size
from memest.from_torch.pipeline.blueprint import Blueprint, Model, Role
from memest.from_torch.pipeline.weights import instantiate, load_quantized, scheme_for
from memest.notes import Note, Setting
from memest.options import Options


class PipelineProgram(Program):
    """Its `model` holds the pipeline's models under their names."""

    pipeline: Any
    made: Size  # what the pipeline made, or was trained on, once a step has run

    def __init__(self, blueprint: Blueprint, options: Options, images: int) -> None:
        """`images` are those that it starts from: none, one for the whole batch, or one for each sample."""
        super().__init__(options)
        self.blueprint, self.images = blueprint, images
        self.call = Call(blueprint)
        self.modules: dict[str, Any] = {}

    @property
    def is_worst_case(self) -> bool:
        """Whether it keeps in fp32 what from_pretrained does, and has a long prompt."""
        is_quantized = any(scheme_for(each, self.options) for each in self.blueprint.models)
        return self.options.is_worst_case or self.is_training or is_quantized

    def dtypes(self) -> dict[str, torch.dtype]:
        """Of each model that is loaded."""
        return {each.name: DTYPES[str(self.options.precision)] for each in self.blueprint.models}

    @contextmanager
    def running(self) -> Iterator[None]:
        recorder = active_recorder()
        with quiet_libraries(), libraries_for_models(recorder) if recorder else nullcontext():
            yield

    def build(self) -> nn.Module:
        dtypes, recorder = self.dtypes(), active_recorder()
        models: list[Model] = [each for each in self.blueprint.models if each.name in dtypes]
        for each in models:
            waits_on_host = bool(self.options.offload) and not scheme_for(each, self.options)
            self.modules[each.name] = instantiate(each, dtypes[each.name], self.is_worst_case, waits_on_host)
        self.listener.on_model(whole := nn.ModuleDict(self.modules))
        for each in models:
            if scheme := scheme_for(each, self.options):
                load_quantized(each, self.modules[each.name], scheme)
        self.name_modules(whole)
        self.pipeline = self.blueprint.assemble(self.modules)
        if self.options.vae_tiling:
            self._enable_tiling()
        if recorder and self.options.offload:
            recorder.offloading_ranks = 1
        return whole

    def make_batch(self) -> Arguments:
        """The pipeline makes its own inputs."""
        return (), {}

    def _enable_tiling(self) -> None:
        setting, autoencoders = Setting("vae_tiling", True), self.blueprint.with_role(Role.AUTOENCODER)
        if not autoencoders:
            raise OptionError(Note("{} doesn't apply: {} has no VAE.", setting, self.blueprint.name))
        first = next((each for each in autoencoders if each.name == "vae"), autoencoders[0])
        try:
            self.modules[first.name].enable_tiling()
        except (AttributeError, NotImplementedError):
            raise OptionError(Note("{} doesn't apply: {} can't tile.", setting, first.kind.__name__)) from None
