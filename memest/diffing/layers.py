"""Which layers changed. Names that differ only in their numbers share a row, and a mere renaming has none."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from memest.diffing.findings import Change, ranked
from memest.diffing.reports import Report
from memest.report.names import names_of

_NUMBER = re.compile(r"(\d+)")
_COUNTER = re.compile(r"[_#]\d+$")  # of a module's later calls, or of an exporter's nodes
_FOLDED = re.compile(r"[\d,]+ layers")  # the type of a row that --depth made


class _Layer(NamedTuple):
    name: str
    type: str
    shapes: tuple[tuple[int, ...], ...]
    held: int  # its weights, and what it saves for backward
    passing: int  # its output, in a step that saves nothing

    @property
    def family(self) -> tuple[str, str]:
        return _NUMBER.sub("*", _COUNTER.sub("", self.name)), self.type

    @property
    def content(self) -> Hashable:
        return self[1:]


def layer_changes(before: Report, after: Report) -> tuple[tuple[Change, ...], str]:
    """Returns the changes, or else why there are none to give."""
    if before.lacks_layers or after.lacks_layers or _depth(before) != _depth(after):
        return (), "The layers are not compared, because a report has only the largest, or has them folded."
    if before.peak_step != after.peak_step and before.peak_step and after.peak_step:
        return (), "The layers are not compared, because each report has those of another kind of step."
    old, new = all_old, all_new = _layers(before), _layers(after)
    for key in (lambda layer: (layer.family, layer.content), lambda layer: layer.content):  # renumbered, then renamed
        old, new = _without_pairs(old, new, key)
    families: dict[tuple[str, str], tuple[list[_Layer], list[_Layer]]] = defaultdict(lambda: ([], []))
    for side, layers in enumerate((old, new)):
        for layer in layers:
            families[layer.family][side].append(layer)
    return ranked(_change(was, now, all_new if now else all_old) for was, now in families.values()), ""


def _depth(report: Report) -> int:
    return max((row.name.count(".") + 1 for row in report.layers if _FOLDED.fullmatch(row.type)), default=0)


def _layers(report: Report) -> list[_Layer]:
    saves = any(row.saved for row in report.layers)
    return [
        _Layer(
            name.short,
            "" if _FOLDED.fullmatch(row.type) else row.type,
            tuple(output.shape for output in row.outputs),
            row.weights + row.saved,
            0 if saves else row.activation,
        )
        for row, name in zip(report.layers, names_of(report.layers))
    ]


def _without_pairs(
    old: Sequence[_Layer], new: Sequence[_Layer], key: Callable[[_Layer], Hashable]
) -> tuple[list[_Layer], list[_Layer]]:
    """Takes out as many from each side as have an equal key on the other. Those that kept their name go first."""
    unchanged, pairs = set(old) & set(new), Counter(map(key, old)) & Counter(map(key, new))

    def rest(layers: Sequence[_Layer]) -> list[_Layer]:
        seen, kept = Counter[Hashable](), []
        for layer in sorted(layers, key=lambda layer: layer not in unchanged):
            seen[key(layer)] += 1
            kept += [layer] * (seen[key(layer)] > pairs[key(layer)])
        return kept

    return rest(old), rest(new)


def _change(old: Sequence[_Layer], new: Sequence[_Layer], model: Sequence[_Layer]) -> Change:
    shown = named = new or old
    if not (old and new):  # of several equal layers, nothing tells which one was added or removed
        contents = {layer.content for layer in shown}
        named = [layer for layer in model if layer.content in contents and layer.family == shown[0].family]
    count, kind = max(len(old), len(new)), shown[0].type or "module"
    what = f"{count:,} x {kind}" if count > 1 else kind
    fate = ", new" if not old else ", removed" if not new else ""
    return Change(_pattern([layer.name for layer in named]), _size(old), _size(new), what + fate)


def _size(layers: Sequence[_Layer]) -> int:
    """Outputs that nothing saves are not alive together, so only the largest counts."""
    return sum(layer.held for layer in layers) + max((layer.passing for layer in layers), default=0)


def _pattern(names: Sequence[str]) -> str:
    """The names of one family, with a star for each number in which they differ."""
    if len(names) == 1:
        return names[0]
    pieces = zip(*(_NUMBER.split(_COUNTER.sub("", name)) for name in names))
    return "".join(piece[0] if len(set(piece)) == 1 else "*" for piece in pieces)
