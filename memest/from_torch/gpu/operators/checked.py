"""The ATen operators whose scratch memory was checked against a GPU. calibration/op_db/write_checked.py lists them."""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path

LIST = Path(__file__).with_name("checked.json")

# Other entry points to a checked operator's kernel, most of them newer than the recording.
_SAME_KERNEL = {
    "__lshift": "bitwise_left_shift",
    "__rshift": "bitwise_right_shift",
    "_convolution": "convolution",
    "_foreach_clone": "clone",
    "_foreach_powsum": "_foreach_norm",
    "_fused_adagrad": "_fused_adam",
    "_index_put_impl": "index_put",
    "_linalg_eigvals": "linalg_eig",
    "_scaled_mm_v2": "_scaled_mm",
    "batch_norm_gather_stats": "batch_norm_gather_stats_with_counts",
    "linalg__powsum": "linalg_vector_norm",
}


def family_of(name: str) -> str:
    """An operator's overloads and its in-place form share a kernel, and count as one."""
    name = name.rstrip("_")
    return _SAME_KERNEL.get(name, name)


def is_checked(name: str) -> bool:
    return family_of(name) in _names()


@cache
def _names() -> frozenset[str]:
    return frozenset(json.loads(LIST.read_text())["operators"])
