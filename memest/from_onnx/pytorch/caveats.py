"""Words what the PyTorch timeline assumed, and what it could not count."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from memest.from_onnx.graph import Tensor
from memest.from_onnx.layers import Layer, Network
from memest.from_onnx.pytorch.device import Device
from memest.from_onnx.pytorch.ops import RULES
from memest.notes import Note, Setting, Text, deciding
from memest.timeline.events import Timeline, demand

_MEASURED_TORCH = (2, 11)
_INDEX_LIMIT = 1 << 31
_LARGE_CALL = 0.01  # of the peak
_OTHER_KERNELS = ("bilinear", "logcumsumexp")  # the exporter writes these as formulas that take less memory


def assumptions_of(device: Device) -> list[str]:
    options, gpu = device.options, device.gpu
    assumptions = sorted(device.notes)
    unmeasured = [] if gpu.is_measured else [f"the {gpu.name}"]
    if options.torch_version != _MEASURED_TORCH:
        unmeasured.append("torch {}.{}".format(*options.torch_version))
    measured = "The kernels' workspaces were measured on an H100 with torch 2.11 and default settings"
    others = f" For {' and '.join(unmeasured)}, they are not measured, but follow PyTorch's source."
    assumptions.append(deciding(f"{measured}.{others if unmeasured else ''}", "workspace"))
    if options.workspace_limit is not None:
        assumptions.append(
            deciding(
                "A convolution whose workspace is past the limit is taken to run without one. "
                "PyTorch has no such setting, but does the same when the workspace can't be had.",
                "workspace",
            )
        )
    return assumptions


def doubts_of(network: Network, timeline: Timeline) -> list[Text]:
    """What a call takes inside may be several times its tensors. The margin covers that only for a small call."""
    calls = [x for x in network.layers if (x.op not in RULES and not _is_classical(x.op)) or x.origin in _OTHER_KERNELS]
    least = _LARGE_CALL * demand(timeline).without_workspaces if calls else 0
    large = {x.origin if x.op in RULES else x.op for x in calls if _bytes_of(network, x) >= least}
    text = (
        "The memory that PyTorch uses inside {} is unknown, and its tensors are large. Give memest the module itself."
    )
    return [Note(text, ", ".join(sorted(large)))] if large else []


def _bytes_of(network: Network, layer: Layer) -> int:
    return sum(tensor.bytes for name in (*layer.inputs, *layer.outputs) if (tensor := network.tensors.get(name)))


def _is_classical(op: str) -> bool:
    return op.startswith("ai.onnx.ml.")


def warnings_of(network: Network, device: Device) -> list[Text]:
    warnings: list[Text] = []
    onnxruntime = Setting("runtime", "onnxruntime")
    unruled = sorted({layer.op for layer in network.layers} - RULES.keys())
    if any(map(_is_classical, unruled)):
        warnings.append(
            Note(
                "This is a classical model, which PyTorch doesn't run, so only its tensors are counted. "
                "Pass {} to see what running the file takes.",
                onnxruntime,
            )
        )
    elif unruled:
        saving = ", and saved for backward with the inputs" if device.training else ""
        is_for_runtime = any("com.microsoft" in op or "Quantize" in op or "Integer" in op for op in unruled)
        cure = Note(" The file was made for ONNX Runtime, so try {}.", onnxruntime) if is_for_runtime else ""
        no_rule = (
            "memest has no PyTorch rule for {}. Their outputs are counted{}, but not the memory that they use inside.{}"
        )
        warnings.append(Note(no_rule, ", ".join(unruled), saving, cure))
    if any(prod(tensor.shape) >= _INDEX_LIMIT for tensor in _convolved(network)):
        warnings.append(
            "A convolution has a tensor of 2³¹ elements or more. Some CUDA kernels index with 32 bits and refuse "
            "such a tensor, whatever the memory; `memest verify` shows whether these do."
        )
    if device.options.memory_format == "channels-last" and not any(len(x.shape) > 3 for x in _convolved(network)):
        channels_last = Setting("memory_format", "channels-last")
        warnings.append(Note("{} has no effect: the model has no 2-D or 3-D convolution.", channels_last))
    if "bf16" in (device.options.precision or "") and device.gpu.capability < (8, 0):
        warnings.append(f"The {device.gpu.name} has no bfloat16 units, so PyTorch emulates or refuses it. Use fp16.")
    return warnings


def _convolved(network: Network) -> Iterator[Tensor]:
    convolutions = (layer for layer in network.layers if layer.op in ("Conv", "ConvTranspose"))
    return (network.tensors[name] for layer in convolutions for name in (layer.inputs[0], layer.outputs[0]))
