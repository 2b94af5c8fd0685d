"""The layers and parameters that --freeze and --checkpoint name."""

from __future__ import annotations

from difflib import get_close_matches
from fnmatch import fnmatchcase

from memest.errors import OptionError
from memest.from_onnx.layers.network import Network


def frozen_parameters(network: Network, patterns: tuple[str, ...]) -> set[str]:
    """The parameters of the layers that match, and the parameters whose own name matches."""
    if not patterns:
        return set()
    by_name = {name for name in network.roles if any(fnmatchcase(name, glob) for glob in patterns)}
    return by_name | {name for layer in network.layers if layer.match(patterns) for name in layer.inputs}


def check_patterns(network: Network, flag: str, patterns: tuple[str, ...]) -> None:
    """Refuses a pattern that matches nothing, since the user would otherwise believe that it had an effect."""
    for pattern in patterns:
        named = flag == "--freeze" and any(fnmatchcase(name, pattern) for name in network.roles)
        if named or any(layer.match((pattern,)) for layer in network.layers):
            continue
        paths = list(dict.fromkeys(path for layer in network.layers for path in layer.paths()))
        endings = [path for path in paths if fnmatchcase(path, f"*.{pattern}")]
        nearest = (endings or get_close_matches(pattern, paths) or sorted(paths, key=lambda p: p.count(".")))[:5]
        raise OptionError(f"{flag} {pattern!r} matches no module. Paths look like: {', '.join(nearest)}.")
