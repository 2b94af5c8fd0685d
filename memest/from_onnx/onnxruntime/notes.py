"""Words what an estimate for ONNX Runtime assumed, and what it could not count."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from memest.from_onnx.graph import Graph
from memest.from_onnx.onnxruntime.placement import kernel_table, support
from memest.from_onnx.onnxruntime.scratch import has_unknown_scratch
from memest.from_onnx.onnxruntime.session_graph import Operation, SessionGraph
from memest.hardware.gpu import Gpu
from memest.notes import Note, Setting, Text, deciding
from memest.units import format_size

MOST_ELEMENTS = 2**31 - 1  # many CUDA kernels index with 32 bits (CUDA_LONG)
NOTICEABLE = 1 << 20  # a node on the CPU whose tensors are smaller is shape arithmetic or the like
NOTICEABLE_SPREAD = 0.02


def assumptions(graph: Graph, order: Sequence[Operation], gpu: Gpu) -> list[Text]:
    version = kernel_table()["onnxruntime"]
    notes: list[Text] = [
        deciding(
            f"The job is three runs of ONNX Runtime {version} with default options and no I/O binding.",
            "inputs",
            "gaps",
        )
    ]
    if not gpu.is_measured:
        notes.append(
            deciding(
                f"ONNX Runtime's workspaces and context were measured on an H100. The {gpu.name} may differ.",
                "workspace",
                "context",
            )
        )
    if graph.kv_cache:
        notes.append(
            deciding(
                "The past and the present keys and values are both on the GPU during a run. Binding them to one "
                "buffer, as onnxruntime-genai does, saves the memory of the past.",
                "inputs",
            )
        )
    if flow := _counted(each for each in order if each.bodies):
        notes.append(
            deciding(
                f"For {flow}, the peak of one pass through the body is counted as the node's workspace.", "workspace"
            )
        )
    if any(operation.op == "DequantizeLinear" and operation.on_gpu for operation in order):
        notes.append(
            deciding(
                "The CUDA provider doesn't fuse DequantizeLinear, so each makes a full-size copy in every run.",
                layer_types=("DequantizeLinear",),
            )
        )
    return notes


def spread(least: int, most: int) -> list[Text]:
    if most <= least * (1 + NOTICEABLE_SPREAD):
        return []
    varies = (
        "ONNX Runtime loads the weights in another order each time it starts, which changes the size of its arena. "
        "The orders tried gave {} to {}, and the median is shown. With {} the size doesn't vary."
    )
    return [
        deciding(
            Note(varies, format_size(least), format_size(most), Setting("arena", "same-as-requested")),
            size=most - least,
        )
    ]


def warnings(
    graph: Graph, running: Sequence[tuple[SessionGraph, Operation]], unsupported: Sequence[Operation]
) -> tuple[list[Text], list[Text]]:
    """The warnings, and the doubts about memory that may be missing from the count."""
    notes: list[Text] = []
    on_gpu = [(session, each) for session, each in running if each.on_gpu]
    without_kernel = set(unsupported)
    if any(node.op == "BatchNormalization" and node.attributes.get("training_mode") for node in graph.nodes):
        notes.append(
            "The CUDA provider refuses BatchNormalization in training mode, so this file won't load there. The "
            "estimate is for the same network exported in eval mode."
        )
    if unsupported and all(each.op.startswith("Memcpy") for _, each in on_gpu):
        notes.append(
            f"The whole model runs on the CPU, because there is no CUDA kernel for {_counted(unsupported)}. "
            "Only the host's memory limits its batch."
        )
    elif on_cpu := _counted(each for session, each in running if each in without_kernel and _is_large(session, each)):
        notes.append(
            f"There is no CUDA kernel for {on_cpu} at this opset and dtype. These nodes run on the CPU, so their "
            "tensors and weights are counted only where they are copied to the GPU."
        )
    vague = (each for session, each in on_gpu if _has_unknown_memory(session, each))
    if unknown := _counted(vague):
        return notes, [f"The scratch memory of {unknown} is unknown and not counted. `memest verify` measures it."]
    return notes, []


def index_limit(most_elements: int) -> str:
    return (
        f"The largest tensor has {most_elements:,} elements. Many of ONNX Runtime's CUDA kernels index with 32 bits, "
        f"so a job with more than {MOST_ELEMENTS:,} in one tensor is taken not to fit, whatever the memory."
    )


def _is_large(session: SessionGraph, operation: Operation) -> bool:
    return sum(session.tensors[name].bytes for name in (*operation.inputs, *operation.outputs) if name) >= NOTICEABLE


def _has_unknown_memory(session: SessionGraph, operation: Operation) -> bool:
    return has_unknown_scratch(operation) or support(session, operation) in ("function", "unknown")


def _counted(operations: Iterable[Operation]) -> str:
    counts = Counter(operation.op for operation in operations)
    return ", ".join(op if count == 1 else f"{op} ({count} nodes)" for op, count in counts.items())
