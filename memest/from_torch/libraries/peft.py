"""Adds peft's LoRA adapters to a model, and loads saved ones without their weights."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch

from memest.errors import OptionError
from memest.from_torch.gpu.private import IncompatibleKeys
from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.libraries.linear_layers import all_but_the_head, is_from_transformers, linear_layers
from memest.from_torch.libraries.requirements import require
from memest.from_torch.libraries.transformers.pretrained import NOT_READ
from memest.notes import Note, Setting
from memest.options.parsing import nearest
from memest.patching.library import Library, Names
from memest.patching.patches import TracePatches

PEFT = Library("peft", "0.13 to 0.22", Names("peft.peft_model", "load_peft_weights set_peft_model_state_dict"))

_ALL_LINEAR = "all-linear"
_LORA, _TARGETS = Setting("lora"), Setting("lora_targets")


def load_adapters_without_weights(patches: TracePatches, recorder: Recorder) -> None:
    def no_weights(model_id: Any, device: Any = None, **_: Any) -> dict[str, Any]:
        recorder.assume(NOT_READ)
        return {"device": device or "cuda"}

    def copy_in(model: Any, read: dict[str, Any], adapter_name: str = "default", **_: Any) -> Any:
        """peft reads the whole file onto the GPU, even for a model on the CPU, and then copies it into the adapter."""
        if torch.device(read.pop("device")).type == "cuda":
            own = (each for name, each in model.named_parameters() if adapter_name in name.split("."))
            with recorder.labelled(kind="weights"):
                read["copies"] = [torch.empty_like(each, device="cuda") for each in own]
        return IncompatibleKeys([], [])

    def patch(module: Any) -> None:
        patches.answer(module, "load_peft_weights", no_weights)
        patches.answer(module, "set_peft_model_state_dict", copy_in)

    PEFT.when_imported(patches, "peft.peft_model", patch, needed_by="PeftModel.load_adapter")


def add_lora(model: Any, rank: int, targets: Sequence[str]) -> None:
    """Freezes the model and adapts it in place, so that its modules keep their paths. A new head stays trainable."""
    peft = require("peft", _LORA)
    config = peft.LoraConfig(r=rank, target_modules=_target_modules(model, targets), task_type=_task_type(model))
    with TracePatches() as patches, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they are about what peft infers, such as fan_in_fan_out
        patches.set(torch.nn.init, "kaiming_uniform_", lambda tensor, *_, **__: tensor)  # peft runs it on the CPU
        try:
            peft.get_peft_model(model, config)
        except (ValueError, TypeError) as error:
            cause = " ".join(str(error).split())[:300]
            raise OptionError(
                Note("peft can't adapt these layers. Name others with {}. {}", _TARGETS, cause)
            ) from error


def _task_type(model: Any) -> str | None:
    """For these tasks peft trains a copy of the head. The task changes nothing else that takes memory."""
    tasks = {
        "ForSequenceClassification": "SEQ_CLS",
        "ForTokenClassification": "TOKEN_CLS",
        "ForQuestionAnswering": "QUESTION_ANS",
    }
    name = type(model).__name__ if is_from_transformers(model) else ""
    return next((task for suffix, task in tasks.items() if name.endswith(suffix)), None)


def _target_modules(model: Any, targets: Sequence[str]) -> str | list[str]:
    if targets and _ALL_LINEAR not in targets:
        return list(dict.fromkeys(name for target in targets for name in _matching(model, target)))
    if not (layers := all_but_the_head(model)):
        template = (
            "{} adapts every Linear but the head, and this model has no other. "
            "Name the layers to adapt, such as its convolutions, with {}."
        )
        raise OptionError(Note(template, _LORA, _TARGETS))
    # peft's own shorthand also reaches the stacked weights of a mixture of experts.
    return _ALL_LINEAR if is_from_transformers(model) and model.can_generate() else list(layers)


def _matching(model: Any, target: str) -> list[str]:
    """A target is the end of a module's path, as in peft, or a glob."""
    if "'" in target or '"' in target:  # an item of a list that was pasted from Python
        target = target.strip("[]'\"")
    paths = [name for name, _ in model.named_modules() if name]
    if any(path == target or path.endswith(f".{target}") for path in paths):
        return [target]
    leaves = [path for path in paths if hasattr(model.get_submodule(path), "weight")]
    if found := [path for path in leaves if fnmatchcase(path, target) or fnmatchcase(path, f"*.{target}")]:
        return found
    known = list(dict.fromkeys(name.rpartition(".")[2] for name in linear_layers(model)))
    listed = f" Its Linear layers are named {', '.join(known[:20])}." if known else ""
    raise OptionError(
        Note("{}: the model has no layer named {!r}.{}", _TARGETS, target, nearest(target, known) or listed)
    )
