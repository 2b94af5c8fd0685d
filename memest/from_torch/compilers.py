"""Code that a trace can't follow as a GPU would run it: torch.compile and Triton kernels."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from memest.from_torch.import_hooks import when_imported
from memest.from_torch.patches import Patches
from memest.from_torch.recorder import Recorder

COMPILED = (
    "torch.compile is estimated as eager code. Compiled code often needs less: "
    "its peak was 3% and 32% lower in two recordings on an H100."
)


def run_eagerly(patches: Patches, recorder: Recorder) -> None:
    def compile_nothing(model: Callable[..., Any] | None = None, **_: Any) -> Any:
        if model is None:
            return compile_nothing
        if isinstance(model, torch.nn.Module) or recorder.lines.is_called_by_user():  # libraries decorate at import
            recorder.warn(COMPILED)
        if isinstance(model, torch.nn.Module):
            vars(model)["_orig_mod"] = model  # code reaches through the wrapper by this name
        return model

    def skip_launch(kernel: Any, *_: Any, **__: Any) -> None:
        name = getattr(getattr(kernel, "base_fn", None) or kernel.fn, "__name__", "")
        recorder.warn(
            f"The Triton kernel {name} at {recorder.lines.place()} was not run. "
            "The tensors that it is given are counted, but not any memory of its own.",
            incomplete=True,
        )

    def patch_triton(runtime: ModuleType) -> None:
        for launcher in (runtime.JITFunction, runtime.Autotuner, runtime.Heuristics):
            patches.answer(launcher, "run", skip_launch)

    patches.answer(torch, "compile", compile_nothing)
    patches.answer(torch.nn.Module, "compile", lambda *_, **__: recorder.warn(COMPILED))
    patches.enter_context(when_imported("triton.runtime", patch_triton))
    if "torch._dynamo" in sys.modules:  # something may have been compiled before the trace began
        patches.enter_context(torch.compiler.set_stance("force_eager"))
