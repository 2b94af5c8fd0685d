"""Puts Liger's kernels into the classes of a transformers model, and sizes what its kernels for experts would count."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import signature
from typing import Any

from memest.errors import OptionError
from memest.from_torch.libraries.namespaces import restored_namespaces
from memest.from_torch.libraries.requirements import require
from memest.notes import Note, Setting
from memest.patching.library import Library, Names
from memest.patching.patches import TracePatches

_PATCHES = "liger_kernel.transformers.monkey_patch"
_EXPERTS = "liger_kernel.ops.fused_moe"
LIGER = Library(
    "liger_kernel",
    "0.8",
    Names(_PATCHES, "MODEL_TYPE_TO_APPLY_LIGER_FN"),
    Names(_EXPERTS, "_moe_router_prefix_sum_kernel"),
    Names("liger_kernel.utils", "infer_device_arch.cache_clear"),
)

_FUSED_LOSS = "fused_linear_cross_entropy"


@contextmanager
def liger_kernels(skeleton: Any, which: str) -> Iterator[None]:
    """A model of this one's class has the kernels if it is built and run inside the block.

    "all" is Liger's own choice for the architecture. Raises OptionError if it has nothing for this model.
    """
    apply, setting = _function_for(skeleton.config.model_type, which), Setting("liger", which)
    none = {name: False for name, each in signature(apply).parameters.items() if isinstance(each.default, bool)}
    with _quiet():
        apply(**none)  # it imports the modules that it would change
    with restored_namespaces(_defines_models), _quiet():
        try:
            apply(**none | {_FUSED_LOSS: True} if which == "loss" and _FUSED_LOSS in none else {})
        except NotImplementedError as error:
            raise OptionError(Note("{}: {} Use {}.", setting, error, Setting("liger", "all"))) from error
        if which == "loss" and not type(skeleton).forward.__module__.startswith("liger_kernel."):
            problem = "{} fuses the loss over a vocabulary, and Liger has none for a {}. Use {} for its other kernels."
            raise OptionError(Note(problem, setting, type(skeleton).__name__, Setting("liger", "all")))
        try:
            yield
        finally:
            require("liger_kernel.utils", setting).infer_device_arch.cache_clear()  # the next card may be another


def check_liger(skeleton: Any, which: str) -> None:
    """Raises the error that a trace would, and imports Liger before a trace can show it a GPU that isn't there."""
    with liger_kernels(skeleton, which):
        pass


def bound_tiles_of_experts(patches: TracePatches) -> None:
    """Liger reads back how many tiles of tokens the experts have. A release without that kernel needs no bound."""

    def patch(module: Any) -> None:
        if kernel := getattr(module, "_moe_router_prefix_sum_kernel", None):
            patches.wrap(kernel, "run", _count_tiles)

    LIGER.when_imported(patches, _EXPERTS, patch)


def _count_tiles(run: Callable[..., Any], counts: Any, starts: Any, offsets: Any, **sizes: Any) -> Any:
    """At most, each expert has one tile that is not full."""
    compiled = run(counts, starts, offsets, **sizes)
    offsets.fill_(sizes["TK"] // sizes["BLOCK_M_TOKEN"] + sizes["E"])
    return compiled


def _defines_models(module: str) -> bool:
    return module.startswith("transformers.models.") and ".modeling_" in module


@contextmanager
def _quiet() -> Iterator[None]:
    """It warns of each optional backend that is not installed, such as the one for Ascend's processors."""
    logger = logging.getLogger("liger_kernel")
    before = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(before)


def _function_for(model_type: str, which: str) -> Callable[..., None]:
    patches = require(_PATCHES, Setting("liger"))
    LIGER.check(_PATCHES, "liger_kernel.utils")
    functions: dict[str, Callable[..., None]] = patches.MODEL_TYPE_TO_APPLY_LIGER_FN
    if model_type not in functions:
        problem = "Liger has no kernels for the model type {}, so leave out {}. It has them for {}."
        raise OptionError(Note(problem, model_type, Setting("liger", which), ", ".join(sorted(functions))))
    return functions[model_type]
