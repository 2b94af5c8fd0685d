"""The standard step in plain PyTorch. It is the same code in a trace and on a real GPU, for a module and for a file."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from memest.errors import OptionError
from memest.from_torch.gpu.device.device import active_recorder
from memest.from_torch.gpu.private import tree_map_only
from memest.from_torch.module import adapting
from memest.from_torch.module.compiled_parts import compile_parts
from memest.from_torch.module.example import Arguments
from memest.from_torch.module.losses import OWN, Loss, likely_loss, own_loss
from memest.from_torch.module.outputs import described, named_tensors
from memest.notes import Note, Setting, Text
from memest.optimizers import OPTIMIZERS
from memest.options import Options
from memest.result import TensorInfo
from memest.timeline.step import STEPS, nothing_to_train

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
AUTOCAST_DTYPES = {"amp-fp16": torch.float16, "amp-bf16": torch.bfloat16}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Listener:
    """Is told how far a program has come. This one does nothing about it."""

    def on_model(self, model: nn.Module) -> None:
        """The model was built, or modules were added to it."""

    def on_phase(self, phase: str) -> None:
        """One of "forward", "loss", "backward" and "optimizer" starts."""


class Program(ABC):
    """Puts a model and one batch on the device, and runs steps. A subclass overrides the stages that it changes."""

    model: nn.Module
    inputs: Arguments
    optimizer: Any
    prefers_own_loss = True  # a loss that the model returns comes before the option

    def __init__(self, options: Options, device: str = "cuda") -> None:
        self.options, self.device = options, device
        self.is_training = options.mode != "infer"
        self.steps = STEPS
        self.listener = Listener()
        self.notes: list[Text] = []
        self.outputs: tuple[TensorInfo, ...] = ()
        self.loss_name: str | None = None
        self._loss: Loss | None = None
        self._average: nn.Module | None = None
        self._compile_settings: dict[str, Any] | None = None
        self._compiled: tuple[nn.Module, Callable[..., Any]] | None = None  # the model, and what is called for it

    @abstractmethod
    def build(self) -> nn.Module:
        """A model that the program may change."""

    @abstractmethod
    def make_batch(self) -> Arguments:
        """The model's arguments, on the device."""

    @property
    def dtype(self) -> torch.dtype | None:
        """What the precision makes of the model. Mixed precision keeps it in fp32."""
        return DTYPES.get(self.options.precision, torch.float32) if self.options.precision else None

    def running(self) -> AbstractContextManager[object]:
        """Is entered around the set-up and all the steps."""
        return nullcontext()

    def prepare(self) -> Callable[[], None]:
        """Returns the function that runs one step."""
        model = self.load()
        self.name_modules(model)
        self.adapt(model)
        with labelled("inputs"):
            self.inputs = self.make_inputs()
        self._compile_settings = compile_parts(model, {} if self.options.compile else None)
        self.model = self.wrap(model)
        if not self.is_training:
            return self.infer_step
        self.optimizer = self.make_optimizer(self.model)
        return self.train_step

    def load(self) -> nn.Module:
        model = self.build()
        self.listener.on_model(model)
        model = self.place(self.convert(model))
        if not (self.is_training and model.training):  # or parts that were put in eval mode, such as a teacher, stay so
            model.train(self.is_training)
        return model

    def convert(self, model: nn.Module) -> nn.Module:
        return model.to(self.dtype) if self.dtype else model

    def place(self, model: nn.Module) -> nn.Module:
        return model.cuda() if self.device == "cuda" else model.to(self.device)

    def name_modules(self, model: nn.Module) -> None:
        self.listener.on_model(model)
        if recorder := active_recorder():
            recorder.name_modules(model)

    def adapt(self, model: nn.Module) -> None:
        options = self.options
        if options.memory_format == "channels-last":
            _to_channels_last(model)
        if options.attention != "auto":
            adapting.set_attention(model, options.attention)
        adapting.freeze(model, options.freeze)
        if options.ema and self.is_training:
            self._average = copy.deepcopy(model).requires_grad_(False)
        if options.checkpoint and self.is_training:
            self.notes += adapting.add_checkpoints(model, options.checkpoint)

    def make_inputs(self) -> Arguments:
        batch, is_converted = self.make_batch(), self.options.memory_format == "channels-last"
        return tree_map_only(Tensor, _channels_last, batch) if is_converted else batch

    def wrap(self, model: nn.Module) -> nn.Module:
        return model

    def make_optimizer(self, model: nn.Module) -> Any:
        if trained := [parameter for parameter in model.parameters() if parameter.requires_grad]:
            return OPTIMIZERS[self.options.optimizer].build(trained)
        if self.options.freeze:
            raise nothing_to_train(Note("{} takes every parameter", Setting("freeze")))
        raise nothing_to_train("The model has no trained parameters")

    def autocast(self) -> AbstractContextManager[object]:
        dtype = AUTOCAST_DTYPES.get(self.options.precision or "")
        return torch.autocast(self.device, dtype) if dtype else nullcontext()

    def attention(self) -> AbstractContextManager[object]:
        return sdpa_kernel(SDPBackend.MATH) if self.options.attention == "eager" else nullcontext()

    def forward(self) -> Any:
        self.listener.on_phase("forward")
        args, kwargs = self.inputs
        output = self._to_call()(*args, **kwargs)
        self.outputs = self.outputs or described(output)
        return output

    def _to_call(self) -> Callable[..., Any]:
        if self._compile_settings is None:
            return self.model
        if not self._compiled or self._compiled[0] is not self.model:
            self._compiled = self.model, torch.compile(self.model, **self._compile_settings)
        return self._compiled[1]

    def infer_step(self) -> None:
        with torch.inference_mode(), self.attention(), self.autocast():
            self.forward()

    def train_step(self) -> None:
        self.model.zero_grad(set_to_none=True)
        with self.attention():
            if self.options.accumulate:  # a pass that leaves its gradients for the next
                self.forward_and_backward()
            held = self.forward_and_backward()
        if self.optimizer:
            self.listener.on_phase("optimizer")
            self.optimizer.step()
        del held

    def forward_and_backward(self) -> object:
        with self.autocast():
            loss, held = self.forward_loss()
        self.listener.on_phase("backward")
        self.backward(loss)
        return held, loss

    def backward(self, loss: Tensor) -> None:
        loss.backward()  # type: ignore[no-untyped-call]

    def forward_loss(self) -> tuple[Tensor, Any]:
        """The loss, and what a training loop holds to the end of the step. `model(...).loss` holds nothing else."""
        output = self.forward()
        self.listener.on_phase("loss")
        if self.prefers_own_loss and (loss := own_loss(output)) is not None:
            self.loss_name = OWN
            return loss, None
        if not (trained := [y for y in named_tensors(output).values() if y.requires_grad]):
            cure = "Or make forward return its loss or its scores as a tensor, a tuple or a dict."
            raise OptionError(Note("{} {}", nothing_to_train("No output of the model has a gradient").text, cure))
        if self._loss is None:
            input_shape = next((x.shape for x in named_tensors(self.inputs).values()), ())
            self._loss = Loss(self.options.loss or likely_loss(trained[0], input_shape))
        self.loss_name = self._loss.kind
        return self._loss(trained), None if self.loss_name == "causal-lm" else output


def labelled(kind: str) -> AbstractContextManager[object]:
    """In a trace, what is allocated inside the block counts as this kind."""
    recorder = active_recorder()
    return recorder.labelled(kind=kind) if recorder else nullcontext()


def _channels_last(tensor: Tensor) -> Tensor:
    is_image = tensor.dim() in _CHANNELS_LAST and tensor.is_floating_point()
    return tensor.contiguous(memory_format=_CHANNELS_LAST[tensor.dim()]) if is_image else tensor


def _to_channels_last(model: nn.Module) -> None:
    """As `model.to(memory_format=...)`, which refuses a model with both 2-D and 3-D convolutions."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.dim() in _CHANNELS_LAST:
            tensor.data = tensor.data.to(memory_format=_CHANNELS_LAST[tensor.dim()])
