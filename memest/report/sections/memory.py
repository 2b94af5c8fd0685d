"""Where the memory goes: the layers, the peak, and what is alive at the peak."""

from __future__ import annotations

from collections.abc import Sequence

from memest.report.document import Section, Table
from memest.report.names import Name
from memest.report.text import counted, elide_path, mib_writer, output_text, share_text
from memest.report.view import COLUMNS, Branch, View
from memest.result import BenchmarkSearch, Estimate, LayerMemory, OutOfMemory, Peak
from memest.units import format_size

COLUMN_MEANINGS = {
    "activation": "new memory for the layer's outputs, which is none for a view or an in-place operator",
    "saved": "the tensors that the layer keeps for the backward pass",
    "weights": "its parameters and buffers",
    "gradient": "the gradients of its trained weights and of its outputs",
    "workspace": "the largest scratch buffer that its kernels take while they run",
}
KIND_MEANINGS = {
    "weights": "parameters and buffers",
    "optimizer": "the optimizer's state, and the temporaries of its step",
    "inputs": "the batch and its labels",
    "activations": "tensors that the forward pass and the loss made",
    "gradients": "of the weights, and those passed back between layers",
    "workspace": "scratch buffers of kernels, such as cuDNN's and cuBLAS's",
}
SUMS_NOTE = (
    "The columns don't add up to the peak, because their tensors are not all alive at once. "
    "The workspace total is the largest one, not the sum: only one is alive at a time."
)
_ON_A_LARGER_CARD = "These figures include a cache that only a larger card allows. The need is less."
_LEAST_FOR_A_NAME = 32  # characters; in fewer, one folded row can't be told from the next
LONGEST_NAME = 70  # in a sentence
_FIGURE_MEANINGS = {
    "torch": ("tensors, as in PyTorch's max_memory_allocated", "with the allocator's cache, as in max_memory_reserved"),
    "onnxruntime": ("in use in ONNX Runtime's arena", "held by the arena"),
    "keep-all": ("tensors", "held by the framework"),
}
_PHASES = {
    "setup": "set-up",
    "forward": "the forward pass",
    "loss": "the loss",
    "backward": "the backward pass",
    "optimizer": "the optimizer step",
}


def phase_text(phase: str) -> str:
    return _PHASES.get(phase, phase)


def place_text(view: View, peak: Peak | OutOfMemory | BenchmarkSearch) -> str:
    """Such as "in the backward pass of layer1.0.conv1 (Conv), at train.py:42"."""
    result, place = view.result, f"in {phase_text(peak.phase)}"
    if peak.layer not in ("", "loss", peak.phase):
        index = result.peak.layer_index if peak is result.peak else view.index_of(peak.layer)
        place += f"{' of' if peak.phase in ('forward', 'backward') else ', at'} {_layer_text(view, index, peak.layer)}"
    elif peak.phase == "backward" and not result.runs_own_loop:
        place += " of the loss"
    return f"{place}, at {peak.source}" if isinstance(peak, Peak) and peak.source else place


def _layer_text(view: View, index: int, name: str) -> str:
    if not 0 <= index < len(view.layer_names):
        return elide_path(name, LONGEST_NAME)
    name, kind = elide_path(view.name_in_table(index), LONGEST_NAME), view.result.layers[index].type
    named = f"layer {name}" if name[:1].isdigit() else name  # a Sequential only numbers its modules
    return named if kind.lower() in name.lower() else f"{named} ({kind})"


def layers(view: View) -> Section:
    if not view.rows:
        return Section()
    table = _layer_table(view, view.rows, view.row_names, view.peak_row)
    meanings = "A layer's activation is the new memory for its outputs, and saved is what it keeps for backward."
    return Section(layers_title(view), table=table, notes=[f"{meanings} {SUMS_NOTE}{left_out_text(view)}"])


def folded_layers(view: View, rows: Sequence[Branch]) -> Section:
    peak = next((place for place, row in enumerate(rows) if row.members == [view.result.peak.layer_index]), -1)
    table = _layer_table(view, [each.row for each in rows], [each.name for each in rows], peak)
    if len(rows) == len(view.rows):
        return Section(layers_title(view), table=table)
    longest = max(len(row[0]) for row in table.rows)
    for spared, for_names in (("output", longest), ("type", min(longest, _LEAST_FOR_A_NAME))):
        _, *others = zip(table.headers, *table.rows, table.total)
        if 2 + for_names + sum(max(map(len, cells)) + 1 for cells in others) > view.width:
            table = table.with_columns([header != spared for header in table.headers])
    return Section(f"{layers_title(view)}; a folded row gives its sum", table=table)


def _layer_table(view: View, layers: Sequence[LayerMemory], names: Sequence[Name], peak_row: int) -> Table:
    totals = [getattr(view.result.totals, column) for column in COLUMNS]
    mib = mib_writer(max(totals))
    rows = [
        [name.full, row.type, output_text(row.outputs), *(mib(getattr(row, column)) for column in COLUMNS)]
        for name, row in zip(names, layers)
    ]
    headers, total = ("layer", "type", "output", *COLUMNS), ["total", "", "", *map(mib, totals)]
    return Table(headers, rows, "lllrrrrr", total=total, marked=peak_row, short_names=[name.short for name in names])


def layers_title(view: View) -> str:
    if view.result.has_stage_peaks:
        return "Layers of the stage that holds the peak, in MiB"
    return "Layers of the step that holds the peak, in MiB" if view.result.runs_own_loop else "Layers, in MiB"


def left_out_text(view: View) -> str:
    return f" The totals include the {counted(view.hidden, 'smaller row')} not shown." if view.hidden else ""


def figures(result: Estimate) -> list[tuple[str, int, str]]:
    """The main figures, each with its name and meaning."""
    allocated, reserved = _FIGURE_MEANINGS[result.step.runtime]
    always = [
        ("allocated", result.peak.allocated, allocated),
        ("reserved", result.peak.reserved, reserved),
        ("process", result.peak.process, "with the CUDA context too, as nvidia-smi shows it"),
    ]
    has_state = result.peak.breakdown.get("optimizer", 0) >= result.totals.optimizer
    where_they_apply = [
        ("per batch element", result.per_sample, "what one more sample adds to allocated"),
        ("optimizer state", result.totals.optimizer, "part of allocated" if has_state else "not all alive at the peak"),
        ("key/value cache", result.totals.kv_cache, "the attention keys and values, part of allocated"),
    ]
    return always + [row for row in where_they_apply if row[1]]


def peak(view: View) -> Section:
    result = view.result
    table = Table((), [(name, format_size(size), meaning) for name, size, meaning in figures(result)], "lrl")
    return Section("Peak" if result.settings.get("devices", 1) == 1 else "Peak on each GPU", table=table)


def explained_peak(view: View) -> Section:
    """For a report that may leave out the parts of the need. The answer explains a figure that this card can show."""
    section, verdict = peak(view), view.result.verdict
    if verdict and not verdict.reason and view.result.peak.process > max(verdict.memory, verdict.needed):
        section.notes.append(_ON_A_LARGER_CARD)
    return section


def stages(result: Estimate) -> Section:
    rows = [(each.name, format_size(each.allocated), "shown here" * each.is_shown) for each in result.stages]
    return Section("The peak of allocated on each rank of the pipeline", table=Table((), rows, "lrl") if rows else None)


def host(result: Estimate) -> Section:
    if not (ram := result.host):
        return Section()
    rows = [
        ("tensors", ram.tensors, "the weights, gradients and optimizer state of one process, at their peak"),
        ("pinned", ram.pinned, "the page-locked part of that"),
        ("per process", ram.per_process, "with Python and the libraries, but without the data set"),
        ("per machine", ram.per_machine, f"for {counted(ram.processes, 'rank')}"),
    ]
    return Section("Host memory", table=Table((), [(name, format_size(size), x) for name, size, x in rows], "lrl"))


def alive(result: Estimate) -> list[tuple[str, int]]:
    return sorted(((kind, size) for kind, size in result.peak.breakdown.items() if size), key=lambda item: -item[1])


def breakdown(view: View) -> Section:
    whole = view.result.peak.allocated
    rows = [(kind, format_size(size), share_text(size, whole)) for kind, size in alive(view.result)]
    return Section("Alive at the peak", table=Table((), rows, "lrr") if rows else None)


def breakdown_in_words(view: View) -> Section:
    sizes = ", ".join(f"{kind} {format_size(size)}" for kind, size in alive(view.result))
    return Section(lead=[f"Alive at the peak: {sizes}."] if sizes else [])
