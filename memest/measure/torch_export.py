"""Exports a weightless stand-in for a module through torch.export, in the mode that it will run in."""

from __future__ import annotations

import copy
import io
import logging
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import onnx
import torch
from onnxscript import ir, optimizer
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from memest.errors import ModelError
from memest.from_torch.gpu.private import UNCOMPILED_MODULE, BatchNorm, tree_map_only
from memest.from_torch.module.example import Example, Slot
from memest.from_torch.module.outputs import named_tensors
from memest.units import MIB, format_size

_TRACED_BATCH = 2  # a size of 1 would be taken for a constant
_LARGEST_COPIED = MIB  # of a buffer's bytes; its values may be indices or steer a shape


def trace(
    module: nn.Module, example: Example, training: bool, marks_inplace: bool
) -> tuple[onnx.ModelProto, list[str]]:
    """The graph, whose inputs have the example's names, and warnings about what it lacks."""
    try:
        with _quietly(), torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            twin = _stand_in(module, training)
            program, notes = _capture(twin, example)
            names = [slot.name for slot in example.slots]
            onnx_program = torch.onnx.export(program, input_names=names, optimize=False, verbose=False)
            proto = _finish(onnx_program, twin, marks_inplace)
    except Exception as error:
        while isinstance(error.__cause__, Exception) and type(error).__module__.startswith("torch.onnx"):
            error = error.__cause__
        cause = f"{type(error).__name__}: {error}".strip().partition("\n")[0][:300]
        cure = "Check that it runs on the example inputs; if so, export it to ONNX yourself and give the file."
        raise ModelError(f"{type(module).__name__} can't be exported ({cause}). {cure}") from error
    if unused := _unused_bytes(twin, program):
        notes.append(f"{format_size(unused)} of parameters take no part in the pass, and are not counted.")
    return proto, notes


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of training mode and absent packages, and prints whole graphs when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _stand_in(module: nn.Module, training: bool) -> nn.Module:
    """A copy on the CPU. Its weights are never written, so they take addresses but no memory."""
    module = getattr(module, UNCOMPILED_MODULE, module)
    replacements: dict[int, Any] = {}
    for parameter in module.parameters():
        replacements[id(parameter)] = nn.Parameter(torch.empty_like(parameter, device="cpu"), parameter.requires_grad)
    attributes = (value for part in module.modules() for value in vars(part).values() if isinstance(value, Tensor))
    for tensor in (*module.buffers(), *attributes):
        is_copied = not tensor.is_meta and tensor.nbytes <= _LARGEST_COPIED
        stand_in = tensor.detach().to("cpu", copy=True) if is_copied else _blank(tensor.shape, tensor.dtype)
        replacements[id(tensor)] = stand_in
    twin = copy.deepcopy(module, replacements).train(training)
    for part in twin.modules():
        if isinstance(part, BatchNorm):
            part.eval()  # one node, where training adds the arithmetic of the running statistics
        elif isinstance(part, nn.Dropout):
            part.inplace = False  # or it is spelled out
    twin.register_forward_hook(lambda _, __, output: tuple(named_tensors(output, in_objects=not training).values()))
    return twin


def _blank(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return (torch.empty if dtype.is_floating_point else torch.zeros)(shape, dtype=dtype)


def _capture(twin: nn.Module, example: Example) -> tuple[ExportedProgram, list[str]]:
    """With a free batch if the module allows, else at the example's."""
    notes: list[str] = []
    frees_batch = any(slot.batch_axis is not None for slot in example.slots)
    while True:
        try:
            return _export(twin, example, frees_batch), notes
        except GuardOnDataDependentSymNode as error:
            # Training code that branches on a random number, as LayerDrop does, goes straight on in eval mode.
            path = _innermost_module(twin, error)
            if not twin.get_submodule(path).training:
                raise
            twin.get_submodule(path).training = False
            notes.append(
                f"The forward of {path or 'the module'} branches on data when it trains, so it is taken as in eval "
                "mode; its submodules still train."
            )
        except Exception:
            if not frees_batch:
                raise
            frees_batch = False


def _innermost_module(twin: nn.Module, error: Exception) -> str:
    paths = {id(part): path for path, part in twin.named_modules()}
    owners = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((paths[owner] for owner in reversed(owners) if owner in paths), "")


def _export(twin: nn.Module, example: Example, frees_batch: bool) -> ExportedProgram:
    shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]

    def traced(slot: Slot) -> Tensor:
        axis = slot.batch_axis if frees_batch else None
        blank = _blank([_TRACED_BATCH if at == axis else size for at, size in enumerate(slot.shape)], slot.dtype)
        if axis is not None:
            shapes[blank] = {axis: Dim.DYNAMIC}
        return blank

    positional, keywords = tree_map_only(Slot, traced, example.arguments)
    free = shapes.dynamic_shapes(twin, positional, keywords)
    return torch.export.export(twin, positional, keywords, dynamic_shapes=free, strict=False)


def _finish(onnx_program: Any, twin: nn.Module, marks_inplace: bool) -> onnx.ModelProto:
    graph = onnx_program.model.graph
    for value in graph.inputs:
        value.shape = ir.Shape([size if isinstance(size, int) else "batch" for size in value.shape])
    for node in [node for node in graph if node.op_type == "Dropout" and len(node.inputs) < 3]:
        # Attention's dropout is exported without the flag, and the optimiser would take it out.
        graph.insert_before(node, on := ir.node("Constant", [], {"value": ir.tensor(True)}))
        node.resize_inputs(3)
        node.replace_input_with(2, on.outputs[0])
    with _weights_hidden(graph, twin):
        optimizer.optimize_ir(onnx_program.model, should_fold=_may_fold)
    if marks_inplace:
        _mark_inplace(graph, onnx_program.exported_program)
    proto: onnx.ModelProto = onnx_program.model_proto
    return proto


@contextmanager
def _weights_hidden(graph: Any, twin: nn.Module) -> Iterator[None]:
    """Makes them inputs for a while, so that none is folded, merged or read. Only indices come back with values."""
    buffers = dict(twin.named_buffers(remove_duplicate=False))
    names = {*buffers, *dict(twin.named_parameters(remove_duplicate=False))}
    tensors = {value: value.const_value for name, value in graph.initializers.items() if name in names}
    for value in tensors:
        del graph.initializers[value.name]
        value.const_value = None
        graph.inputs.append(value)
    yield
    for value, tensor in tensors.items():
        graph.inputs.remove(value)
        if value.uses() or value.is_graph_output():
            buffer = buffers.get(value.name)
            is_known = buffer is not None and not buffer.is_floating_point() and buffer.nbytes <= _LARGEST_COPIED
            absent = ir.ExternalTensor("absent", 0, None, tensor.dtype, shape=tensor.shape, name=value.name)
            value.const_value = tensor if is_known else absent
            value.metadata_props["memest.role"] = "parameter" if buffer is None else "buffer"
            graph.register_initializer(value)


def _may_fold(node: Any) -> bool | None:
    """Shapes and blank biases may be folded. Masks and tables are made in every pass, as the module does."""
    return False if len(node.outputs[0].shape or ()) > 1 else None


def _mark_inplace(graph: Any, program: ExportedProgram) -> None:
    """The exporter turns `relu_` into `relu`, but each node remembers the calls that it came from."""

    def overwrites(sources: list[Any]) -> bool:
        return any(_is_inplace(source.target) or overwrites(source.from_node) for source in sources)

    inplace = {node.name for node in program.graph.nodes if overwrites(node.meta.get("from_node", []))}
    calls = {node: node.metadata_props.get("namespace", "").rpartition("/")[2].partition(":")[0] for node in graph}
    last = {call: node for node, call in calls.items()}
    for node, call in calls.items():
        node.metadata_props["memest.inplace"] = str(int(call in inplace and last[call] is node))


def _is_inplace(target: str) -> bool:
    return target.startswith("aten.") and target.split(".")[1].endswith("_")


def _unused_bytes(twin: nn.Module, program: ExportedProgram) -> int:
    names = program.graph_signature.inputs_to_parameters
    used = {
        id(twin.get_parameter(names[node.name])) for node in program.graph.nodes if node.name in names and node.users
    }
    return sum(parameter.nbytes for parameter in twin.parameters() if id(parameter) not in used)
