"""Chooses the modules to checkpoint or to freeze, and names them with glob patterns."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from glob import escape
from itertools import accumulate

from memest.result import LayerMemory

_FEWEST_LAYERS = 3  # a shorter block keeps its input in place of what it saved, which gains nothing
_NUMBER = re.compile(r"\d+")


def _paths(module: str) -> list[str]:
    return list(accumulate(module.split("."), "{}.{}".format)) if module else []


def repeated_blocks(rows: Sequence[LayerMemory], most: int) -> list[str]:
    """Families of numbered modules, those that free most first. One block at a time is recomputed."""
    saved: dict[str, Counter[str]] = defaultdict(Counter)
    layers: Counter[str] = Counter()
    outputs: dict[str, dict[str, int]] = defaultdict(dict)
    for row in rows:
        for path in _paths(row.module):
            if path[-1].isdigit():
                family = _NUMBER.sub("*", escape(path))
                saved[family][path] += row.saved
                layers[family] += 1
                outputs[family][path] = row.activation or outputs[family].get(path, 0)
    gains = {
        family: blocks.total() - max(blocks.values()) - sum(outputs[family].values())
        for family, blocks in saved.items()
        if len(blocks) > 1 and layers[family] >= _FEWEST_LAYERS * len(blocks)
    }
    return sorted((family for family in gains if gains[family] > 0), key=lambda family: -gains[family])[:most]


def early_modules(rows: Sequence[LayerMemory]) -> list[str]:
    """The outermost modules that make up the first half of what is saved for backward."""
    totals = list(accumulate(row.saved for row in rows))
    half = next(index for index, total in enumerate(totals) if 2 * total >= totals[-1])
    # The cut goes back to where a block starts: the outermost module that holds only a small part of the network.
    sizes = Counter(path for row in rows for path in _paths(row.module))
    block = next((path for path in _paths(rows[half].module) if sizes[path] <= len(rows) / 3), None)
    cut = next((index for index, row in enumerate(rows) if block in _paths(row.module)), half)
    later = {path for row in rows[cut:] for path in _paths(row.module)}
    owners = (next((p for p in _paths(row.module) if p not in later), None) for row in rows[:cut] if row.weights)
    digits: dict[str, str] = defaultdict(str)
    for path in dict.fromkeys(filter(None, owners)):
        stem = path[:-1] if path[-1].isdigit() else path
        digits[stem] += path[len(stem) :]
    return [escape(stem) + (f"[{ends}]" if len(ends) > 1 else ends) for stem, ends in digits.items()]
