"""What --freeze, --checkpoint and --attention do to a model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from memest.errors import OptionError

_LISTS = (nn.ModuleList, nn.ModuleDict)  # they are never called
_NEARLY_ALL = 0.8


def freeze(model: nn.Module, patterns: tuple[str, ...]) -> None:
    parts: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
    parts |= model.named_parameters(remove_duplicate=False)
    for path in _matching(parts, patterns, "--freeze"):
        parts[path].requires_grad_(False)


def add_checkpoints(model: nn.Module, patterns: tuple[str, ...]) -> str | None:
    """Returns a sentence that says what `auto` chose."""
    modules, note = dict(model.named_modules()), None
    paths = _matching(modules, [each for each in patterns if each != "auto"], "--checkpoint")
    if "auto" in patterns and _use_own_checkpointing(model):
        note = "--checkpoint auto turns on the model's own gradient checkpointing."
    elif "auto" in patterns:
        if not (blocks := repeated_blocks(modules)):
            raise OptionError(
                "--checkpoint auto finds no repeated blocks in this model. Name the modules instead, as in "
                f"--checkpoint {next((path for path in modules if path), 'encoder')!r}."
            )
        note = f"--checkpoint auto recomputes {len(blocks)} repeated blocks, from {blocks[0]} to {blocks[-1]}."
        paths += blocks
    for path in _outermost(paths):
        for module in _callable_parts(modules[path]):
            module.forward = partial(_checkpointed, module.forward)
    return note


def set_attention(model: nn.Module, attention: str) -> None:
    """Libraries have their own switch between the fused kernel and attention that is spelled out."""
    for module in model.modules():
        if isinstance(getattr(module, "fused_attn", None), bool):
            module.fused_attn = attention == "fused"  # type: ignore[assignment]
        elif callable(choose := getattr(module, "set_attn_implementation", None)):
            try:
                choose("sdpa" if attention == "fused" else "eager")
            except ValueError:
                raise OptionError(f"--attention fused: {type(module).__name__} has no fused attention.") from None


def _checkpointed(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def _matching(known: Iterable[str], patterns: Iterable[str], flag: str) -> list[str]:
    """A pattern that takes nothing would pass for a saving that isn't there, so it is refused."""
    paths, found = [path for path in known if path], []
    for pattern in patterns:
        if not (taken := [path for path in paths if fnmatchcase(path, pattern)]):
            endings = [path for path in paths if fnmatchcase(path, f"*.{pattern}")]
            nearest = (endings or get_close_matches(pattern, paths) or sorted(paths, key=lambda p: p.count(".")))[:5]
            raise OptionError(f"{flag} {pattern!r} matches no module. Paths look like: {', '.join(nearest)}.")
        found += taken
    return found


def _outermost(paths: Iterable[str]) -> list[str]:
    chosen = dict.fromkeys(paths)
    return [path for path in chosen if not any(outer in chosen for outer in _ancestors(path))]


def _ancestors(path: str) -> Iterator[str]:
    while path := path.rpartition(".")[0]:
        yield path


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, _LISTS):
        for child in module.children():
            yield from _callable_parts(child)
    else:
        yield module


def _use_own_checkpointing(module: Any) -> bool:
    """The switches of transformers, diffusers and timm, on the outermost modules that have one."""
    try:
        if getattr(module, "supports_gradient_checkpointing", False):
            module.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        elif getattr(module, "_supports_gradient_checkpointing", False):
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
        if path and isinstance(parent, (nn.Sequential, *_LISTS)) and next(module.children(), None) is not None:
            by_class[type(module)].append(path)
    families = [paths for each in by_class.values() if len(paths := _outermost(each)) > 1]
    if not families:
        return []

    def weights(paths: list[str]) -> int:
        return sum(parameter.numel() for path in paths for parameter in modules[path].parameters())

    def holds_blocks(paths: list[str]) -> bool:
        inside = [path for other in families if other is not paths for path in other if {*_ancestors(path)} & {*paths}]
        is_plain_stage = all(modules[path].__class__ is nn.Sequential or "stage" in path.lower() for path in paths)
        return is_plain_stage and weights(_outermost(inside)) >= _NEARLY_ALL * weights(paths) > 0

    chosen = {path for paths in families if not holds_blocks(paths) for path in paths}
    return _outermost(path for path in modules if path in (chosen or families[0]))
