"""Layers as columns, in the manner of MatConvNet's vl_simplenn_display."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from memest.report.as_table import write_around
from memest.report.text import elide, elide_path, printable
from memest.report.view import View
from memest.result import Estimate, LayerMemory
from memest.units import format_size

_GROUPS = (
    ("layer", "type", "name"),
    ("support", "filt dim", "filt dilat", "num filts", "stride", "pad"),
    ("rf size", "rf offset", "rf stride"),
    ("data size", "data depth", "data num"),
    ("data mem", "param mem", "saved mem", "grad mem", "workspace"),
)
_LONGEST_NAME = 22
_MAX_COLOURS = 4
_NONE = "n/a"

Shape = tuple[int, ...]
Column = dict[str, str]  # row label -> cell


def write(view: View) -> str:
    result, totals = view.result, view.result.totals
    first = LayerMemory(
        ",".join(tensor.name for tensor in result.inputs), "input", result.inputs, activation=totals.inputs
    )
    view.has_short_names = any(len(name.full) > _LONGEST_NAME for name in view.row_names)
    names = [first.name, *(name.short if view.has_short_names else name.full for name in view.row_names)]
    rows, shapes = [first, *view.rows], _as_channels_first(result)
    columns = [_column(number, name, row, shapes) for number, (name, row) in enumerate(zip(names, rows))]
    blocks = [_block(page) for page in _pages(columns, view.width)]
    batch = f" (for batch size {result.batch})" if result.batch else ""
    sums = {
        "parameter memory": _size(totals.weights),
        "data memory": _size(totals.inputs + totals.activation) + batch,
    }
    blocks.append("\n".join(f"{label:>16}|{text}|" for label, text in sums.items()))
    return write_around(view, "\n\n".join(blocks) + "\n")


def _as_channels_first(result: Estimate) -> dict[Shape, Shape]:
    """For each shape that has its channels last: an image that is given so, or a convolution's map that is turned."""
    convolved = {row.outputs[0].shape for row in result.layers if row.outputs and "Conv" in row.type}
    turned = {(*shape[:1], *shape[2:], shape[1]) for shape in convolved if len(shape) > 3}
    images = {each.shape for each in result.inputs if len(each.shape) > 3}
    turned |= {shape for shape in images if shape[-1] <= _MAX_COLOURS < shape[1]}
    return {shape: (shape[0], shape[-1], *shape[1:-1]) for shape in turned - convolved}


def _column(number: int, name: str, layer: LayerMemory, channels_first: dict[Shape, Shape]) -> Column:
    column = {
        "layer": str(number),
        "type": elide(printable(layer.type), _LONGEST_NAME),
        "name": elide_path(printable(name), _LONGEST_NAME),
    }
    sizes = (layer.activation, layer.weights, layer.saved, layer.gradient, layer.workspace)
    column |= zip(_GROUPS[-1], map(_size, sizes))
    if layer.outputs:
        shape = channels_first.get(layer.outputs[0].shape, layer.outputs[0].shape)
        count, depth, *extent = (*shape, 1, 1)[: max(len(shape), 2)]
        column |= {"data size": _axes(extent or [1]), "data depth": str(depth), "data num": str(count)}
    if window := layer.window:
        column |= {
            "support": _axes(window.support),
            "filt dim": str(window.filter_depth or _NONE),
            "filt dilat": _axes(window.dilation if window.filters else ()),
            "num filts": str(window.filters or _NONE),
            "stride": _axes(window.stride),
            "pad": _axes(_by_axis(window.padding)),
            "rf size": _axes(window.field_size),
            "rf offset": _axes(window.field_offset),
            "rf stride": _axes(window.field_stride),
        }
    return column


def _by_axis(padding: Sequence[int]) -> list[int]:
    """MatConvNet's order: top, bottom, left, right."""
    return [side for pair in zip(padding, padding[len(padding) // 2 :]) for side in pair]


def _axes(values: Sequence[float]) -> str:
    """One figure where all the axes agree."""
    return "x".join(f"{round(value, 3):.12g}" for value in (values[:1] if len(set(values)) == 1 else values)) or _NONE


def _size(size: int) -> str:
    return format_size(size).replace(" ", "").replace(",", "") if size else "0B"


def _width(column: Column) -> int:
    return max(len(_NONE), *map(len, column.values()))


def _pages(columns: Sequence[Column], width: int) -> Iterator[list[Column]]:
    """As many columns as fit beside the labels, and always one."""
    labels = {label: label for group in _GROUPS for label in group}
    page, used = [labels], _width(labels) + 1
    for column in columns:
        if len(page) > 1 and used + _width(column) + 1 > width:
            yield page
            page, used = [labels], _width(labels) + 1
        page.append(column)
        used += _width(column) + 1
    yield page


def _block(page: Sequence[Column]) -> str:
    widths = [_width(column) for column in page]

    def line(label: str) -> str:
        return "".join(f"{column.get(label, _NONE):>{width}}|" for column, width in zip(page, widths))

    rule = "".join("-" * width + "|" for width in widths)
    return f"\n{rule}\n".join("\n".join(map(line, group)) for group in _GROUPS)
