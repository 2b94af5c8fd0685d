"""Code that a trace can't follow as a GPU would run it: torch.compile, control flow operators and CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from memest.from_torch.gpu.device.streams import Stream
from memest.from_torch.gpu.private import HIGHER_ORDER_DISPATCH, UNCOMPILED_MODULE
from memest.from_torch.gpu.record.recorder import Recorder
from memest.notes import Note
from memest.patching.patches import TracePatches

COMPILED = (
    "torch.compile is estimated as eager code. Compiled code often needs less: "
    "its peak was 3% and 32% lower in two recordings on an H100."
)
_GRAPHED = "A CUDA graph is estimated as eager code. Its memory pool is never released, so a real run may reserve more."
_GRAPHED_CALLABLES = (
    "The memory that make_graphed_callables keeps at {} is not counted. Leave that call out, or use `memest verify`."
)


class _Graph:
    """The captured code runs once, and a replay allocates nothing."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_, **__: None


def _run_higher_order(original: Callable[..., Any], operator: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An operator that takes a function runs its eager kernel, which calls that function, so the trace sees inside."""
    if operator.name() == "run_dtensor_rng_op":  # around the call, it only moves CUDA's generator on
        return args[2](*args[3:], **kwargs)
    if eager := operator.py_kernels.get(torch.DispatchKey.CompositeExplicitAutograd):
        return eager(*args, **kwargs)
    return original(operator, key, *args, **kwargs)


def run_eagerly(patches: TracePatches, recorder: Recorder) -> None:
    def compile_nothing(model: Callable[..., Any] | None = None, **_: Any) -> Any:
        if model is None:
            return compile_nothing
        if isinstance(model, torch.nn.Module) or recorder.lines.is_called_by_user():  # libraries decorate at import
            recorder.warn(COMPILED)
        if isinstance(model, torch.nn.Module):
            vars(model)[UNCOMPILED_MODULE] = model  # code reaches through the wrapper by this name
        return model

    @contextmanager
    def capture(*_: Any, **__: Any) -> Iterator[None]:
        recorder.warn(_GRAPHED)
        with Stream():
            yield

    def graphed(callables: Any, *_: Any, **__: Any) -> Any:
        recorder.doubt(Note(_GRAPHED_CALLABLES, recorder.lines.place()))
        return callables

    patches.wrap(torch, "cond", lambda original, pred, *args, **kwargs: original(bool(pred), *args, **kwargs))
    patches.wrap(*HIGHER_ORDER_DISPATCH, _run_higher_order)
    patches.answer(torch.cuda, "graph", capture)
    patches.answer(torch.cuda, "graph_pool_handle", lambda: (0, 0))
    patches.answer(torch.cuda, "make_graphed_callables", graphed)
    patches.set(torch.cuda, "CUDAGraph", _Graph)
    # TorchScript's profiler would remember the meta device.
    patches.hold(lambda: torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
    patches.answer(torch, "compile", compile_nothing)
    patches.answer(torch.nn.Module, "compile", lambda *_, **__: recorder.warn(COMPILED))
    patches.hold(lambda: torch.compiler.set_stance("force_eager"))  # for what was compiled before the trace
