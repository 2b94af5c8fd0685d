"""A training step of a pipeline's denoiser, as in the example scripts of diffusers."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from memest.errors import ModelError, ShapeError
from memest.from_torch.gpu.private import tree_map_only
from memest.from_torch.libraries.linear_layers import linear_layers
from memest.from_torch.libraries.peft import add_lora
from memest.from_torch.module.example import Arguments
from memest.from_torch.module.outputs import named_tensors
from memest.from_torch.module.step import AUTOCAST_DTYPES, DTYPES, labelled
from memest.from_torch.pipeline.blueprint import USE_A_SCRIPT, Model, Role
from memest.from_torch.pipeline.program import PipelineProgram
from memest.notes import Note, Setting, deciding

# The names that diffusers gives to the projections of attention, for the image and for the text.
_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
_MAX_GRADIENT_NORM = 1.0
_LEAST_PREDICTED = 0.9  # of the latents; a pipeline may round the size down


class _DenoiserReached(Exception):
    """Ends the pipeline's call once it has made the denoiser's arguments."""


class Training(PipelineProgram):
    """Each step encodes the images and the captions, predicts the noise, and takes the mean squared error."""

    @property
    def denoiser(self) -> Model:
        denoisers = self.blueprint.with_role(Role.DENOISER)
        return next((each for each in denoisers if each.name in ("unet", "transformer")), denoisers[0])

    @property
    def _autoencoder(self) -> Model | None:
        found = self.blueprint.with_role(Role.AUTOENCODER)
        return next((each for each in found if each.name == "vae"), found[0] if found else None)

    def dtypes(self) -> dict[str, torch.dtype]:
        """Mixed precision halves what is frozen. A second denoiser is trained apart, and no checker is loaded."""
        half = AUTOCAST_DTYPES.get(str(self.options.precision))
        frozen, denoiser = half or DTYPES[str(self.options.precision)], self.denoiser
        loaded = (x for x in self.blueprint.models if x.kind is not denoiser.kind and x.name != "safety_checker")
        dtypes = {each.name: torch.float32 if each.fields.get("force_upcast") else frozen for each in loaded}
        return dtypes | {denoiser.name: torch.float32 if half and not self.options.lora else frozen}

    def prepare(self) -> Callable[[], None]:
        self.model, self.made, self.loss_name = self.build(), self.call.size(self.options), "mse"
        denoiser = self.modules[self.denoiser.name]
        self._frozen = [each.requires_grad_(False) for each in self.modules.values() if each is not denoiser]
        self._held: dict[str, Any] = {}  # the variables of a training loop, each alive until it is set again
        for each in (denoiser.train(), *([] if self.options.offload else self._frozen)):
            nn.Module.to(each, self.device)
        if self.options.lora:
            self._add_adapters(denoiser, self.options.lora)
        if (autoencoder := self._autoencoder) and autoencoder.fields.get("force_upcast"):
            self.notes.append(
                deciding(f"{autoencoder.name} stays in fp32, as its config sets force_upcast.", "activations")
            )
        self.adapt(denoiser)
        self.optimizer = self.make_optimizer(denoiser)
        return self.train_step

    def _add_adapters(self, denoiser: nn.Module, rank: int) -> None:
        paths = list(linear_layers(denoiser))
        usual = [name for name in _ATTENTION if any(path.endswith(f".{name}") for path in paths)]
        with labelled("weights"):
            add_lora(denoiser, rank, self.options.lora_targets or usual)
            if self.options.precision in ("bf16", "amp-bf16"):  # the scripts keep them in fp32 only under fp16
                for adapter in (each for each in denoiser.parameters() if each.requires_grad):
                    adapter.data = adapter.data.to(torch.bfloat16)
        self.name_modules(self.model)
        if not self.options.lora_targets:
            layers = ", ".join(usual) or "every Linear layer"
            self.notes.append(
                deciding(
                    Note("LoRA adapts {}. {} names others.", layers, Setting("lora_targets")), "optimizer", "gradients"
                )
            )

    def train_step(self) -> None:
        denoiser = self.modules[self.denoiser.name]
        for _ in range(1 + self.options.accumulate):
            self._encode_batch()
            with self.autocast():
                self._held["prediction"] = _in_fp32(denoiser(*self.inputs[0], **self.inputs[1]))
            self._check_size()
            self.listener.on_phase("loss")
            self._held["loss"] = loss = _mean_squared_error(self._held["prediction"])
            self.listener.on_phase("backward")
            loss.backward()  # type: ignore[no-untyped-call]
        self.listener.on_phase("optimizer")
        nn.utils.clip_grad_norm_([each for each in denoiser.parameters() if each.requires_grad], _MAX_GRADIENT_NORM)
        if self.optimizer:
            self.optimizer.step()
        denoiser.zero_grad()

    def _check_size(self) -> None:
        target = self._held.get("latents", self._held["pixels"])
        if sum(map(torch.numel, self._held["prediction"])) < _LEAST_PREDICTED * target.numel():
            size = "x".join(map(str, self.made.shape))
            raise ShapeError(f"{self.blueprint.name} gives its denoiser less than {size}. {USE_A_SCRIPT}")

    def _encode_batch(self) -> None:
        self.listener.on_phase("forward")
        with labelled("inputs"):
            self._held["pixels"] = pixels = torch.randn(self.made.shape, device=self.device)
        for each in self._frozen if self.options.offload else ():
            nn.Module.to(each, self.device)
        if autoencoder := self._autoencoder:
            self._held["latents"] = _latents(self.modules[autoencoder.name], pixels)
        self.inputs = self._arguments_of_the_denoiser()
        for each in self._frozen if self.options.offload else ():
            nn.Module.to(each, "cpu")

    def _arguments_of_the_denoiser(self) -> Arguments:
        """Only the pipeline knows how its denoiser wants the text, the timestep and the latents, so it makes them."""
        found: list[Arguments] = []

        def stop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            found.append((args, kwargs))
            raise _DenoiserReached

        hook = self.modules[self.denoiser.name].register_forward_pre_hook(stop, with_kwargs=True)
        with hook, suppress(_DenoiserReached):
            self.pipeline(**self.call.for_training(self.options, self.images))
        if not found:
            raise ModelError(f"{self.blueprint.name} never calls its {self.denoiser.name}. {USE_A_SCRIPT}")
        arguments: Arguments = tree_map_only(Tensor, lambda x: x.clone() if x.is_inference() else x, found.pop())
        return arguments


def _latents(autoencoder: Any, pixels: Tensor) -> Tensor:
    is_for_video = any(isinstance(each, nn.Conv3d) for each in getattr(autoencoder, "encoder", autoencoder).modules())
    if is_for_video and pixels.dim() == 4:
        pixels = pixels.unsqueeze(2)
    elif not is_for_video and pixels.dim() == 5:
        pixels = pixels.transpose(1, 2).flatten(0, 1)
    with torch.no_grad():
        encoded = autoencoder.encode(pixels.to(autoencoder.dtype))[0]
        latents: Tensor = encoded if isinstance(encoded, Tensor) else encoded.sample()
    return latents


def _in_fp32(output: object) -> list[Tensor]:
    return [each.float() for each in named_tensors(output).values() if each.requires_grad]


def _mean_squared_error(predictions: list[Tensor]) -> Tensor:
    return torch.stack([nn.functional.mse_loss(each, torch.randn_like(each)) for each in predictions]).mean()
