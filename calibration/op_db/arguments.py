"""A call's arguments as JSON, and back. A recording then holds its own inputs, whichever release reads it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import torch
from torch import Tensor

from memest.kernels.layout import dense

DEVICE = "cuda"
_NAMED = (torch.dtype, torch.layout, torch.memory_format)


def name_of(item: Any) -> str:
    return str(item).removeprefix("torch.")


def tensor(*shape: int, dtype: str = "float32", **details: Any) -> dict:
    """Describes a tensor. Its values lie in `range`, and may be `sorted`, or `dominant`: a positive definite matrix.

    `layout` is "permuted" or "sliced", unless `strides` are given. `grad` and `cpu` are flags.
    """
    return {"shape": list(shape), "dtype": dtype, **details}


def encode(item: Any, describe: Callable[[Tensor], dict]) -> Any:
    if isinstance(item, Tensor):
        return describe(item)
    if isinstance(item, torch.device) or (isinstance(item, str) and item.partition(":")[0] == DEVICE):
        return {"device": "cpu" if torch.device(item).type != DEVICE else "gpu"}
    if item is None or isinstance(item, bool | int | float | str):
        return item
    if isinstance(item, list | tuple):
        parts = [encode(each, describe) for each in item]
        return parts if isinstance(item, list) else {"tuple": parts}
    if isinstance(item, dict):
        return {"dict": {name: encode(each, describe) for name, each in item.items()}}
    if isinstance(item, _NAMED):
        return {"torch": name_of(item)}
    if isinstance(item, complex):
        return {"complex": [item.real, item.imag]}
    if isinstance(item, slice):
        return {"slice": [item.start, item.stop, item.step]}
    if item is Ellipsis:
        return {"ellipsis": True}
    raise TypeError(f"A {type(item).__name__} can't be recorded.")


def decode(item: Any, make: Callable[[dict], Tensor]) -> Any:
    if isinstance(item, list):
        return [decode(each, make) for each in item]
    if not isinstance(item, dict):
        return item
    if "shape" in item:
        return make(item)
    ((kind, content),) = item.items()
    return {
        "tuple": lambda: tuple(decode(content, make)),
        "dict": lambda: {name: decode(each, make) for name, each in content.items()},
        "device": lambda: torch.device(DEVICE if content == "gpu" else "cpu"),
        "torch": lambda: getattr(torch, content),
        "complex": lambda: complex(*content),
        "slice": lambda: slice(*content),
        "ellipsis": lambda: Ellipsis,
    }[kind]()


def descriptions(item: Any) -> Iterator[dict]:
    """The tensors among encoded arguments."""
    if isinstance(item, dict) and "shape" in item:
        yield item
    elif isinstance(item, list | dict):
        for each in item.values() if isinstance(item, dict) else item:
            yield from descriptions(each)


def outline(x: Tensor) -> dict:
    """All that decides a kernel's memory, unless it reads values."""
    found = tensor(*([] if x.is_nested else x.shape), dtype=name_of(x.dtype))
    if x.layout != torch.strided or x.is_nested:
        return found | {"special": "nested" if x.is_nested else name_of(x.layout)}
    flags = {"cpu": x.device.type != DEVICE, "conj": x.is_conj(), "neg": x.is_neg()}
    strides = {} if x.stride() == dense(tuple(x.shape), "").strides else {"strides": list(x.stride())}
    return found | strides | {name: True for name, is_set in flags.items() if is_set}


def with_values(x: Tensor) -> dict:
    if x.layout != torch.strided or x.is_nested:
        raise TypeError("Only dense samples are enlarged.")
    found = {key: each for key, each in outline(x).items() if key != "strides"}
    values = x.detach().cpu().resolve_conj().flatten()
    values = (values.real if x.is_complex() else values).double().nan_to_num(0, 1, -1)
    if len(values):
        found["range"] = [round(values.min().item(), 3), round(values.max().item(), 3)]
    if x.dim() == 1 and not x.is_floating_point() and bool((values.diff() >= 0).all()):
        found["sorted"] = True
    return found | ({"grad": True} if x.requires_grad else {})


def blank(described: dict, device: str | None = None) -> Tensor:
    shape, layout = described["shape"], described.get("layout")
    where = {"dtype": getattr(torch, described["dtype"]), "device": "cpu" if "cpu" in described else device or DEVICE}
    if "strides" in described:
        x = torch.empty_strided(shape, described["strides"], **where)
    elif layout == "sliced" and shape:
        x = torch.empty((*shape[:-1], 2 * shape[-1]), **where)[..., ::2]
    elif layout == "permuted" and len(shape) > 1:  # channels-last for images, and a transpose for the rest
        moved = 1 if len(shape) > 2 else 0
        x = torch.empty((*shape[:moved], *shape[moved + 1 :], shape[moved]), **where).movedim(-1, moved)
    else:
        x = torch.empty(shape, **where)
    x = x.conj() if "conj" in described else x
    return x._neg_view() if "neg" in described else x


def filled(described: dict, device: str | None = None) -> Tensor:
    """Integers go round their range, so that a size which follows from them is the same on every machine."""
    x, shape, (low, high) = blank(described, device), described["shape"], described.get("range", (0, 1))
    if "dominant" in described and len(shape) > 1:
        noise = torch.rand(shape, device=x.device) / max(shape[-2:])
        x.copy_((noise + noise.mT if shape[-1] == shape[-2] else noise) + 3 * torch.eye(*shape[-2:], device=x.device))
    elif x.is_floating_point() or x.is_complex():
        x.copy_(torch.empty(shape, device=x.device).uniform_(low, high))
    elif count := prod(shape):
        places, span = torch.arange(count, device=x.device).view(shape), int(high - low) + 1
        x.copy_((places * span // count if "sorted" in described else places % span) + int(low))
    return x.requires_grad_("grad" in described)
