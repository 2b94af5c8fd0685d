"""PyTorch's tools that would reach for the driver or for a GPU tensor's data: exporters and the profiler."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from memest.from_torch.gpu.record.recorder import Recorder
from memest.notes import Note
from memest.patching.patches import TracePatches

_NOT_EXPORTED = "The export to ONNX at {} was skipped, and its file is empty. It traces without memory on the GPU."


class _NoProgram:
    """Stands for what torch.onnx.export returns."""

    def save(self, destination: Any, **_: Any) -> None:
        if isinstance(destination, str | os.PathLike):
            open(destination, "wb").close()

    def optimize(self) -> None: ...


def pretend_tools(patches: TracePatches, recorder: Recorder) -> None:
    def export_to_onnx(original: Callable[..., Any], model: Any, args: Any = (), f: Any = None, **kwargs: Any) -> Any:
        if not kwargs.get("dynamo", True):  # TorchScript's exporter runs the model, which the trace follows
            return original(model, args, f, **kwargs)
        recorder.assume(Note(_NOT_EXPORTED, recorder.lines.place()))
        _NoProgram().save(f)
        return _NoProgram()

    patches.wrap(torch.onnx, "export", export_to_onnx)
    patches.wrap(torch.export, "export", _export)
    for name in ("save", "save_to_buffer"):
        patches.wrap(torch.jit.RecursiveScriptModule, name, _save_script)  # type: ignore[attr-defined]
    patches.wrap(torch.jit, "load", _load_script)
    patches.wrap(torch.jit, "trace", _trace)
    patches.wrap(torch.autograd.profiler.profile, "__init__", _profile_without_shapes)
    for name in ("start", "stop"):
        patches.answer(torch.cuda.profiler, name, lambda: None)


def _export(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """It traces on fake tensors, and one that claims to be on CUDA would start the driver."""
    with TracePatches.suspended():
        return original(*args, **kwargs)


def _trace(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Its check takes memory, so it runs. But it compares stand-ins, so its failure says nothing of the model."""
    try:
        return original(*args, **kwargs)
    except torch.jit.TracingCheckError:  # type: ignore[attr-defined]
        pass
    return original(*args, **{**kwargs, "check_trace": False})


def _save_script(original: Callable[..., Any], script: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """C++ code reads the data of the module's tensors, so it is given their copies on the CPU."""
    with ExitStack() as undo:
        for module in script.modules():
            for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                undo.callback(setattr, module, name, tensor)
                setattr(module, name, tensor.detach().cpu().requires_grad_(tensor.requires_grad))
        return original(script, *args, **kwargs)


def _load_script(original: Callable[..., Any], f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """C++ code would put the tensors on a real GPU, so they are loaded on the CPU and then moved."""
    load = partial(original, f, "cpu", *args, **kwargs)
    if map_location is not None:
        return load().to(map_location)
    start = f.tell() if hasattr(f, "tell") else None
    try:
        return original(f, None, *args, **kwargs)
    except RuntimeError as error:
        if "cuda" not in str(error).lower() and "NVIDIA" not in str(error):
            raise
    if start is not None:
        f.seek(start)
    return load().cuda()  # it was saved from a GPU


def _profile_without_shapes(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """To record shapes, it holds a weak reference to each tensor, and such a parameter can't be moved."""
    original(*args, **{**kwargs, "record_shapes": False, "with_flops": False})
