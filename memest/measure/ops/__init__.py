"""Each layer as the torch call that its author would have written."""

from memest.measure.ops import (  # noqa: F401  (importing a module registers its operators)
    activations,
    arithmetic,
    creation,
    indexing,
    normalization,
    products,
    recurrent,
    reductions,
    views,
    windows,
)
from memest.measure.ops.registry import OPERATORS, Call

__all__ = ["OPERATORS", "Call"]
