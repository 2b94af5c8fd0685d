"""Puts the adapters in place. They import no library, and change each one when something else imports it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.libraries.bitsandbytes.kernels import run_bitsandbytes_without_a_gpu
from memest.from_torch.libraries.deepspeed.install import run_deepspeed
from memest.from_torch.libraries.diffusers import load_pipelines_without_weights
from memest.from_torch.libraries.distributed.rank_zero import under_torchrun
from memest.from_torch.libraries.matplotlib import animate_without_drawing
from memest.from_torch.libraries.nvidia_smi import answer_nvidia_smi
from memest.from_torch.libraries.peft import load_adapters_without_weights
from memest.from_torch.libraries.pillow import save_without_compressing
from memest.from_torch.libraries.tensorboard import skip_graphs_on_the_cpu
from memest.from_torch.libraries.transformers.collected_results import note_collected_results
from memest.from_torch.libraries.transformers.experts import substitute_expert_products
from memest.from_torch.libraries.transformers.generation import generate_in_few_steps
from memest.from_torch.libraries.transformers.pretrained import load_models_without_weights
from memest.patching.patches import TracePatches

# They hold loops of steps, which their text doesn't show.
LOOP_MODULES = frozenset(
    f"{package}.loops.{name}"
    for package in ("lightning.pytorch", "pytorch_lightning")
    for name in ("fit_loop", "training_epoch_loop", "evaluation_loop", "prediction_loop")
)


@contextmanager
def libraries_for_models(recorder: Recorder) -> Iterator[None]:
    with TracePatches() as patches:
        substitute_expert_products(recorder)
        run_bitsandbytes_without_a_gpu(patches, recorder)
        generate_in_few_steps(patches, recorder)
        yield


@contextmanager
def libraries_for_scripts(recorder: Recorder) -> Iterator[None]:
    with under_torchrun(recorder.options, recorder), libraries_for_models(recorder), TracePatches() as patches:
        load_models_without_weights(patches, recorder)
        load_adapters_without_weights(patches, recorder)
        run_deepspeed(patches, recorder)
        answer_nvidia_smi(patches)
        animate_without_drawing(patches)
        save_without_compressing(patches, recorder)
        skip_graphs_on_the_cpu(patches)
        note_collected_results(patches, recorder)
        load_pipelines_without_weights(patches, recorder)
        yield
