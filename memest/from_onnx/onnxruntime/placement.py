"""Which nodes run on the GPU, and the copies between it and the host."""

from __future__ import annotations

import json
from functools import cache
from itertools import cycle
from math import prod
from pathlib import Path
from typing import Any

from memest.from_onnx.onnxruntime.planned_shapes import SHAPE_OPERANDS
from memest.from_onnx.onnxruntime.session_graph import Operation, SessionGraph

# The inputs that a CUDA kernel reads from host memory.
HOST_OPERANDS = {
    **SHAPE_OPERANDS,
    **dict.fromkeys(("CumSum", "Dropout", "Pad", "Squeeze", "Trilu", "Unsqueeze"), slice(1, None)),
    "If": slice(0, 1),
    "Loop": slice(0, 2),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), slice(4, 5)),
    "GroupQueryAttention": slice(6, 7),
    "NonMaxSuppression": slice(2, None),
    "MemcpyFromHost": slice(0, None),
}
HOST_RESULTS = {"Shape", "Size", "MemcpyToHost"}
SMALL_CONSTANT = 100  # elements
_CUDNN_ACTIVATIONS = {"RNN": ("tanh",), "GRU": ("sigmoid", "tanh"), "LSTM": ("sigmoid", "tanh", "tanh")}


@cache
def kernel_table() -> dict[str, Any]:
    """Made by calibration/ort_kernels.py."""
    table: dict[str, Any] = json.loads(Path(__file__).with_name("kernels.json").read_bytes())
    return table


def support(session: SessionGraph, operation: Operation) -> str:
    """One of cuda, cpu, function (ONNX Runtime expands it into other operators) and unknown."""
    versions = kernel_table()["operators"].get(operation.kernel, {})
    if operation.domain == "ai.onnx.ml":  # later opsets of the tree operators only mark them as deprecated
        versions = {since: each for since, each in versions.items() if each != "function"}
    found = [each for since, each in versions.items() if operation.domain or int(since) <= session.opset]
    if not found or isinstance(found[-1], str):
        return found[-1] if found else "unknown"
    typed = ((name, found[-1].get(str(position))) for position, name in enumerate(operation.inputs) if name)
    return "cuda" if all(not kinds or session.tensors[name].dtype in kinds.split() for name, kinds in typed) else "cpu"


def device_inputs(operation: Operation) -> list[str]:
    if not operation.on_gpu:
        return []
    inputs = list(operation.inputs)
    del inputs[slice(1, None) if operation.op.startswith("Reduce") else HOST_OPERANDS.get(operation.op, slice(0))]
    return list(filter(None, inputs))


def device_outputs(operation: Operation) -> list[str]:
    return list(filter(None, operation.outputs)) if operation.on_gpu and operation.op not in HOST_RESULTS else []


def place(session: SessionGraph) -> list[Operation]:
    """Sends nodes to the CPU as framework/fallback_cpu_capability.cc does. Returns those that have no CUDA kernel."""
    on_host: set[str] = set()  # what follows from shapes; other results of the CPU go back to the GPU
    unsupported = []
    for operation in session:
        follows_shapes = not on_host.isdisjoint(operation.inputs)
        if support(session, operation) == "cpu" or _is_refused(operation):
            unsupported.append(operation)
            operation.on_gpu = False
        elif follows_shapes and _suits_the_host(session, operation, on_host):
            operation.on_gpu = False
        if operation.op in HOST_RESULTS or (follows_shapes and not operation.on_gpu):
            on_host.update(operation.outputs)
    return unsupported


def _is_refused(operation: Operation) -> bool:
    """Attributes that the CUDA provider doesn't take. It even leaves an RNN with ReLU to the CPU."""
    attributes = operation.attributes
    if operation.op in ("GRU", "LSTM", "RNN"):
        peepholes = any(operation.inputs[7:])
        resets_first = operation.op == "GRU" and not attributes.get("linear_before_reset")
        usual = cycle(_CUDNN_ACTIVATIONS[operation.op])
        is_unusual = any(name.lower() != next(usual) for name in attributes.get("activations", ()))
        is_unusual |= not attributes.keys().isdisjoint(("clip", "activation_alpha", "activation_beta"))
        return peepholes or resets_first or is_unusual or bool(attributes.get("input_forget"))
    if operation.op == "ConvTranspose":
        pads = attributes.get("pads", ())
        return bool(pads[: len(pads) // 2] != pads[len(pads) // 2 :])
    return False


def _suits_the_host(session: SessionGraph, operation: Operation, on_host: set[str]) -> bool:
    """Arithmetic on what is already on the host stays there, unless the CUDA kernel wants it there anyway."""
    wanted_on_device = device_inputs(operation)
    for name in filter(None, operation.inputs):
        small = name in session.constants and prod(session.shape(name)) <= SMALL_CONSTANT
        if not small and name not in session.inputs and (name not in on_host or name not in wanted_on_device):
            return False
    return True


def insert_copies(session: SessionGraph) -> None:
    for operation in session.execution_order():
        on_device = device_outputs(operation)
        for name in filter(None, operation.outputs):
            across = [each for each in session.readers(name) if (name in device_inputs(each)) != (name in on_device)]
            if across:
                copy = session.new_tensor(name)
                for reader in across:
                    session.set_input(reader, reader.inputs.index(name), copy)
                session.add("MemcpyToHost" if on_device else "MemcpyFromHost", [name], [copy], operation.source)
