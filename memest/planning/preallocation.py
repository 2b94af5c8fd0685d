"""Frameworks that take a pool up front size it as a fraction of the card's total memory, not of what is free."""

from __future__ import annotations

from dataclasses import replace

from memest.planning.job import Job
from memest.planning.verdict import needed
from memest.result import FrozenDict, Preallocation
from memest.units import format_size


def pool_size(job: Job, fraction: float) -> int:
    return int(fraction * job.card_total)


def preallocation_for(job: Job, asked: float | None) -> Preallocation:
    """`job` is the step that the pool must hold. Fractions are in hundredths, or finer if no hundredth works."""

    need = needed(job)
    step = need.total - need.context

    def working_range(parts: int) -> tuple[float, float]:
        least, most = -(-step * parts // job.card_total), job.budget * parts // job.card_total
        return min(least, parts + 1) / parts, max(0, most) / parts

    lowest, highest = working_range(100)
    if lowest > highest and step <= job.budget:
        lowest, highest = working_range(10_000)
    if asked is None:
        return Preallocation(
            job.card_total, lowest, highest, _settings(job, highest) if lowest <= highest else FrozenDict()
        )
    pool, left = pool_size(job, asked), job.memory - pool_size(job, asked)
    takes = f"{asked:g} of the card's total {format_size(job.card_total)} is {format_size(pool)}"
    works = left >= job.context and step <= pool
    if left < 0:
        reason = f"{takes}, but only {format_size(job.memory)} is free."
    elif left < job.context:
        reason = (
            f"{takes}. That leaves {format_size(left)} of what is free, and the CUDA context with cuDNN and cuBLAS "
            f"needs {format_size(job.context)} outside the pool."
        )
    elif not works:
        reason = f"{takes}, too little for the step, which needs {format_size(step)}."
    else:
        reason = f"{takes}, which holds the step and leaves {format_size(left)} for the CUDA context and libraries."
    settings = _settings(job, asked if works else highest) if works or lowest <= highest else FrozenDict()
    return Preallocation(job.card_total, lowest, highest, settings, asked, works, reason)


def with_gpu_mem_limit(pool: Preallocation, limit: int) -> Preallocation:
    """ONNX Runtime takes bytes, not a fraction, so its setting is the limit that the pick was made for."""
    changed = {"ONNX Runtime": _onnxruntime_setting(limit)} if pool.settings else {}
    return replace(pool, settings=FrozenDict({**pool.settings, **changed}))


def _onnxruntime_setting(limit: int) -> str:
    return f'("CUDAExecutionProvider", {{"gpu_mem_limit": {limit}}})'


def _settings(job: Job, fraction: float) -> FrozenDict[str]:
    return FrozenDict(
        {
            "PyTorch": f"torch.cuda.set_per_process_memory_fraction({fraction:g})",
            "ONNX Runtime": _onnxruntime_setting(pool_size(job, fraction)),
            "TensorFlow": f"tf.compat.v1.GPUOptions(per_process_gpu_memory_fraction={fraction:g})",
            "JAX": f"XLA_PYTHON_CLIENT_MEM_FRACTION={fraction:g}",
            "Theano": f"THEANO_FLAGS=gpuarray.preallocate={fraction:g}",
        }
    )
