"""Freezes and checkpoints parts of a model, and chooses its attention."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from memest.errors import OptionError
from memest.from_torch.libraries.diffusers import has_diffusers_checkpointing
from memest.notes import Note, Setting, deciding
from memest.timeline.step import unmatched_pattern

NEVER_CALLED = (nn.ModuleList, nn.ModuleDict)

_AUTO = Setting("checkpoint", "auto")
_MIN_SHARE_IN_BLOCKS = 0.8  # of a stage's weights


def freeze(model: nn.Module, patterns: tuple[str, ...]) -> None:
    parts: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
    parts |= model.named_parameters(remove_duplicate=False)
    for path in matching(parts, patterns, "freeze"):
        parts[path].requires_grad_(False)


def add_checkpoints(model: nn.Module, patterns: tuple[str, ...]) -> list[Note]:
    """Returns what `auto` chose, if it is among the patterns."""
    modules = dict(model.named_modules())
    paths = matching(modules, [each for each in patterns if each != "auto"], "checkpoint")
    if "auto" not in patterns:
        _checkpoint(modules, paths)
        return []
    if note := checkpoint_automatically(model, paths):
        return [note]
    example = Setting("checkpoint", next((path for path in modules if path), "encoder"))
    raise OptionError(
        Note("{} finds no repeated blocks in this model. Name the modules instead, as in {}.", _AUTO, example)
    )


def checkpoint_automatically(model: nn.Module, also: Sequence[str] = ()) -> Note | None:
    """Uses the model's own switch, or else its repeated blocks, and says which. None if it has neither."""
    modules = dict(model.named_modules())
    if _use_own_checkpointing(model):
        _checkpoint(modules, also)
        return deciding(Note("{} turns on the model's own gradient checkpointing.", _AUTO), "activations")
    if not (blocks := repeated_blocks(modules)):
        return None
    _checkpoint(modules, [*also, *blocks])
    return deciding(
        Note("{} recomputes {} repeated blocks, from {} to {}.", _AUTO, len(blocks), blocks[0], blocks[-1]),
        "activations",
    )


def set_attention(model: nn.Module, attention: str) -> None:
    """Libraries have their own switch between the fused kernel and attention that is spelled out."""
    for module in model.modules():
        if isinstance(getattr(module, "fused_attn", None), bool):
            module.fused_attn = attention == "fused"  # type: ignore[assignment]
        elif callable(choose := getattr(module, "set_attn_implementation", None)):
            try:
                choose("sdpa" if attention == "fused" else "eager")
            except ValueError:
                name, setting = type(module).__name__, Setting("attention", attention)
                raise OptionError(Note("{}: {} has no {} attention.", setting, name, attention)) from None


def _checkpoint(modules: dict[str, nn.Module], paths: Iterable[str]) -> None:
    for path in outermost(paths):
        for module in _callable_parts(modules[path]):
            module.forward = partial(_checkpointed, module.forward)


def _checkpointed(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def matching(known: Iterable[str], patterns: Iterable[str], option: str) -> list[str]:
    """The paths that the option's patterns take. Each must take one."""
    paths, found = [path for path in known if path], []
    for pattern in patterns:
        if not (taken := [path for path in paths if fnmatchcase(path, pattern)]):
            raise unmatched_pattern(option, pattern, paths)
        found += taken
    return found


def outermost(paths: Iterable[str]) -> list[str]:
    chosen = dict.fromkeys(paths)
    return [path for path in chosen if not any(outer in chosen for outer in _ancestors(path))]


def _ancestors(path: str) -> Iterator[str]:
    while path := path.rpartition(".")[0]:
        yield path


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, NEVER_CALLED):
        for child in module.children():
            yield from _callable_parts(child)
    else:
        yield module


def _use_own_checkpointing(module: Any) -> bool:
    """The switches of transformers, diffusers and timm, on the outermost modules that have one."""
    try:
        if getattr(module, "supports_gradient_checkpointing", False):
            module.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        elif has_diffusers_checkpointing(module):
            module.enable_gradient_checkpointing()
        elif hasattr(module, "set_grad_checkpointing"):
            module.set_grad_checkpointing(True)
        else:
            return sum(map(_use_own_checkpointing, module.children())) > 0
    except AssertionError:  # timm's way to say that a model has none
        return False
    return True


def repeated_blocks(modules: dict[str, nn.Module]) -> list[str]:
    """The members of containers that share a class. Where stages hold blocks, the blocks are taken."""
    by_class: dict[type, list[str]] = defaultdict(list)
    for path, module in modules.items():
        parent = modules.get(path.rpartition(".")[0])
        if path and isinstance(parent, (nn.Sequential, *NEVER_CALLED)) and next(module.children(), None) is not None:
            by_class[type(module)].append(path)
    families = [paths for each in by_class.values() if len(paths := outermost(each)) > 1]
    if not families:
        return []

    def weights(paths: list[str]) -> int:
        return sum(parameter.numel() for path in paths for parameter in modules[path].parameters())

    def holds_blocks(paths: list[str]) -> bool:
        inside = [path for other in families if other is not paths for path in other if {*_ancestors(path)} & {*paths}]
        is_plain_stage = all(modules[path].__class__ is nn.Sequential or "stage" in path.lower() for path in paths)
        return is_plain_stage and weights(outermost(inside)) >= _MIN_SHARE_IN_BLOCKS * weights(paths) > 0

    chosen = {path for paths in families if not holds_blocks(paths) for path in paths}
    return outermost(path for path in modules if path in (chosen or families[0]))
