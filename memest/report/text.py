"""Names from a model file, made safe and short enough to print."""

from __future__ import annotations

from collections.abc import Sequence

from memest.result import LayerMemory, TensorInfo


def printable(text: str) -> str:
    """Spells out control, bidirectional and other invisible characters as escapes, so that none takes effect."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def elide(text: str, width: int, *, keep_end: bool = False) -> str:
    if len(text) <= width:
        return text
    return "…" + text[1 - width :] if keep_end else text[: width - 1] + "…"


def display_name(layer: LayerMemory) -> str:
    """The torch.export exporter only numbers its nodes, as in node_linear_210; their modules say more."""
    return layer.module if layer.module and layer.name.startswith("node_") else layer.name


def short_name(layer: LayerMemory) -> str:
    """A name like /features/features.0/Conv only repeats the module's path and the type."""
    return layer.module if layer.module and layer.name.startswith("/") else display_name(layer)


def share_text(part: int, whole: int) -> str:
    return f"{part / whole:.0%}" if part * 200 > whole else "<1%"


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def output_text(outputs: Sequence[TensorInfo]) -> str:
    """The first output's shape, and how many more there are."""
    if not outputs:
        return ""
    return shape_text(outputs[0].shape) + (f" +{len(outputs) - 1}" if len(outputs) > 1 else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
