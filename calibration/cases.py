"""Runs one operator case or one model case. The same code runs on a GPU and on memest's pretend one."""

from __future__ import annotations

import torch
from torch import Tensor

from calibration.model_cases import MODELS
from calibration.operator_cases import PROGRAMS

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# The input's layout, the precision (half means autocast), and the layout of the gradient or "infer".
VARIANTS = [
    "plain fp32 plain",
    "permuted fp32 permuted",
    "permuted bf16 plain",
    "plain fp16 permuted",
    "sliced fp32 broadcast",
    "plain fp32 infer",
]
OPERATORS = {name: (shape, program) for shape, programs in PROGRAMS.items() for name, program in programs.items()}


def laid_out(shape: tuple[int, ...], dtype: torch.dtype, layout: str) -> Tensor:
    """Permuted is channels-last for images, and a transpose for the rest."""
    if layout == "broadcast":
        return torch.ones((), dtype=dtype, device="cuda").expand(shape)
    if layout == "sliced":
        return torch.rand((*shape[:-1], shape[-1] + 8), dtype=dtype, device="cuda")[..., : shape[-1]]
    if layout == "plain" or len(shape) < 2:
        return torch.rand(shape, dtype=dtype, device="cuda")
    moved = 0 if len(shape) == 2 else 1
    return torch.rand((*shape[:moved], *shape[moved + 1 :], shape[moved]), dtype=dtype, device="cuda").movedim(
        -1, moved
    )


def run_operator(name: str, variant: str) -> list[list[int]]:
    """Returns the strides of the result and of the input's gradient, on the axes that are longer than 1."""
    (shape, program), (layout, precision, gradient) = OPERATORS[name], variant.split()
    x = laid_out(shape, HALVES.get(precision, torch.float32), layout).detach().requires_grad_(gradient != "infer")
    strides = []

    def note(tensor: Tensor) -> None:
        strides.append([stride for stride, size in zip(tensor.stride(), tensor.shape) if size > 1])

    autocast = torch.autocast("cuda", HALVES.get(precision), enabled=precision in HALVES)
    with torch.set_grad_enabled(x.requires_grad), autocast:
        y = program(x)
    y = y[0] if isinstance(y, tuple) else y
    if y is not None:
        note(y)
        if y.requires_grad:
            x.register_hook(note)
            y.backward(laid_out(y.shape, y.dtype, gradient))
    return strides


def run_model(name: str, variant: str) -> None:
    """The set-up and two steps. A variant is "train" or "infer", a precision, and perhaps "channels-last"."""
    mode, precision, *channels_last = variant.split()
    model, inputs = MODELS[name]()
    dtype = HALVES.get(precision, torch.float32) if mode == "infer" else torch.float32
    model.to(dtype).cuda().train(mode == "train")
    inputs = {key: (x.to(dtype) if x.is_floating_point() else x).cuda() for key, x in inputs.items()}
    if channels_last:
        model.to(memory_format=torch.channels_last)
        inputs = {key: x.contiguous(memory_format=torch.channels_last) for key, x in inputs.items()}
    optimizer = torch.optim.AdamW(model.parameters())

    def forward() -> Tensor:
        output = model(inputs["x"]) if "x" in inputs else model(**inputs)
        return output if isinstance(output, Tensor) else next(iter(output.values()))

    for _ in range(2):
        if mode == "infer":
            with torch.inference_mode():
                forward()
            continue
        optimizer.zero_grad()
        with torch.autocast("cuda", HALVES.get(precision), enabled=precision in HALVES):
            loss = forward().mean()
        loss.backward()
        optimizer.step()
