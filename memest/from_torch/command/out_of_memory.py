"""Raises OutOfMemoryError in a script that is ready to catch it, and finds out whether the script then adapts.

A batch finder goes on with a batch that fits. Other code catches the error only to give up, or to skip the work. Its
run then says nothing about what the work needs, so the front end makes another in which nothing is raised.
"""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from operator import le
from types import FrameType
from typing import Any

import torch

from memest.from_torch.command.handlers import Handler, handler_on_stack
from memest.from_torch.gpu.device.card_memory import CardMemory
from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.gpu.record.recording import Refusals
from memest.from_torch.gpu.record.source_lines import is_plumbing, shown_name
from memest.timeline.events import Buffer, Origin
from memest.units import format_size

_WATCHED_FROM = 0.4  # of the memory; below that no request fails, and none decides the need
_FRUITLESS_REPEATS = 3
_MAX_REFUSALS = 500


@dataclass
class _Attempts:
    """What happened under one handler."""

    buffers: list[Buffer] = field(default_factory=list)  # those that were made while the card was well filled
    refused: Counter[tuple[Origin | None, int]] = field(default_factory=Counter)  # by request and by the live bytes
    first_call: tuple[Any, ...] = ()  # the stack at the first allocation of an attempt that follows a refusal
    first_line: str = ""
    retries: int = 0
    was_training: bool = False
    grew: bool = False  # the line that was first refused had been served at smaller sizes
    fell_back: bool = False  # the code did the work in another way
    went_on: bool = False  # with work of the kind that was refused, since the last refusal
    is_fresh: bool = False  # nothing has been allocated since the last refusal

    @property
    def completed(self) -> int:
        """Every refusal but the first has ended a retry."""
        return self.retries - (self.refused.total() - 1)

    def adapted(self, handler: Handler) -> bool:
        count = self.refused.total()
        if (self.fell_back and self.went_on) or self.completed >= count:
            return True
        if len(self.refused) < count:  # it asked for the very same again
            return False
        if self.completed > 0 or (self.grew and handler.expects_it):
            return True
        return self.went_on and (handler.expects_it or self.grew) and (count == 1 or self.was_training)


class OutOfMemory:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._card = recorder, CardMemory(recorder)
        self._attempts: dict[Handler, _Attempts] = defaultdict(_Attempts)
        self._caught: dict[Handler, _Attempts] = {}
        self._fraction, self._watched_from = -1.0, 0.0
        recorder.before_allocation = self._before_allocation

    def _before_allocation(self, buffer: Buffer) -> None:
        recorder = self._recorder
        if (fraction := recorder.allocator_setup.start().fraction) != self._fraction:
            self._fraction, self._watched_from = fraction, _WATCHED_FROM * self._card.cap()
        if self._caught:
            self._follow(buffer)
        is_watched = recorder.live_bytes + buffer.size > self._watched_from and not buffer.optional
        if not is_watched or not (handler := handler_on_stack(sys._getframe())):
            return
        attempts = self._attempts[handler]
        if self._card.serves(buffer):
            attempts.buffers.append(buffer)
            buffer.is_trial = handler in self._caught
        elif self._is_fruitless(attempts):
            recorder.before_allocation, recorder.refusals = None, Refusals(adapted=False)
        else:
            self._note_refusal(handler, attempts, buffer)
            raise torch.OutOfMemoryError(self._message(buffer))

    def _is_fruitless(self, attempts: _Attempts) -> bool:
        """A loop that only tries again would never end."""
        if attempts.fell_back or attempts.completed >= attempts.refused.total():
            return False
        repeats = max(attempts.refused.values(), default=0)
        return repeats >= _FRUITLESS_REPEATS or attempts.refused.total() >= _MAX_REFUSALS

    def _note_refusal(self, handler: Handler, attempts: _Attempts, buffer: Buffer) -> None:
        recorder = self._recorder
        if handler not in self._caught:
            attempts.grew = handler.may_repeat and self._grew(buffer)
            attempts.was_training = any(phase == "backward" for _, _, _, phase in recorder.events) or (
                torch.is_grad_enabled() and bool(recorder.layers.calls)
            )
            for earlier in attempts.buffers:
                earlier.is_trial = True
        self._caught[handler] = attempts
        attempts.refused[buffer.origin, recorder.live_bytes] += 1
        attempts.went_on, attempts.is_fresh = False, True
        recorder.abandon_operator(buffer)
        recorder.empty_cache()  # the allocator gives back its cache before it gives up
        recorder.asked_about_card = True
        self._sum_up()

    def _grew(self, refused: Buffer) -> bool:
        """Whether the same operator on the same line has made this tensor before, at a smaller size."""
        if not (origin := refused.origin):
            return False
        made = {x.origin for _, x, _, _ in self._recorder.events if x.origin and x.origin[:2] == origin[:2]}
        if not origin.shape:  # a kernel's scratch memory
            return bool(made)
        shapes = {each.shape for each in made if len(each.shape) == len(origin.shape)}
        return any(shape != origin.shape and all(map(le, shape, origin.shape)) for shape in shapes)

    def _follow(self, buffer: Buffer) -> None:
        """Watches what the code does after a refusal."""
        line, changed = buffer.origin.source if buffer.origin else "", False
        for handler, attempts in self._caught.items():
            if not attempts.went_on and (self._recorder.phase == "backward" or not attempts.was_training):
                attempts.went_on = changed = True
            if not attempts.is_fresh and line != attempts.first_line and attempts.first_call:
                continue
            is_retry = handler_on_stack(sys._getframe()) == handler
            if is_retry and not attempts.first_call:
                attempts.first_call, attempts.first_line = _calls(sys._getframe(), buffer), line
            if is_retry and attempts.first_call == _calls(sys._getframe(), buffer):
                attempts.retries, changed = attempts.retries + 1, True
            elif attempts.is_fresh and not is_retry and (_is_being_handled() or _is_second_choice(handler)):
                attempts.fell_back = changed = True
            attempts.is_fresh = False
        if changed:
            self._sum_up()

    def _sum_up(self) -> None:
        handlers = self._caught
        self._recorder.refusals = Refusals(
            adapted=all(attempts.adapted(handler) for handler, attempts in handlers.items()),
            searched_upwards=all(attempts.grew for attempts in handlers.values()),
            times=sum(attempts.refused.total() for attempts in handlers.values()),
            caught_at=tuple(f"{shown_name(handler.path)}:{handler.line}" for handler in handlers),
        )

    def _message(self, buffer: Buffer) -> str:
        """Libraries know the error by the first sentence."""
        free, total = map(format_size, self._card.free_and_total())
        asked = f"CUDA out of memory. Tried to allocate {format_size(buffer.size)}."
        return f"{asked} GPU 0 has a total capacity of {total} of which {free} is free."


def _calls(frame: FrameType | None, buffer: Buffer) -> tuple[Any, ...]:
    calls: list[Any] = [buffer.origin and buffer.origin.operator]
    while frame:
        if not is_plumbing(frame.f_code.co_filename):
            calls += frame.f_code, frame.f_lasti
        frame = frame.f_back
    return tuple(calls)


def _is_being_handled() -> bool:
    return isinstance(sys.exception(), torch.OutOfMemoryError)


def _is_second_choice(handler: Handler) -> bool:
    """Code that expects the error may leave its `except` clause first, so that the traceback lets go of the tensors."""
    return handler.expects_it and not handler.may_repeat
