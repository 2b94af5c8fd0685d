"""Lets the autotuner run, so that its copies of `restore_value` and its benchmark's buffer are counted."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from types import ModuleType
from typing import Any

from memest.from_torch.gpu.dispatching.dispatch import this_thread
from memest.patching.patches import TracePatches

_MILLISECONDS = 1.0  # every configuration takes the same time, so the first wins


def tune_without_timing(patches: TracePatches, runtime: ModuleType) -> None:
    seen: set[Any] = set()

    def run(original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if this_thread.in_kernel:  # an operator's fake kernel launches it, and nothing is recorded in there
            return None
        if tuner not in seen:  # each trace tunes as a new process would, and its picks must not outlive it
            seen.add(tuner)
            patches.set(tuner, "cache", {})
            if isinstance(getattr(type(tuner), "do_bench", None), cached_property):
                vars(tuner).pop("do_bench", None)  # an earlier trace's would now run the whole benchmark
        return original(tuner, *args, **kwargs)

    patches.wrap(runtime.Autotuner, "run", run)
    patches.answer(runtime.Autotuner, "check_disk_cache", _without_disk_cache)


def _without_disk_cache(tuner: Any, key: Any, configs: Any, benchmark: Callable[[], None]) -> bool:
    """The GPU machine may have no results on disk yet, and made-up timings must never be stored."""
    benchmark()
    return False


def benchmark_briefly(patches: TracePatches, runtime: ModuleType, testing: ModuleType) -> None:
    def do_bench(
        fn: Callable[[], object],
        warmup: float = 0,
        rep: float = 0,
        grad_to_none: Sequence[Any] | None = None,
        quantiles: Sequence[float] | None = None,
        return_mode: str = "mean",
    ) -> Any:
        """Triton calls the function once, and then many times beside a buffer that it writes to flush the L2 cache."""
        fn()
        flush = runtime.driver.active.get_empty_cache_for_benchmark()
        fn()
        for tensor in grad_to_none or ():
            tensor.grad = None
        fn()
        del flush
        if quantiles is not None:
            return [_MILLISECONDS] * len(quantiles) if len(quantiles) > 1 else _MILLISECONDS
        return [_MILLISECONDS] if return_mode == "all" else _MILLISECONDS

    patches.answer(testing, "do_bench", do_bench)
