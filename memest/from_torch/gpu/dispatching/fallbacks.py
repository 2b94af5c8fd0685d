"""Gets an operator's results from its rule or its meta kernel, and says so when it has neither."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operator_facts import Facts
from memest.from_torch.gpu.operators.kernel import Kernel
from memest.from_torch.gpu.operators.layouts import iterated
from memest.from_torch.gpu.private import has_kernel, return_types, tree_map_only
from memest.from_torch.gpu.tensors import META, tensors_in
from memest.from_torch.gpu.values.values import can_carry
from memest.notes import Note
from memest.units import MIB

if TYPE_CHECKING:
    from memest.from_torch.gpu.dispatching.dispatch import Dispatch

# Their operators allocate nothing but their results, or have a rule that says what else. Adapters add to it.
KNOWN_NAMESPACES = {"aten", "prims", "c10d", "_c10d_functional", "_dtensor", "fsdp", "inductor"}
_NO_KERNEL = ("no fake impl", "no abstract impl", "Meta kernel", "'Meta' backend", "meta tensor")
LARGE_BYTES = 16 * MIB  # of a call's tensors together. Scratch for fewer is lost in the margin.
MEASURE = "Measure the job on a GPU with `memest verify`, or leave room for it."
_CUSTOM = "{} at {} is a custom operator. Its results are counted, but not the memory that it uses while it runs. {}"
_UNCHECKED = "{} at {} works on large tensors, and the scratch memory of its CUDA kernel is not known. {}"
_KEEPS_LAYOUT = {"_foreach_sqrt", "_foreach_neg", "_foreach_abs", "_foreach_reciprocal", "_foreach_sign"}


def run(dispatch: Dispatch, facts: Facts, kernel: Kernel, args: Any, kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """Returns the result, and whether it is sure. An unsure call is reported each time, with its line."""
    result, is_sure = _results(dispatch, facts, kernel, args, kwargs)
    if is_sure and facts.may_hide_scratch:
        tensors = {id(each): each for each in tensors_in([args, list(kwargs.values()), result])}
        if sum(each.nbytes for each in tensors.values()) >= LARGE_BYTES:
            place = dispatch.recorder.lines.place()
            dispatch.recorder.doubt(Note(_UNCHECKED, facts.label, place, MEASURE))
            return result, False
    return result, is_sure


def _results(dispatch: Dispatch, facts: Facts, kernel: Kernel, args: Any, kwargs: dict[str, Any]) -> tuple[Any, bool]:
    recorder = dispatch.recorder
    if facts.rule:
        return facts.rule(kernel, *args, **kwargs), True
    # The meta kernels of an optimizer's operators are written in Python, and take a millisecond for each tensor.
    if facts.name.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_amp_foreach")) and facts.name.endswith("_"):
        return None, True
    if facts.name in _KEEPS_LAYOUT and all(each.is_floating_point() for each in args[0]):
        return [torch.empty_like(each) for each in args[0]], True
    try:
        result = kernel.run()
    except (NotImplementedError, RuntimeError) as error:
        if not isinstance(error, NotImplementedError) and not any(text in str(error) for text in _NO_KERNEL):
            raise
        result, how = _without_meta_kernel(dispatch, facts, args, kwargs)
        note = Note("{} at {} can't run without data. {}", facts.label, recorder.lines.place(), how)
        recorder.doubt(note)
        return result, False
    if facts.operands and isinstance(result, Tensor) and result.dim() > 1 and result.numel():
        result = iterated(result, [args[at] for at in facts.operands if at < len(args)])
    if facts.label.partition("::")[0] in KNOWN_NAMESPACES:
        return result, True
    recorder.doubt(Note(_CUSTOM, facts.label, recorder.lines.place(), MEASURE))
    return result, False


def _without_meta_kernel(dispatch: Dispatch, facts: Facts, args: Any, kwargs: dict[str, Any]) -> tuple[Any, str]:
    inputs = tensors_in([args, list(kwargs.values())])
    if facts.writes and facts.name.endswith("_"):
        return args[0] if return_types(facts.func) else None, f"Its workspace is not counted. {MEASURE}"
    runs_on_cpu = any(has_kernel(facts.func, key) for key in ("CPU", "CompositeExplicitAutograd"))
    if runs_on_cpu and not facts.writes and all(map(can_carry, inputs)):
        try:
            on_cpu = dispatch.values.call_of(facts.func, args, kwargs).run()
        except (RuntimeError, IndexError, ValueError):
            pass
        else:
            result = tree_map_only(Tensor, lambda each: torch.empty_like(each, device=META), on_cpu)
            return result, f"Its results have their sizes on the CPU, and its workspace is not counted. {MEASURE}"
    like = next((each for each in inputs if each.is_meta), torch.empty(0, device=META))
    guesses: dict[str, Callable[[], Any]] = {
        "Tensor": lambda: torch.empty_like(like),
        "List[Tensor]": lambda: [torch.empty_like(like)],
    }
    results = [guesses.get(kind, int)() for kind in return_types(facts.func)]
    how = "Each result is taken to be as large as its first input. Register a fake kernel for it to get the true size."
    return results[0] if len(results) == 1 else tuple(results) or None, how
