"""Turns an operator's tiny samples into cases of tens of megabytes. This runs on the GPU."""

from __future__ import annotations

import copy
import itertools
import json
import random
import time
from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import torch

from calibration.op_db import arguments
from calibration.op_db.arguments import descriptions, encode, with_values
from calibration.op_db.running import function_of, inputs_of, op_infos, run_case

# The bytes that a case should reach with its inputs, and its first factor. No rule is fitted to the second set.
SIZES = {"fitted": (12 << 20, 2), "held-out": (48 << 20, 5)}
_SEEDS = {"fitted": "fitted", "held-out": "held-out 2"}  # they pick the samples
VARIANTS = {
    "fitted": [
        *["plain"] * 6,
        *["plain permuted", "plain sliced", "half", "half permuted", "integer", "complex", "in place", "deterministic"],
    ],
    "held-out": ["plain", "plain", "plain permuted", "half"],
}
_DTYPES = {
    "half": (torch.bfloat16, torch.float16),
    "integer": (torch.int32, torch.int64),
    "complex": (torch.complex64,),
}
_ANY_DTYPE = (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.complex64, torch.bool)
_MAX_SAMPLES, _SLOW_SECONDS, _LEAST_BYTES = 120, 0.5, 1 << 20
_KEEPS_KERNEL = ("conv", "pool", "fold")  # a window that grew with the image would be like no real one


def cases_of(name: str, sizes: str) -> Iterator[dict]:
    """Each variant takes another of the samples, as long as there are any."""
    info, chance, seen = op_infos()[name], random.Random(name + _SEEDS[sizes]), set()
    supported, pools = info.supported_dtypes("cuda"), {}
    for turn, variant in enumerate(VARIANTS[sizes]):
        dtype = next((each for each in _DTYPES.get(variant.split()[0], _ANY_DTYPE) if each in supported), None)
        if dtype is None or (variant == "in place" and not info.inplace_variant):
            continue
        key = (
            dtype,
            variant != "in place" and info.supports_autograd and dtype in info.supported_backward_dtypes("cuda"),
        )
        if key not in pools:
            pools[key] = _samples(info, *key, chance)
        for _ in range(min(3, len(pools[key]))):
            pools[key].append(pools[key].pop(0))
            case = {"name": name, "variant": variant, "arguments": copy.deepcopy(pools[key][-1])}
            for each in descriptions(case["arguments"]):
                each.update({"layout": variant.split()[-1]} if variant.endswith(("permuted", "sliced")) else {})
            if large := _enlarged(case, turn, *SIZES[sizes]):
                if (text := json.dumps(large)) not in seen:
                    seen.add(text)
                    yield large
                break


def _samples(info: Any, dtype: torch.dtype, with_gradients: bool, chance: random.Random) -> list[list]:
    """In random order, but with those of one kind (the same ranks and options) as far apart as can be."""
    kinds: dict[str, list[list]] = {}
    requires_grad = with_gradients and (dtype.is_floating_point or dtype.is_complex)
    for sample in itertools.islice(
        info.sample_inputs(arguments.DEVICE, dtype, requires_grad=requires_grad), _MAX_SAMPLES
    ):
        call = [[sample.input, *sample.args], sample.kwargs]
        try:
            counts = [prod(each["shape"]) for each in descriptions(encode(call, arguments.outline))]
            if not counts or (min(counts) > 0 and max(counts) > 1):
                kind = json.dumps(encode(call, lambda x: {"rank": x.dim()}))
                kinds.setdefault("".join(each for each in kind if not each.isdigit()), []).append(call)
        except TypeError:
            continue
    groups = chance.sample(list(kinds.values()), len(kinds))
    rounds = itertools.zip_longest(*(chance.sample(group, len(group)) for group in groups))
    found = []
    for call in itertools.islice(filter(None, itertools.chain(*rounds)), 16):
        try:
            found.append(encode(call, with_values))
        except TypeError:
            continue
    return found


def _enlarged(case: dict, turn: int, target: int, factor: int) -> dict | None:
    """Tries one way of scaling after another, until the operator accepts the result and its memory grows."""
    for dominant in (False, True) if "linalg" in case["name"] or "chol" in case["name"] else (False,):
        for each in descriptions(case["arguments"]) if dominant else ():
            each.update({"dominant": True} if each["dtype"].startswith(("float", "complex")) else {})
        for axes, numbers in _scalings(case, turn):
            if found := _grown(lambda by, how=(axes, numbers): _scaled(case, *how, by), target, factor):
                return found
    return None


def _scalings(case: dict, turn: int) -> Iterator[tuple[Callable[[int, int], bool], Callable[[int, bool], bool]]]:
    """Which axes grow, by their place and size, and which integers do, by their value and whether a list holds them."""
    sizes = sorted({size for each in descriptions(case["arguments"]) for size in each["shape"] if size > 1})
    every = [
        lambda value, listed: False,
        lambda value, listed: listed and value > 1,
        lambda value, listed: value > 2,
        lambda value, listed: value > 1,
    ]
    if not any(word in case["name"] for word in _KEEPS_KERNEL):
        for numbers in every[1:] + every[:1] if turn % 2 else every:
            yield (lambda axis, size: size > 1), numbers
    first = next(descriptions(case["arguments"]), {"shape": []})["shape"][:1]
    yield (lambda axis, size: axis == 0 and [size] == first), every[0]
    for chosen in sizes[::-1][:3]:
        yield (lambda axis, size, chosen=chosen: size == chosen), every[0]
        yield (lambda axis, size, chosen=chosen: size == chosen), (lambda value, listed, chosen=chosen: value == chosen)


def _scaled(case: dict, axes: Callable[[int, int], bool], numbers: Callable[[int, bool], bool], by: int) -> dict:
    def scale(item: Any, listed: bool) -> Any:
        if isinstance(item, dict) and "shape" in item:
            return item | {
                "shape": [size * by if axes(axis, size) else size for axis, size in enumerate(item["shape"])]
            }
        if isinstance(item, dict):
            return {key: each if key in ("dim", "dims") else scale(each, False) for key, each in item.items()}
        if isinstance(item, list):
            return [scale(each, True) for each in item]
        return item * by if type(item) is int and numbers(item, listed) else item

    args, kwargs = case["arguments"]
    return case | {"arguments": [[scale(each, False) for each in args], scale(kwargs, False)]}


def _grown(scaled: Callable[[int], dict], target: int, factor: int) -> dict | None:
    found, size = None, 0
    if not _indices_are_valid(scaled(factor)):
        return None
    while size < target and factor < 1 << 26:
        case, before, start = scaled(factor), size, time.time()
        try:
            size = _bytes_needed(case)
        except Exception:
            torch.cuda.synchronize()  # raises if the device is broken, which ends this worker
            break
        found = case if size >= _LEAST_BYTES else None
        if not size or (found and time.time() - start > _SLOW_SECONDS):
            break
        factor = (
            factor * 4 + 1
            if size < 1 << 15 and size <= 2 * before
            else factor * 2
            if size < target / 16
            else factor * 3 // 2
        )
    return found


def _indices_are_valid(case: dict) -> bool:
    """An index that is out of range breaks the CUDA context, so such calls are tried on the CPU first."""
    if not any(each["dtype"].startswith("int") for each in descriptions(case["arguments"])):
        return True
    try:
        args, kwargs = inputs_of(case, "cpu")
        function_of(case)(*args, **kwargs)
    except NotImplementedError:
        return True
    except Exception as error:
        return "device" in str(error)
    return True


def _bytes_needed(case: dict) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    inputs = inputs_of(case)
    torch.cuda.reset_peak_memory_stats()
    run_case(case, *inputs)
    return torch.cuda.max_memory_allocated() - before
