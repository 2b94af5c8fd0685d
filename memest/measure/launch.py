"""Starts the real pass of a job on a live GPU, in a child process."""

from __future__ import annotations

import os
import re
import sys
import tempfile
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import onnx

from memest.errors import MeasureError, OptionError
from memest.from_onnx.front_end import OnnxFrontEnd
from memest.from_onnx.layers import lift
from memest.from_torch.module.factory import parse_factory
from memest.hardware.select import choose_gpu
from memest.measure.request import Place, Progress, Reading, Request
from memest.notes import Note, Setting
from memest.options import Options
from memest.options.parsing import parse_version
from memest.planning.job import Job
from memest.progress import listening, report_progress
from memest.running.process import ProtectedProcess
from memest.running.proxy import Opening, ProxyFrontEnd
from memest.timeline.allocator_settings import VARIABLES
from memest.timeline.step import STEPS
from memest.units import MIB, quote

if TYPE_CHECKING:
    from memest.from_torch.command.front_end import ScriptFrontEnd
    from memest.from_torch.module.front_end import ModuleFrontEnd

NO_CACHING = "PYTORCH_NO_CUDA_MEMORY_CACHING"  # with it, PyTorch keeps no figures


def module_to_run(job: Job, model: Any, module: Any) -> Any:
    """The nn.Module or factory to run in place of a file's graph, if any. Refuses what no real pass can follow."""
    runtime, is_traced = job.options.runtime, job.capabilities.is_traced
    on_torch = Setting("runtime", "torch")
    if module is not None and is_traced:
        problem = "{} is for an ONNX file. Here the real pass already runs your own code."
        raise OptionError(Note(problem, Setting("module")))
    if module is None and not is_traced and (_is_module(model) or parse_factory(model)):
        module = model
    if runtime == "keep-all":
        raise OptionError(Note("keep-all models frameworks that memest can't run. Verify with {}.", on_torch))
    if module is not None and runtime != "torch":
        raise OptionError(Note("ONNX Runtime runs a file, not a module. Give the .onnx file alone, or {}.", on_torch))
    if module is None or _is_module(module):
        return module
    if not (factory := parse_factory(module)):
        problem = "{}: {} is not package.module:factory, as in torchvision.models:vgg16."
        raise OptionError(Note(problem, Setting("module"), quote(module)))
    return factory.text


def on_this_machine(job: Job) -> Job:
    """The job on a live GPU, and with the installed torch's version."""
    options, lacks = job.options, []
    if options.runtime == "torch":
        try:
            options = replace(options, torch_version=parse_version(metadata.version("torch"), "The installed torch"))
        except (metadata.PackageNotFoundError, OptionError):
            lacks.append('A real pass needs torch: `pip install "torch>=2.11" cloudpickle`.')
    gpu = job.gpu if job.gpu.index is not None else choose_gpu(None).gpu
    if gpu.index is None:
        lacks.append(
            "No NVIDIA GPU is visible for a real pass; `memest gpus` shows what was found. "
            "Run this on a machine with one, or take the estimate alone, which needs none."
        )
    if lacks:
        raise MeasureError(" ".join(lacks))
    return replace(job, options=options, gpu=gpu, assumptions=job.assumptions if gpu is job.gpu else ())


def run(job: Job, model: Any, module: Any, cap: int | None, progress: Progress) -> Reading:
    progress(f"Starting {job.options.runtime} on GPU {job.gpu.index} ({job.gpu.name})")
    if job.capabilities.runs_own_loop:
        return _run_script(job, cap, progress)
    if isinstance(job.front_end, ProxyFrontEnd):
        order: tuple[Any, ...] = (job.front_end.opening, job.options, cap)
        return _run_protected(f"{__name__}:on_reopened_model", order, job, progress)
    if job.capabilities.is_traced:
        from memest.measure.native import saved

        program = saved(cast("ModuleFrontEnd", job.front_end).program(job.options))
        steps = 1 if job.capabilities.is_pipeline and not job.trains else STEPS
        return _run_protected("memest.measure.program_pass:measure", (program, cap, steps), job, progress)
    if job.options.runtime == "onnxruntime":
        with tempfile.TemporaryDirectory(prefix="memest-") as folder:
            shapes = {each.name: each.shape for each in job.workload.inputs}
            order = (_file_of(model, Path(folder)), shapes, job.options.values, job.options.arena, cap)
            return _run_protected(f"{__name__}:on_onnxruntime", order, job, progress, has_code=False)
    front_end = cast(OnnxFrontEnd, job.front_end)
    network = lift(front_end.graph(job.options), job.options)
    if module is not None:  # it has its own weights
        network.graph = replace(network.graph, stored=None)
    if _is_module(module):
        from memest.measure.native import saved

        module = saved(module)
    request = Request(network, job.options, job.simulation.loss, cap, module)
    return _run_protected("memest.measure.torch_pass:measure", (request,), job, progress, has_code=module is not None)


def _run_protected(
    function: str, arguments: tuple[Any, ...], job: Job, progress: Progress, has_code: bool = True
) -> Reading:
    """A pass that is made from a file alone runs none of the user's code, so it needs no guard."""
    options = replace(job.options, allow_unguarded=job.options.allow_unguarded or not has_code)
    process = ProtectedProcess("The real pass", options, environment(job), sys.path, MeasureError)
    with process, listening(progress):
        reading: Reading = process.call(function, *arguments, report_progress)
    tried = process.attempts
    warnings = (*tried.doubts, *tried.warnings)
    return replace(reading, assumptions=tried.assumptions, warnings=warnings) if has_code else reading


def _run_script(job: Job, cap: int | None, progress: Progress) -> Reading:
    from memest.from_torch.command.measuring import measure_script

    with listening(cache(progress)):  # a line that repeats is shown once
        found = measure_script(cast("ScriptFrontEnd", job.front_end), job.options, job.gpu, cap, environment(job))
    reading = Reading(found.allocated, found.reserved, found.process, Place(None, ""), found.versions, note=found.note)
    if found.out_of_memory is None:
        return reading
    return replace(reading, failed_at=Place(found.out_of_memory, "the script"), requested=found.requested)


def environment(job: Job) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name != NO_CACHING}
    variables["CUDA_VISIBLE_DEVICES"] = str(job.gpu.uuid)
    if job.options.allocator == "expandable-segments":
        name = next((name for name in VARIABLES if name in variables), VARIABLES[-1])
        others = re.sub(r"backend *: *\w+ *,?", "", variables.get(name, "")).strip(", ")
        variables[name] = f"{others},expandable_segments:True".lstrip(",")
    if job.options.workspace_limit is not None:
        variables["CUDNN_CONV_WSCAP_DBG"] = str(job.options.workspace_limit // MIB)
    return variables


def on_reopened_model(opening: Opening, options: Options, cap: int | None, progress: Progress) -> Reading:
    """Runs in the child. The classes of such a model can be imported only once its own code has run."""
    from memest.measure import native, program_pass

    return program_pass.measure(native.saved(opening()[0].program(options)), cap, STEPS, progress)


def on_onnxruntime(path: Path, shapes: Any, values: Any, arena: str, cap: int | None, progress: Progress) -> Reading:
    """Runs in the child."""
    from memest.measure import onnxruntime_pass

    progress(f"Running the model {STEPS} times")
    found = onnxruntime_pass.measure(path, shapes, values, arena=arena, gpu_mem_limit=cap)
    fullest = next((node["name"] for node in found["nodes"] if node["peak"] == found["allocated"]), None)
    versions = f"onnxruntime {found['versions']['onnxruntime']}"
    reading = Reading(found["allocated"], found["reserved"], found["process"], Place(fullest, "forward"), versions)
    if refusal := found["out_of_memory"]:
        return replace(reading, failed_at=Place(refusal["node"], refusal["phase"]), requested=refusal["requested"])
    return reading


def _file_of(model: Any, folder: Path) -> Path:
    if not isinstance(model, onnx.ModelProto):
        return Path(model).expanduser().absolute()
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def _is_module(model: object) -> bool:
    return hasattr(model, "named_parameters")
