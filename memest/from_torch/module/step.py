"""The standard step of a module. It is plain PyTorch, so it runs in a trace and on a real GPU alike."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from memest.errors import OptionError
from memest.from_torch.gpu.device.device import active_recorder
from memest.from_torch.gpu.private import tree_map_only
from memest.from_torch.gpu.record.layers import dtype_name
from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.module import adapting
from memest.from_torch.module.example import Arguments, Example
from memest.from_torch.module.losses import OWN, Loss, likely_loss, named_tensors, own_loss
from memest.optimizers import OPTIMIZERS
from memest.options import Options
from memest.result import TensorInfo

# The second step is the first with optimizer state; the third is the first to start from its cache.
STEPS = 3
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Program:
    """Puts a model and one batch on the GPU, and runs steps. A recipe overrides the stages that it changes."""

    model: nn.Module
    inputs: Arguments
    optimizer: Any

    def __init__(self, build: Callable[[], nn.Module], example: Example, options: Options) -> None:
        self.build, self.example, self.options = build, example, options
        self.is_training = options.mode != "infer"
        self.steps = STEPS
        self.notes: list[str] = []
        self.outputs: tuple[TensorInfo, ...] = ()
        self.loss_name: str | None = None
        self._loss: Loss | None = None
        self._average: nn.Module | None = None

    @property
    def dtype(self) -> torch.dtype | None:
        """What --precision makes of the model. Mixed precision keeps it in fp32."""
        return DTYPES.get(self.options.precision, torch.float32) if self.options.precision else None

    def libraries(self) -> AbstractContextManager[object]:
        """Is entered around the set-up and all the steps."""
        return nullcontext()

    def prepare(self) -> Callable[[], None]:
        """Returns the function that runs one step."""
        model = self.load()
        if recorder := active_recorder():
            recorder.name_modules(model)
        self.adapt(model)
        with recorder.labelled(kind="inputs") if recorder else nullcontext():
            self.inputs = self.make_inputs()
        self.model = self.wrap(model)
        if not self.is_training:
            return self.infer_step
        self.optimizer = self.make_optimizer(self.model)
        return self.train_step

    def load(self) -> nn.Module:
        model = self.build()
        return self.set_mode((model.to(self.dtype) if self.dtype else model).cuda())

    def set_mode(self, model: nn.Module) -> nn.Module:
        """Parts that were put in eval mode in a training model, such as a teacher, stay so."""
        return model if self.is_training and model.training else model.train(self.is_training) or model

    def adapt(self, model: nn.Module) -> None:
        options = self.options
        if options.memory_format == "channels-last":
            _to_channels_last(model)
        if options.attention != "auto":
            adapting.set_attention(model, options.attention)
        adapting.freeze(model, options.freeze)
        if options.ema and self.is_training:
            self._average = copy.deepcopy(model).requires_grad_(False)
        if options.checkpoint and self.is_training and (note := adapting.add_checkpoints(model, options.checkpoint)):
            self.notes.append(note)

    def make_inputs(self) -> Arguments:
        inputs = self.example.make(self.options, self.dtype)
        return (
            tree_map_only(Tensor, _channels_last, inputs) if self.options.memory_format == "channels-last" else inputs
        )

    def wrap(self, model: nn.Module) -> nn.Module:
        return model

    def make_optimizer(self, model: nn.Module) -> Any:
        if not (trained := [parameter for parameter in model.parameters() if parameter.requires_grad]):
            cause = "--freeze takes every parameter" if self.options.freeze else "The model has no trained parameters"
            raise OptionError(f"{cause}, so there is nothing to train. Pass --mode infer.")
        return OPTIMIZERS[self.options.optimizer].build(trained)

    def autocast(self) -> AbstractContextManager[object]:
        precision = self.options.precision or ""
        return torch.autocast("cuda", DTYPES[precision[4:]]) if precision.startswith("amp-") else nullcontext()

    def attention(self) -> AbstractContextManager[object]:
        return sdpa_kernel(SDPBackend.MATH) if self.options.attention == "eager" else nullcontext()

    def forward(self) -> Any:
        args, kwargs = self.inputs
        output = self.model(*args, **kwargs)
        self.outputs = self.outputs or tuple(
            TensorInfo(name, tuple(y.shape), dtype_name(y.dtype))
            for name, y in named_tensors(output).items()
            if not y.is_nested
        )
        return output

    def infer_step(self) -> None:
        with torch.inference_mode(), self.attention(), self.autocast():
            self.forward()

    def train_step(self) -> None:
        self.model.zero_grad(set_to_none=True)
        with self.attention():
            if self.options.accumulate:  # a pass that leaves its gradients for the next
                self._forward_and_backward()
            held = self._forward_and_backward()
        if self.optimizer:
            self.optimizer.step()
        del held

    def _forward_and_backward(self) -> object:
        with self.autocast():
            loss, held = self.forward_loss()
        loss.backward()  # type: ignore[no-untyped-call]
        return held, loss

    def forward_loss(self) -> tuple[Tensor, Any]:
        """The loss, and what a training loop holds to the end of the step. `model(...).loss` holds nothing else."""
        output = self.forward()
        if (loss := own_loss(output)) is not None:
            self.loss_name = OWN
            return loss, None
        if not (trained := [y for y in named_tensors(output).values() if y.requires_grad]):
            raise OptionError(
                "No output of the model has a gradient, so there is nothing to train. Pass --mode infer, "
                "or make forward return its loss or its scores as a tensor, a tuple or a dict."
            )
        if self._loss is None:
            shape = self.example.shape_of(self.example.slots[0], self.options)
            self._loss = Loss(self.options.loss or likely_loss(trained[0], shape))
        self.loss_name = self._loss.kind
        return self._loss(trained), None if self.loss_name == "causal-lm" else output


def run(program: Program, recorder: Recorder | None = None) -> None:
    with program.libraries():
        step = program.prepare()
        for number in range(program.steps):
            if recorder and recorder.is_steady():
                recorder.repeats = program.steps - number
                return
            if recorder:
                kind = "generation" if program.options.generate else "training" if program.is_training else "inference"
                recorder.begin_step("first step" if kind == "training" and not number else kind)
                recorder.phase = "forward"
            step()


def _channels_last(tensor: Tensor) -> Tensor:
    is_image = tensor.dim() in _CHANNELS_LAST and tensor.is_floating_point()
    return tensor.contiguous(memory_format=_CHANNELS_LAST[tensor.dim()]) if is_image else tensor


def _to_channels_last(model: nn.Module) -> None:
    """As `model.to(memory_format=...)`, which refuses a model with both 2-D and 3-D convolutions."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.dim() in _CHANNELS_LAST:
            tensor.data = tensor.data.to(memory_format=_CHANNELS_LAST[tensor.dim()])
