"""Keeps recent results, because `fit` and advice come back to the same batches under many options."""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, TypeVar, cast

from memest.options import Options

Result = TypeVar("Result")

LARGE_GRAPH = 20_000  # nodes; past this, a simulation takes seconds and over 50 MiB
CACHED_GRAPH = 10_000  # nodes; past this, only the last batch's results are kept


@dataclass(frozen=True, eq=False)
class Stage:
    ignores: frozenset[str]  # the settings that can't change its result, so a new setting is safe without being listed
    kept: int  # how many results are kept


PASSES = Stage(frozenset(("optimizer", "allocator", "gpu", "memory", "context", "margin", "given")), kept=6)
LAYERS = Stage(PASSES.ignores | {"loss", "freeze", "checkpoint", "accumulate", "ema", "workspace_limit"}, kept=3)
_GUESSES = {"tied_embeddings", "dropout", "inplace", "hold_variables", "folded_batch_norm", "attention"}
SHAPES = Stage(LAYERS.ignores | _GUESSES | {"mode", "precision", "memory_format", "arena"}, kept=6)


class Recent:
    def __init__(self, is_sparing: bool = False) -> None:
        """A sparing one keeps only the last result, and drops that before it makes the next."""
        self._is_sparing = is_sparing
        self._results: dict[Stage, dict[str, Any]] = {}

    def get(self, stage: Stage, options: Options, compute: Callable[[], Result], also: object = None) -> Result:
        """`also` is whatever else the result depends on."""
        key = repr([also, *(getattr(options, each.name) for each in fields(options) if each.name not in stage.ignores)])
        results = self._results.setdefault(stage, {})
        if self._is_sparing and results and key not in results:
            results.clear()
            gc.collect()  # a device and its tensors refer to each other
        results[key] = results.pop(key) if key in results else compute()
        if len(results) > stage.kept:
            del results[next(iter(results))]
        return cast(Result, results[key])
