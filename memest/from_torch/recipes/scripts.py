"""What a script needs to use transformers, peft, bitsandbytes and torch.distributed on the pretend GPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from memest.from_torch.distributed.rank_zero import under_torchrun
from memest.from_torch.recipes.bitsandbytes_kernels import bitsandbytes_on_the_pretend_gpu
from memest.from_torch.recipes.generation import generation_in_few_steps
from memest.from_torch.recipes.pretrained import pretrained_without_weights
from memest.from_torch.recorder import Recorder


@contextmanager
def libraries_for_scripts(recorder: Recorder) -> Iterator[None]:
    """Enter it while tracing. It imports none of these libraries, and changes each one when the script imports it."""
    with (
        under_torchrun(recorder.options, recorder),
        bitsandbytes_on_the_pretend_gpu(recorder),
        pretrained_without_weights(recorder),
        generation_in_few_steps(recorder),
    ):
        yield
