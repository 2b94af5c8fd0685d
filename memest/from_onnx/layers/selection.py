"""The layers and parameters that --freeze and --checkpoint name."""

from __future__ import annotations

from fnmatch import fnmatchcase

from memest.from_onnx.layers.network import Network
from memest.timeline.step import unmatched_pattern


def frozen_parameters(network: Network, patterns: tuple[str, ...]) -> set[str]:
    """The parameters of the layers that match, and the parameters whose own name matches."""
    if not patterns:
        return set()
    by_name = {name for name in network.roles if any(fnmatchcase(name, glob) for glob in patterns)}
    return by_name | {name for layer in network.layers if layer.match(patterns) for name in layer.inputs}


def check_patterns(network: Network, option: str, patterns: tuple[str, ...]) -> None:
    """Refuses a pattern that matches nothing, since the user would otherwise believe that it had an effect."""
    for pattern in patterns:
        named = option == "freeze" and any(fnmatchcase(name, pattern) for name in network.roles)
        if named or any(layer.match((pattern,)) for layer in network.layers):
            continue
        paths = list(dict.fromkeys(path for layer in network.layers for path in layer.paths()))
        raise unmatched_pattern(option, pattern, paths)
