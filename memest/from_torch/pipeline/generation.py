"""One call of a pipeline, from the prompt to the images."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from memest.errors import ModelError, OptionError
from memest.from_torch.gpu.device.device import active_recorder
from memest.from_torch.gpu.module_calls import observe_module_calls
from memest.from_torch.gpu.private import MODULE_CALL
from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.libraries.diffusers_pipelines import blend_few_rows, keep_images_small, note_padding
from memest.from_torch.pipeline.arguments import DENOISING_STEPS, LONG_PROMPT, SHORT_PROMPT, Size
from memest.from_torch.pipeline.blueprint import USE_A_SCRIPT, Model, Role
from memest.from_torch.pipeline.program import PipelineProgram
from memest.from_torch.pipeline.repeats import Repeats
from memest.from_torch.pipeline.stages import Stages
from memest.notes import Note, Setting
from memest.patching.patches import TracePatches


class Generation(PipelineProgram):
    prompt_length_matters = False  # known after a traced call

    def prepare(self) -> Callable[[], None]:
        self.steps, self.model = 1, self.build()
        if self.options.offload == "layers":
            self.pipeline.enable_sequential_cpu_offload(device=self.device)
        elif not self.options.offload:
            self.pipeline.to(self.device)
        elif self.pipeline.model_cpu_offload_seq:
            self.pipeline.enable_model_cpu_offload(device=self.device)
        else:
            facts = type(self.pipeline).__name__, Setting("offload", "layers")
            raise OptionError(Note("diffusers can't offload whole models of a {}. Use {}.", *facts))
        return self.generation_step

    def generation_step(self) -> None:
        self.listener.on_phase("forward")
        prompt = LONG_PROMPT if self.is_worst_case else SHORT_PROMPT
        arguments = self.call.for_generation(self.options, prompt, self.images)
        if recorder := active_recorder():
            self._trace(recorder, arguments)
        else:
            self.pipeline(**arguments)

    def _trace(self, recorder: Recorder, arguments: dict[str, Any]) -> None:
        stages = Stages(recorder, self.blueprint, self.modules)
        with TracePatches() as patches:
            patches.wrap(*MODULE_CALL, Repeats(recorder, lambda: len(stages.called)).call)
            observe_module_calls(patches, stages.around_module)
            sides, padded = keep_images_small(patches), note_padding(patches)
            for each in self.blueprint.with_role(Role.AUTOENCODER):
                blend_few_rows(patches, each.kind)
            result = self.pipeline(**arguments)
        self.made = self._size_of(result, sides)
        self.prompt_length_matters = not all(padded.values()) or bool(padded and recorder.selections)
        self._doubt_unused_denoisers(recorder, stages.called)

    def _size_of(self, result: Any, sides: Sequence[tuple[int, int]]) -> Size:
        names = ("frames", "videos", "video", "images")
        samples = next((each for name in names if (each := getattr(result, name, None)) is not None), None)
        if samples is None:
            name = f"{self.blueprint.name} is a {type(self.pipeline).__name__}"
            raise ModelError(f"{name}, which returns neither images nor video. {USE_A_SCRIPT}")
        picture = samples[0][0] if self.call.makes_video else samples[0]
        height, width = sides[-1] if sides else _sides_of(picture)
        return Size(len(samples), len(samples[0]) if self.call.makes_video else None, height, width)

    def _doubt_unused_denoisers(self, recorder: Recorder, called: Sequence[Model]) -> None:
        for unused in (each.name for each in self.blueprint.with_role(Role.DENOISER) if each not in called):
            recorder.doubt(
                f"{unused} didn't run in the {DENOISING_STEPS} denoising steps that memest traced, so its activations "
                "are not counted. Give memest a script that calls the pipeline as you will."
            )


def _sides_of(picture: Any) -> tuple[int, int]:
    """Of a PIL image, an array with its channels last, or a tensor with them first."""
    if hasattr(picture, "height"):
        return picture.height, picture.width
    height, width = picture.shape[-2:] if hasattr(picture, "dim") else picture.shape[:2]
    return height, width
