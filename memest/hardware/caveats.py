"""What a result must say about the card that it is for."""

from __future__ import annotations

from collections.abc import Iterator

from memest.hardware.gpu import Gpu
from memest.notes import Note, Setting, Text, deciding
from memest.options import Options
from memest.units import format_size

# From PYTORCH_RELEASES_CODE_CC in torch/cuda/__init__.py, which agrees on these in 2.11 and 2.14.
_OLDEST_IN_DEFAULT_BUILD = (7, 5)
_OLDEST_IN_CUDA_12_6_BUILD = (5, 0)


def card_warnings(gpu: Gpu, options: Options) -> Iterator[Text]:
    is_known = options.gpu is not None or gpu.index is not None
    if is_known and options.memory and options.memory > gpu.total:
        too_much = (
            "{} is {}, which is more than the {} has: CUDA can use {} of it. "
            "The result holds only for a larger card of the same kind."
        )
        yield Note(too_much, Setting("memory"), format_size(options.memory), gpu.name, format_size(gpu.total))
    if options.runtime == "torch" and gpu.capability < _OLDEST_IN_DEFAULT_BUILD:
        torch = "torch {}.{}".format(*options.torch_version)
        card = "the {} (compute capability {}.{})".format(gpu.name, *gpu.capability)
        if gpu.capability < _OLDEST_IN_CUDA_12_6_BUILD:
            yield f"There is no build of {torch} for {card}. The older releases that run on it use memory differently."
        else:
            yield f"The default build of {torch} doesn't run on {card}. Install the build for CUDA 12.6."


def context_assumptions(gpu: Gpu, options: Options) -> Iterator[Text]:
    if options.context is not None or gpu.is_measured:
        return
    if gpu.multiprocessors is None:
        unknown = "The driver doesn't tell this card's size, so its CUDA context is taken to be as large as an H100's."
        yield deciding(unknown, "context")
    else:
        reported = "The CUDA context was not measured on this card. Its size is from what users reported; {} sets it."
        yield deciding(Note(reported, Setting("context")), "context")
