"""Tells a number that the script sets, such as its batch size, from one that its data happens to have."""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Iterator, Sequence
from itertools import chain, islice, repeat
from traceback import walk_stack
from types import CodeType, FrameType, ModuleType
from typing import Any

from memest.from_torch.gpu.record.own_code import is_own_file
from memest.from_torch.gpu.record.source_lines import is_plumbing
from memest.patching.frames import variables_of
from memest.patching.rewritten import WATCHER

_MAX_DEPTH = 3  # as in `self.config.batch_size`
_MAX_MEMBERS = 256


def is_a_setting(number: int) -> bool:
    """Whether the running functions have it as a constant, an argument or a global, or in an object that is one."""
    given = (each for frame in _frames() for each in chain(_written_in(frame.f_code), _given_to(frame)))
    return any(_holds(each, number, _MAX_DEPTH) for each in given)


def is_a_shape_from_settings(shape: Sequence[int]) -> bool:
    """Only the calling function counts, since the longest sample could equal some number further up by chance.

    The number of rows must have a name, as a batch size has and the length of one sample may not.
    """
    if (frame := next(_frames(), None)) is None:
        return False
    named = [*_given_to(frame)]
    choices = chain([named], repeat([*named, *frame.f_code.co_consts]))
    return all(any(_holds(each, size, _MAX_DEPTH) for each in given) for size, given in zip(shape, choices))


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in walk_stack(sys._getframe()) if not is_plumbing(frame.f_code.co_filename))


def _written_in(code: CodeType) -> Iterator[Any]:
    yield from code.co_consts
    yield from (each.arg for each in dis.get_instructions(code) if each.opname in ("BUILD_LIST", "BUILD_TUPLE"))


def _given_to(frame: FrameType) -> Iterator[Any]:
    """Its other local variables may follow from the data."""
    code, variables = frame.f_code, variables_of(frame)
    yield from (frame.f_globals.get(name) for name in code.co_names if name != WATCHER)
    yield from (variables.get(name) for name in (*inspect.getargs(code).args, *code.co_freevars))


def _holds(value: Any, number: int, depth: int) -> bool:
    if type(value) is int or not depth:
        return type(value) is int and value == number
    if isinstance(value, ModuleType) and not is_own_file(vars(value).get("__file__") or "<frozen"):
        return False
    members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return any(_holds(each, number, depth - 1) for each in islice(members.values(), _MAX_MEMBERS))
