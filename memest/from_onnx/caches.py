"""Keeps recent results, because `fit` and advice come back to the same batches under many options."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, TypeVar, cast

from memest.options import Options

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Stage:
    ignores: frozenset[str]  # the settings that can't change its result, so a new setting is safe without being listed
    kept: int  # how many results are kept


PASSES = Stage(frozenset(("optimizer", "allocator", "gpu", "memory", "context", "margin", "given")), kept=6)
LAYERS = Stage(PASSES.ignores | {"loss", "freeze", "checkpoint", "accumulate", "ema", "workspace_limit"}, kept=3)
_GUESSES = {"tied_embeddings", "dropout", "inplace", "hold_variables", "folded_batch_norm", "attention"}
SHAPES = Stage(LAYERS.ignores | _GUESSES | {"mode", "precision", "memory_format", "arena"}, kept=6)


class Recent:
    def __init__(self) -> None:
        self._results: dict[Stage, dict[str, Any]] = {}

    def get(self, stage: Stage, options: Options, compute: Callable[[], Result], also: object = None) -> Result:
        """`also` is whatever else the result depends on."""
        key = repr([also, *(getattr(options, each.name) for each in fields(options) if each.name not in stage.ignores)])
        results = self._results.setdefault(stage, {})
        results[key] = results.pop(key) if key in results else compute()
        if len(results) > stage.kept:
            del results[next(iter(results))]
        return cast(Result, results[key])
