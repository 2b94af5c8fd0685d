"""Words what shape inference assumed, and what it could not count."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from memest.from_onnx.graph import Declared, Shape
from memest.from_onnx.reading.facts import text
from memest.from_onnx.shapes.batch_axes import BatchAxes
from memest.from_onnx.shapes.walk_state import WalkState
from memest.notes import BATCH, N, Note, Setting, Text, deciding

_MOST_NAMED = 3


def assumptions_of(walk: WalkState, state_batch: int | None) -> Iterator[Text]:
    yield from walk.assumptions
    if walk.follows_batch:
        yield deciding(
            f"The file is fixed at batch {walk.batch}, so its shapes are scaled along the batch axis. "
            "Export with a dynamic batch to be sure.",
            *BATCH,
        )
    if state_batch:
        yield deciding(
            f"The file holds its recurrent state at batch {state_batch}. The state is assumed to follow the batch.",
            "inputs",
        )
    if walk.bounded:
        yield upper_bounds(walk)


def upper_bounds(walk: WalkState) -> Note:
    names = list(walk.bounded)
    dims = Setting("dims", dict.fromkeys(names[:_MOST_NAMED], N))
    more = f", and {len(names) - _MOST_NAMED} more in the same way" if len(names) > _MOST_NAMED else ""
    return deciding(
        Note("Some sizes depend on the data, and are counted at their upper bound. Set them with {}{}.", dims, more),
        "activations",
    )


def unknown_operators(walk: WalkState) -> list[Text]:
    return [
        f"Unknown operator {op}: only its outputs are counted. `memest verify` measures the rest."
        for op in walk.unknown
    ]


def refused_by_onnxruntime(inputs: Sequence[Declared], shapes: Mapping[str, Shape], axes: BatchAxes) -> list[Text]:
    """ONNX Runtime checks each input against the sizes that the file declares."""
    for each in inputs:
        shape = shapes[each.name]
        if any(shape[axis] for axis in each.zeros):
            return [
                f"The file declares a size of 0 for the input '{each.name}', so ONNX Runtime will refuse any other. "
                "Name that axis with onnx.tools.update_model_dims. The estimate is for the file after that change."
            ]
        if changed := [at for at, dim in enumerate(each.dims or ()) if isinstance(dim, int) and dim != shape[at]]:
            what = "batch" if changed == [axes[each.name]] else "size"
            return [
                f"The file fixes the input '{each.name}' at {text(each.dims or ())}, so ONNX Runtime will refuse "
                f"{text(shape)}. The estimate is for a new export that takes this {what}."
            ]
    return []
