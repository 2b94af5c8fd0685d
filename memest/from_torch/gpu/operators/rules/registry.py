"""The table of kernel rules.

A rule takes a Kernel and then the operator's arguments, as plain meta tensors. It allocates as the CUDA kernel does,
and returns the operator's results. It reads only shapes, strides, dtypes and scalars, so its effects can be cached.
An operator with no rule allocates the results of its meta kernel and nothing else.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from memest.from_torch.gpu.operators.kernel import Kernel
from memest.from_torch.gpu.operators.layouts import layout_of
from memest.from_torch.gpu.private import OpOverload, functional_form, label_of, written_arguments
from memest.from_torch.gpu.spare_key import InnerMode
from memest.from_torch.gpu.tensors import tensors_in
from memest.kernels.memory import copy_size, holding
from memest.registry import Registry

RULES = Registry()  # ATen's are named as "sum.dim_IntList", and any others as "namespace::name"
rule = RULES.register


def rule_for(operator: OpOverload) -> Callable[..., Any] | None:
    if found := RULES.get(label_of(operator).removeprefix("aten::")):
        return found
    functional = functional_form(operator)
    return partial(_into_outputs, functional) if functional and rule_for(functional) else None


def _into_outputs(functional: OpOverload, kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    """A call with `out=` has the scratch of the form that returns new tensors."""
    outputs = {name: kwargs.pop(name) for _, name in written_arguments(kernel.op)}
    with kernel.inner_call(functional, args, kwargs):
        results = tensors_in(RULES[label_of(functional).removeprefix("aten::")](kernel, *args, **kwargs))
    kernel.forget(result for result, output in zip(results, tensors_in(list(outputs.values()))) if output.numel())
    del results
    return kernel.run()


def meta_results(kernel: Kernel) -> Any:
    """Allocates the meta kernel's results, in order."""
    results = kernel.run()
    kernel.allocate(*tensors_in(results))
    return results


def inner_calls(kernel: Kernel) -> InnerMode:
    """In this `with` block, the operators that a rule calls allocate as they would on the GPU."""

    def run(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with kernel.inner_call(operator, args, kwargs):
            result = inner(kernel, *args, **kwargs) if (inner := rule_for(operator)) else kernel.run()
        kernel.allocate(*(x for x in tensors_in(result) if x.numel()))  # an empty one may yet be resized
        return result

    return InnerMode(run)


def copies(kernel: Kernel, *tensors: Tensor | None, channels_last: bool = False) -> holding:
    """Holds a contiguous copy of each tensor that isn't contiguous, for a `with` block."""
    return holding(kernel, *(copy_size(layout_of(x), channels_last) for x in tensors if x is not None))
