"""Reads what PyTorch's default exporter records about parameters and modules."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache

_SIGNATURE = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']*)'", re.MULTILINE)
_QUOTED = re.compile(r"'([^']*)'")


def signature_of(metadata: Mapping[str, str]) -> list[tuple[str, str, str]]:
    """The name in recorded calls, the kind and the path of each stored tensor that a graph's metadata lists."""
    return _SIGNATURE.findall(metadata.get("pkg.torch.export.ExportedProgram.graph_signature", ""))


def folded_from(metadata: Mapping[str, str]) -> list[str]:
    """The tensors that the optimiser computed this stored one from."""
    return _QUOTED.findall(metadata.get("pkg.onnxscript.optimizer.folded_from", ""))


@lru_cache(maxsize=4096)
def recorded_scope(modules: str) -> tuple[str, ...]:
    """`: Net/layer1: Sequential/layer1.0: Block` runs in layer1 and layer1.0."""
    return tuple(path for part in modules.split("/") if (path := part.partition(": ")[0]))
