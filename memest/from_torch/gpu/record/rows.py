"""The rows of a trace: one for each call of a leaf module, and one for each operator between such calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from memest.from_torch.gpu.record.windows import Geometry, windows_of
from memest.result import LayerMemory, TensorInfo
from memest.timeline.events import Buffer

UNUSED = "(unused weights)"


@dataclass(slots=True, eq=False)
class Row:
    """One row's bytes, as they are counted up."""

    key: tuple[int, str]  # equal for the same place in different calls of one top-level module
    name: str
    type: str
    module: str
    position: int  # among the events, when it started
    outputs: tuple[tuple[tuple[int, ...], str], ...] = ()  # shapes and dtypes
    activation: int = 0
    saved: int = 0
    output_gradient: int = 0
    workspace: int = 0
    weights: dict[Buffer, bool] = field(default_factory=dict)  # those that it reads, and whether they are trained
    sources: set[tuple[int, str] | int] = field(default_factory=set)  # the rows that it reads, or an input's rank
    ran_backward: bool = False
    geometry: Geometry | None = None


def layer_rows(rows: Sequence[Row], weights_alive: set[Buffer]) -> list[LayerMemory]:
    """A weight counts in the first row that reads it. Those that no row reads get a last row of their own."""
    unclaimed, layers = set(weights_alive), []
    for row, window in zip(rows, windows_of(rows)):
        claimed = [buffer for buffer in row.weights if buffer in unclaimed]
        unclaimed.difference_update(claimed)
        trained = sum(buffer.size for buffer in claimed if row.weights[buffer])
        layers.append(
            LayerMemory(
                row.name,
                row.type,
                tuple(TensorInfo(row.name, shape, dtype) for shape, dtype in row.outputs),
                activation=row.activation,
                saved=row.saved,
                weights=sum(buffer.size for buffer in claimed),
                gradient=row.output_gradient + trained if row.ran_backward else 0,
                workspace=row.workspace,
                module=row.module,
                window=window,
            )
        )
    if unused := sum(buffer.size for buffer in unclaimed):
        layers.append(LayerMemory(UNUSED, "Weights", (), weights=unused))
    return layers
