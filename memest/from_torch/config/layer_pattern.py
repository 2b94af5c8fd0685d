"""Finds out whether a model's layers repeat, and makes the configs of shallow copies that have the same pattern."""

from __future__ import annotations

import copy
import re
from typing import Any, NamedTuple

from torch import nn

_MIN_SAVING = 2  # times fewer layers in the two copies together
_SETTINGS = (bool, int, float, str, type(None))
_OWN_NUMBER = re.compile(r"layer_(idx|id|index|num|number)")


class LayerPattern(NamedTuple):
    stack: str  # the path of the list of layers
    depths: tuple[int, int]  # of the two copies, which differ by one group of layers
    groups: int  # that the model has more than the second


def pattern_of(skeleton: Any) -> LayerPattern | None:
    """None unless all layers but the first few repeat in groups, in all that their modules and the config show."""
    depth = depth_of(skeleton.config)
    stacks = [(path, x) for path, x in skeleton.named_modules() if isinstance(x, nn.ModuleList) and len(x) == depth]
    if not depth or len(stacks) != 1:
        return None
    (path, layers), lists = stacks[0], _by_layer(skeleton.config).values()
    outlines = [(_outline(layer), [each[at] for each in lists]) for at, layer in enumerate(layers)]
    kinds = [outlines.index(each) for each in outlines]
    found = []
    for group in range(1, depth // (3 * _MIN_SAVING) + 1):
        odd = max((at + 1 for at in range(depth - group) if kinds[at] != kinds[at + group]), default=0)
        # The first layer and the last stand apart, since the job treats them otherwise.
        least = max(odd, 1) + group + 1
        fewer = least + (depth - least) % group
        if _MIN_SAVING * (2 * fewer + group) <= depth:
            found.append(LayerPattern(path, (fewer, fewer + group), (depth - fewer) // group - 1))
    return min(found, key=lambda each: sum(each.depths), default=None)


def starts_alike(shallow: Any, skeleton: Any, stack: str) -> bool:
    """Whether a shallow copy has the model's own first layers, and the same weights outside them."""

    def outside(model: Any) -> object:
        return [(name, each.shape) for name, each in model.named_parameters() if not name.startswith(f"{stack}.")]

    pairs = zip(shallow.get_submodule(stack), skeleton.get_submodule(stack))
    return outside(shallow) == outside(skeleton) and all(_outline(ours) == _outline(its) for ours, its in pairs)


def depth_of(config: Any) -> int | None:
    depth = getattr(config.get_text_config(decoder=True), "num_hidden_layers", None)
    return depth if isinstance(depth, int) and not config.is_encoder_decoder else None


def layers_of_each_type(config: Any) -> int:
    """How many of the first layers it takes to have one of each type that the config lists."""
    return max((values.index(each) + 1 for values in _by_layer(config).values() for each in values), default=1)


def with_depth(config: Any, depth: int) -> Any:
    """None if the config doesn't take another."""
    config = copy.deepcopy(config)
    text, by_layer = config.get_text_config(decoder=True), _by_layer(config)
    try:
        text.num_hidden_layers = depth
    except (AttributeError, NotImplementedError):  # some configs derive it from other fields
        return None
    vars(text).update({name: values[:depth] for name, values in by_layer.items()})
    return config


def _by_layer(config: Any) -> dict[str, list[Any]]:
    fields, depth = vars(config.get_text_config(decoder=True)), depth_of(config)
    return {name: each for name, each in fields.items() if isinstance(each, list) and len(each) == depth}


def _outline(layer: nn.Module) -> object:
    """Its modules' classes, shapes and settings, other than the layer's own number."""
    return [
        (
            path,
            type(module),
            [each.shape for each in (*module.parameters(recurse=False), *module.buffers(recurse=False))],
            {name: x for name, x in vars(module).items() if type(x) in _SETTINGS and not _OWN_NUMBER.fullmatch(name)},
        )
        for path, module in layer.named_modules()
    ]
