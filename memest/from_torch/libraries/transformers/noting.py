"""Notes the calls of `generate`, each of which is one step."""

from __future__ import annotations

from functools import partial
from types import ModuleType

from memest.from_torch.libraries.transformers.names import TRANSFORMERS
from memest.from_torch.loops.activity import Activity
from memest.patching.patches import TracePatches


def note_generation(patches: TracePatches, activity: Activity) -> None:
    def patch(module: ModuleType) -> None:
        patches.wrap(module.GenerationMixin, "generate", partial(activity.noted, "generate"))

    TRANSFORMERS.when_imported(patches, "transformers.generation.utils", patch)
