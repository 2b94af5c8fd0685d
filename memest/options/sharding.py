"""What each choice of `parallel` shards, for the front ends and for advice."""

from __future__ import annotations

from memest.options.table import Options


def uses_zero(options: Options) -> bool:
    return str(options.parallel).startswith("zero")


def shards_weights(options: Options) -> bool:
    return options.parallel in ("fsdp", "zero3")
