"""Gets an operator's results from its rule or its meta kernel, and says so when it has neither."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from memest.from_torch.gpu.operator_facts import Facts
from memest.from_torch.gpu.operators.kernel import Kernel
from memest.from_torch.gpu.private import has_kernel, return_types, tree_map_only
from memest.from_torch.gpu.tensors import META, tensors_in
from memest.from_torch.gpu.values.values import can_carry
from memest.notes import Note

if TYPE_CHECKING:
    from memest.from_torch.gpu.dispatching.dispatch import Dispatch

# Their operators allocate nothing but their results, or have a rule that says what else. Adapters add to it.
KNOWN_NAMESPACES = {"aten", "prims", "c10d", "_c10d_functional", "_dtensor", "fsdp", "inductor"}
_NO_KERNEL = ("no fake impl", "no abstract impl", "Meta kernel", "'Meta' backend", "meta tensor")
_CUSTOM = "{} at {} is a custom operator. Its results are counted, but not the memory that it uses while it runs."
_DENSE_TWINS: dict[str, Callable[..., Tensor]] = {
    "_sparse_addmm": torch.addmm,
    **dict.fromkeys(("_to_dense", "_to_sparse", "_coalesce", "sparse_mask"), lambda x, *_, **__: torch.empty_like(x)),
}
_KEEPS_LAYOUT = {"_foreach_sqrt", "_foreach_neg", "_foreach_abs", "_foreach_reciprocal", "_foreach_sign"}


def run(dispatch: Dispatch, facts: Facts, kernel: Kernel, args: Any, kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """Returns the result, and whether it is sure. An unsure call is reported each time, with its line."""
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
    if facts.label.partition("::")[0] in KNOWN_NAMESPACES:
        return result, True
    recorder.doubt(Note(_CUSTOM, facts.label, recorder.lines.place()))
    return result, False


def run_sparse(dispatch: Dispatch, facts: Facts, args: Any, kwargs: dict[str, Any]) -> Any:
    """A sparse tensor's size is its number of values, which meta kernels don't work out. Dense results are counted."""
    recorder = dispatch.recorder
    recorder.doubt(Note("The memory of sparse tensors is not counted, as at {}.", recorder.lines.place()))
    if facts.name.endswith("_") and facts.writes:
        return args[0] if return_types(facts.func) else None
    try:
        result = facts.func(*args, **kwargs)
    except (NotImplementedError, RuntimeError):
        dense_args, dense_kwargs = tree_map_only(Tensor, _dense, (args, kwargs))
        twin = _DENSE_TWINS.get(facts.name)
        result = twin(*dense_args, **dense_kwargs) if twin else facts.func(*dense_args, **dense_kwargs)
    for each in tensors_in(result):
        if each.is_meta and each.layout == torch.strided and not recorder.block_of(each):
            dispatch.adopt(each, facts.name)
    return result


def _dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout == torch.strided else torch.empty(tensor.shape, dtype=tensor.dtype, device=META)


def _without_meta_kernel(dispatch: Dispatch, facts: Facts, args: Any, kwargs: dict[str, Any]) -> tuple[Any, str]:
    inputs = tensors_in([args, list(kwargs.values())])
    if facts.writes and facts.name.endswith("_"):
        return args[0] if return_types(facts.func) else None, "The memory that it uses while it runs is not counted."
    runs_on_cpu = any(has_kernel(facts.func, key) for key in ("CPU", "CompositeExplicitAutograd"))
    if runs_on_cpu and not facts.writes and all(map(can_carry, inputs)):
        try:
            on_cpu = dispatch.values.call_of(facts.func, args, kwargs).run()
        except (RuntimeError, IndexError, ValueError):
            pass
        else:
            result = tree_map_only(Tensor, lambda each: torch.empty_like(each, device=META), on_cpu)
            return result, "Its results have the sizes that they have on the CPU. Its workspace is not counted."
    like = next((each for each in inputs if each.is_meta), torch.empty(0, device=META))
    guesses: dict[str, Callable[[], Any]] = {
        "Tensor": lambda: torch.empty_like(like),
        "List[Tensor]": lambda: [torch.empty_like(like)],
    }
    results = [guesses.get(kind, int)() for kind in return_types(facts.func)]
    how = "Each result is taken to be as large as its first input. Register a fake kernel for it to get the true size."
    return results[0] if len(results) == 1 else tuple(results) or None, how
