"""Checks a dry loop against a real iteration, and learns how code out of its sight changes the variables."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from memest.from_torch.loops.dry.dry_loop import Length, Reading, State
from memest.from_torch.loops.dry.values import Cause
from memest.from_torch.loops.observed import Observed


def learn_rates(observed: Observed, site: str, expected: State, found: State, is_usual: bool) -> set[Hashable]:
    """Returns the variables about which something new is known.

    A count that differs from what was expected in a usual iteration is taken to do so in each. Any other is unknown.
    """
    learned = set[Hashable]()
    for key in sorted(expected.keys() & found.keys(), key=lambda key: not expected[key].counter):
        if learned and not expected[key].counter and any(expected[each].counter for each in learned):
            break  # the dry loop didn't know of a counter, so it may have been wrong about anything else
        (role, before, unknown, counter, is_counted), now = expected[key], found[key].value
        is_known, change = (site, role) in observed.rates, _change(before, now) if is_usual else None
        if unknown is None and not _is_equal(before, now):
            was_just_found = counter and not is_counted and counter[1] in observed.call_counters.get(counter[0], ())
            if was_just_found or (counter and not is_known and _counts_calls(observed, counter, _change(before, now))):
                learned.add(key)
                continue
            if role is None:
                continue
            if change and observed.rates.get((site, role)) == -change:  # the dry loop has since found what counts it
                del observed.rates[site, role]
                learned.add(key)
                continue
            if isinstance(now, Length) and change and (rate := observed.rates.get((site, role))):
                change, is_known = rate + change, False
            observed.rates[site, role] = None if is_known or not change or change < 0 else change
        elif unknown is not None and unknown <= Cause.HIDDEN and not is_known and type(now) is int:
            if change is None or not (change > 0 or unknown == (Cause.HIDDEN if change else Cause.SHAPE)):
                continue
            observed.rates[site, role] = change
        else:
            continue
        learned.add(key)
    observed.changes += len(learned)
    return learned


def with_uneven_growth(expected: State, found: State, before: Mapping[Hashable, int], is_explained: bool) -> State:
    """A container that has grown by another number than was foreseen goes on growing, so it is not given up.

    `is_explained` says that an inner loop had another length, as an episode has. Else the greatest rate counts.
    """
    grown = [key for key in before.keys() & expected.keys() & found.keys() if _has_grown(found[key], before[key])]
    return expected | {
        key: found[key] for key in grown if is_explained or found[key].value.items < expected[key].value.items
    }


def _has_grown(reading: Reading, filled_before: int) -> bool:
    return isinstance(reading.value, Length) and reading.value.filled > filled_before


def needs_checking(expected: Reading, found: Reading) -> bool:
    """A count that rose by one with one call needs no further iteration to be believed."""
    return not (found.counter and type(found.value) is int and expected.value == found.value - 1)


def _counts_calls(observed: Observed, counter: tuple[int, str], change: int | None) -> bool:
    """An attribute that rises when a method is called is taken to count the calls, until that proves wrong."""
    names = observed.call_counters.setdefault(counter[0], set())
    if counter in observed.tried_counters or not change or change < 0:
        names.discard(counter[1])
        return False
    observed.tried_counters.add(counter)
    names.add(counter[1])
    return True


def _is_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Length) and isinstance(second, Length):
        return first.items == second.items
    return bool(first == second) or (first != first and second != second)


def _change(before: Any, now: Any) -> int | None:
    if isinstance(before, Length) and isinstance(now, Length):
        return now.items - before.items if now.can_lengthen and now.items > before.items else None
    if all(isinstance(each, int | float | np.number) and not isinstance(each, bool) for each in (before, now)):
        return int(now - before) if float(before).is_integer() and float(now).is_integer() else None
    return None
