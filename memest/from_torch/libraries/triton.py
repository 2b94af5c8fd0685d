"""Skips Triton kernels, which need a GPU, and says so."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.gpu.record.source_lines import PLUMBING_PACKAGES
from memest.from_torch.gpu.tensors import tensors_in
from memest.notes import Note
from memest.patching.library import Library, Names
from memest.patching.patches import TracePatches

TRITON = Library("triton", "3.6 to 3.8", Names("triton.runtime", "Autotuner.run Heuristics.run JITFunction.run"))
PLUMBING_PACKAGES.add("triton")

_NOT_RUN = (
    "The Triton kernel {} at {} was not run. The tensors that it is given are counted, but not any memory of its own. "
    "`memest verify` measures it on a GPU."
)


def skip_triton_kernels(patches: TracePatches, recorder: Recorder) -> None:
    def skip_launch(kernel: Any, *args: Any, **kwargs: Any) -> None:
        for tensor in tensors_in([args, [*kwargs.values()]]):
            if block := recorder.block_of(tensor):
                block.value = None
        name = getattr(getattr(kernel, "base_fn", None) or kernel.fn, "__name__", "")
        recorder.doubt(Note(_NOT_RUN, name, recorder.lines.place()))

    def patch(runtime: ModuleType) -> None:
        for launcher in (runtime.JITFunction, runtime.Autotuner, runtime.Heuristics):
            patches.answer(launcher, "run", skip_launch)

    TRITON.when_imported(patches, "triton.runtime", patch, needed_by="KernelInterface.__getitem__")
