"""Finds the variables that a signal's handler or another thread may set between any two steps."""

from __future__ import annotations

import dis
import signal
import sys
import threading
import traceback
from functools import cache
from types import CodeType

from memest.from_torch.loops.observed import is_users

_STORES = ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF")


def names_set_at_any_time() -> frozenset[str]:
    functions = [signal.getsignal(each) for each in signal.valid_signals()]
    functions += [each.function for each in threading.enumerate() if isinstance(each, threading.Timer)]
    codes = [code for each in functions if (code := getattr(each, "__code__", None))]
    # This thread's own frame must not get into a variable: that cycle would keep its callers' tensors alive.
    for thread in sys._current_frames().keys() - {threading.get_ident(), threading.main_thread().ident}:
        if frame := sys._current_frames().get(thread):
            codes += [each.f_code for each, _ in traceback.walk_stack(frame)]
    return frozenset().union(*(_names_stored_by(code) for code in codes if is_users(code.co_filename)))


@cache
def _names_stored_by(code: CodeType) -> frozenset[str]:
    return frozenset(each.argval for each in dis.get_instructions(code) if each.opname in _STORES)
