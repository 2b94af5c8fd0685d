"""The functions that make a sparse tensor from its indices and values."""

from __future__ import annotations

from typing import Any

import torch

from memest.from_torch.gpu.operators.choices.registry import Original

# Each one's parts, in order.
CONSTRUCTORS = {
    "sparse_coo_tensor": ("indices", "values"),
    "sparse_compressed_tensor": ("compressed_indices", "plain_indices", "values"),
    **dict.fromkeys(("sparse_csr_tensor", "sparse_bsr_tensor"), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys(("sparse_csc_tensor", "sparse_bsc_tensor"), ("ccol_indices", "row_indices", "values")),
}


def construct(names: tuple[str, ...], original: Original, *args: Any, **kwargs: Any) -> Any:
    """Naming the GPU would start the driver. So the parts are moved first, and the result follows them."""
    device = kwargs.get("device")
    if device is None or not (isinstance(device, int) or torch.device(device).type == "cuda"):
        return original(*args, **kwargs)
    if len(args) + sum(name in kwargs for name in names) < len(names):  # only a size is given
        return original(*args, **kwargs | {"device": "cpu"}).cuda()
    given = [*args[: len(names)], *(kwargs.pop(name) for name in names[len(args) :])]
    parts = [torch.as_tensor(each, device="cuda") for each in given]
    return original(*parts, *args[len(names) :], **kwargs | {"device": None})
