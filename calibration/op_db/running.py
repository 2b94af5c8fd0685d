"""Runs one case, forward and backward. The same code runs on a GPU and on memest's pretend one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from calibration.op_db.arguments import blank, decode, descriptions, filled, name_of, tensor
from calibration.op_db.programs import FUNCTIONS


@cache
def op_infos() -> dict[str, Any]:
    from torch.testing._internal import common_methods_invocations as samples

    lists = ("op_db", *(name for name in vars(samples) if name.startswith("foreach_") and name.endswith("_op_db")))
    return {info.full_name: info for name in lists for info in getattr(samples, name)}


def function_of(case: dict) -> Callable[..., Any]:
    if case["name"] in FUNCTIONS:
        return FUNCTIONS[case["name"]]
    info = op_infos()[case["name"]]
    return info.inplace_variant if "in place" in case["variant"] else info.op or info.method_variant


def leaves(item: Any) -> list[Tensor]:
    if isinstance(item, list | tuple | dict):
        return [x for each in (item.values() if isinstance(item, dict) else item) for x in leaves(each)]
    return [item] if isinstance(item, Tensor) else []


@contextmanager
def switches(variant: str) -> Iterator[None]:
    torch.use_deterministic_algorithms("deterministic" in variant, warn_only="strictly" not in variant)
    torch._C._set_cudnn_enabled("no cudnn" not in variant)  # importing op_db locks the public switch
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch._C._set_cudnn_enabled(True)


def inputs_of(case: dict, device: str | None = None) -> tuple[list, dict]:
    args, kwargs = decode(case["arguments"], lambda each: filled(each, device))
    return args, kwargs


def run_case(case: dict, args: list, kwargs: dict, mark: Callable[[], None] = lambda: None) -> None:
    """Calls `mark` before the forward pass, after it, and after the backward pass."""
    function, layout = function_of(case), next(descriptions(case["arguments"]), {}).get("layout")
    sources = [x for x in leaves([args, kwargs]) if x.requires_grad]
    with switches(case["variant"]):
        mark()
        results = leaves(function(*args, **kwargs))
        mark()
        outputs = [y for y in results if y.requires_grad and y.layout == torch.strided and not y.is_nested]
        if outputs and sources:
            gradients = [blank(tensor(*y.shape, dtype=name_of(y.dtype), layout=layout)).zero_() for y in outputs]
            results += torch.autograd.grad(outputs, sources, gradients, allow_unused=True)
        mark()
