"""Runs a model on ONNX Runtime's CUDA provider, in this process, and reads what it takes."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from memest.errors import MeasureError
from memest.from_onnx.graph import byte_size
from memest.hardware.own_process import process_bytes
from memest.units import round_up

CUDA = "CUDAExecutionProvider"
STRATEGIES = {"next-power-of-two": "kNextPowerOfTwo", "same-as-requested": "kSameAsRequested"}
RUNS = 3  # the second run brings the memory pattern, and the third shows that the arena has settled
INSTALL = 'pip install "onnxruntime-gpu[cuda,cudnn]"'
# The first is the arena at gpu_mem_limit; the second is a full device.
REFUSAL = re.compile(r"smaller than requested bytes of (\d+)|requested buffer of size (\d+)|out of memory|ALLOC_FAILED")

Provider = tuple[str, Mapping[str, Any]]  # its name and its options
Shapes = Mapping[str, Sequence[int]]
Values = Mapping[str, float | Sequence[float]]


def measure(
    model_path: str | os.PathLike[str],
    shapes: Shapes,
    values: Values | None = None,
    *,
    arena: str = "next-power-of-two",
    gpu_mem_limit: int | None = None,
    device: int = 0,
) -> dict[str, Any]:
    """Measures three runs. `shapes` names every input; the dtypes are the file's, and inputs without `values` are ones.

    The result holds only what JSON can:
      allocated, reserved  the most in use in the arena, and the most that it held; 0 if no node got to run
      process              what nvidia-smi shows; None where NVML doesn't list this process
      nodes                name, type, provider, and the arena's `in_use` after the node and its `peak` so far;
                           one per node of the first run, since later runs hold one block for most tensors
      out_of_memory        None, or the `node` ("" outside any), the `phase` (setup or forward) and `requested` bytes
      made_up_weights      whether absent weights were read as zeros
      versions             of onnxruntime
    """
    ort = load_onnxruntime()
    settings = {"device_id": device, "arena_extend_strategy": STRATEGIES[arena]}
    limit = {} if gpu_mem_limit is None else {"gpu_mem_limit": gpu_mem_limit}
    return profile_runs(ort, Path(model_path), shapes, values or {}, (CUDA, settings | limit))


def load_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # the call below comes too late for the events of the import
    try:
        import onnxruntime as ort
    except ImportError as error:
        raise MeasureError(f"onnxruntime-gpu is not installed. Run: {INSTALL}") from error
    ort.disable_telemetry_events()
    if CUDA not in ort.get_available_providers():
        raise MeasureError(
            f"The installed onnxruntime {ort.__version__} is the CPU build. Run: pip uninstall onnxruntime && {INSTALL}"
        )
    ort.preload_dlls()
    return ort


def profile_runs(ort: Any, model: Path, shapes: Shapes, values: Values, provider: Provider) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="memest-") as folder:
        runnable = with_weights(model, Path(folder))
        session, refusal = None, None
        try:
            session = open_session(ort, runnable, provider, Path(folder))
            feed = make_feed(session, shapes, values)
            for _ in range(RUNS):
                session.run(None, feed)
        except MeasureError:
            raise
        except Exception as error:  # onnxruntime's errors share no base class
            refusal = _refusal(error, "forward" if session else "setup")
        events = node_events(session) if session else []
        arena = [event["args"] for event in events if event["args"]["provider"] == provider[0]]
        if not arena and not refusal:
            raise MeasureError(
                "ONNX Runtime ran every node on the CPU: its CUDA provider has no kernel for this model."
            )
        return {
            "allocated": max((int(node["mem_in_use_peak"]) for node in arena), default=0),
            "reserved": max((int(node["mem_arena_held"]) for node in arena), default=0),
            "process": process_bytes(),
            "nodes": _first_run(events),
            "out_of_memory": refusal,
            "made_up_weights": runnable != model,
            "versions": {"onnxruntime": ort.__version__},
        }


def open_session(ort: Any, model: Path, provider: Provider, folder: Path, disabled: Sequence[str] = ()) -> Any:
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    options.log_severity_level = 4  # a failure is raised as well as logged
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(
        str(model), options, [provider], enable_fallback=0, disabled_optimizers=set(disabled)
    )
    if session.get_providers()[0] != provider[0]:
        raise MeasureError(
            "ONNX Runtime fell back to the CPU, because its CUDA provider didn't load. Check that nvidia-smi shows a "
            f"GPU, then install the CUDA and cuDNN libraries: {INSTALL}"
        )
    return session


def make_feed(session: Any, shapes: Shapes, values: Values) -> dict[str, Any]:
    feed = {}
    for wanted in session.get_inputs():
        shape = tuple(shapes.get(wanted.name, wanted.shape))  # a weight that the file leaves as an input
        if any(isinstance(fixed, int) and 0 <= fixed != size for fixed, size in zip(wanted.shape, shape)):
            raise MeasureError(
                f"The file fixes input '{wanted.name}' at {wanted.shape}, so ONNX Runtime won't run it at "
                f"{list(shape)}. Verify at the file's shape, or export the model with dynamic axes."
            )
        element = onnx.TensorProto.DataType.Value(wanted.type.removeprefix("tensor(").removesuffix(")").upper())
        value = np.asarray(values.get(wanted.name, 1), onnx.helper.tensor_dtype_to_np_dtype(element))
        feed[wanted.name] = np.full(shape, value.item(), value.dtype) if value.size == 1 else value.reshape(shape)
    return feed


def node_events(session: Any) -> list[dict[str, Any]]:
    events = json.loads(Path(session.end_profiling()).read_text(encoding="utf-8"))
    return [event for event in events if "provider" in event.get("args", {})]


def with_weights(model: Path, folder: Path) -> Path:
    """The model itself if its external data is beside it, else a copy in `folder` whose external data is zeros."""
    proto = onnx.load(model, load_external_data=False)
    external = [tensor for tensor in _tensors(proto.graph) if tensor.data_location == onnx.TensorProto.EXTERNAL]
    places = {entry.value for tensor in external for entry in tensor.external_data if entry.key == "location"}
    if all((model.parent / place).is_file() for place in places):
        return model
    end = 0
    for tensor in external:
        length = byte_size(tuple(tensor.dims), onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name)
        del tensor.external_data[:]
        for key, value in (("location", "zeros.data"), ("offset", end), ("length", length)):
            tensor.external_data.add(key=key, value=str(value))
        end += round_up(length, 64)
    with open(folder / "zeros.data", "wb") as zeros:
        zeros.truncate(end)  # sparse: it takes no disk
    _to_eval_mode(proto.graph)
    (copy := folder / "model.onnx").write_bytes(proto.SerializeToString())
    return copy


def _to_eval_mode(graph: onnx.GraphProto) -> None:
    """The CUDA provider won't load BatchNorm in training mode, and the estimate is of the export in eval mode."""
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name == "training_mode" and node.op_type == "BatchNormalization":
                attribute.i = 0
                del node.output[1:]


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("g"):
            yield from _tensors(attribute.g)


def _refusal(error: Exception, phase: str) -> dict[str, Any]:
    message = str(error).strip()
    if not (found := REFUSAL.search(message)):
        message += " Export it in eval mode." if "training" in message.lower() else ""
        raise MeasureError(f"ONNX Runtime can't run this model: {message}") from error
    node = re.search(r"Name:'(.*?)' Status", message)
    requested = found[1] or found[2]
    return {"node": node[1] if node else "", "phase": phase, "requested": int(requested) if requested else None}


def _first_run(events: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    nodes: dict[str, dict[str, Any]] = {}
    for event in events:
        name, read = event["name"].removesuffix("_kernel_time"), event["args"]
        memory = {"in_use": int(read.get("mem_bytes_in_use", 0)), "peak": int(read.get("mem_in_use_peak", 0))}
        nodes.setdefault(name, {"name": name, "type": read["op_name"], "provider": read["provider"], **memory})
    return list(nodes.values())
