"""Makes transformers, peft, bitsandbytes and torch.distributed work on the pretend GPU.

Enter these while tracing. They import none of the libraries, and change each one when something else imports it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.libraries.bitsandbytes.kernels import bitsandbytes_on_the_pretend_gpu
from memest.from_torch.libraries.distributed.rank_zero import under_torchrun
from memest.from_torch.libraries.transformers.generation import generation_in_few_steps
from memest.from_torch.libraries.transformers.pretrained import pretrained_without_weights


@contextmanager
def libraries_for_models(recorder: Recorder) -> Iterator[None]:
    recorder.substitutes["transformers::grouped_mm_fallback"] = _product_for_each_expert
    with bitsandbytes_on_the_pretend_gpu(recorder), generation_in_few_steps(recorder):
        yield


@contextmanager
def libraries_for_scripts(recorder: Recorder) -> Iterator[None]:
    with (
        under_torchrun(recorder.options, recorder),
        libraries_for_models(recorder),
        pretrained_without_weights(recorder),
    ):
        yield


def _product_for_each_expert(tokens: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    """What transformers runs before Ampere. Each expert writes into its slice of the result, so one stands for all."""
    return tokens @ weights[0]
