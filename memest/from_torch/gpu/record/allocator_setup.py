"""Follows the settings of PyTorch's allocator through a trace."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace

from memest.from_torch.gpu.record.source_lines import Place
from memest.notes import Note, Text
from memest.timeline.allocator_settings import VARIABLES, AllocatorSettings, parsed, settings_in

_NOTABLE_SHARE = 0.1  # of the peak
_CHANGED = (
    "{} changes the allocator's settings in the middle of the work, and memest replayed all of it under those at the "
    "peak. Set them once, before the first tensor."
)


@dataclass
class _Period:
    settings: AllocatorSettings
    peak: int  # of the live bytes, at an allocation
    passing: int = 0  # how much of that had been freed again when the period ended


class AllocatorSetup:
    """PyTorch reads its variables once, when CUDA starts. After that only its functions change the settings."""

    def __init__(self) -> None:
        self.peak = 0  # under the settings that are in force
        self._changed_at = Place("", "")
        self.restart()

    def restart(self) -> None:
        """Takes the variables that are set now as the shell's."""
        self._in_the_shell = self._when_read = _variables()
        self._settings: AllocatorSettings | None = None
        self._earlier: list[_Period] = []

    @property
    def has_started(self) -> bool:
        return self._settings is not None

    def start(self) -> AllocatorSettings:
        """The settings that are in force. CUDA starts if it hasn't yet."""
        if self._settings is None:
            self._settings, self._when_read = settings_in(os.environ), _variables()
        return self._settings

    def reached(self, live_bytes: int) -> None:
        self.start()
        self.peak = live_bytes

    def set(self, text: str, live_bytes: int, place: Place) -> None:
        self._changed_at = place
        self._change(parsed(text, self.start()), text, live_bytes)

    def set_fraction(self, fraction: float, live_bytes: int) -> None:
        if not isinstance(fraction, float):
            raise TypeError("Invalid type for fraction argument, must be `float`")
        if not 0 <= fraction <= 1:
            raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
        self._change(replace(self.start(), fraction=fraction), self.start().source, live_bytes)

    def for_the_run(self) -> AllocatorSettings | None:
        """Those that are in force at the peak, or None if the code has left them as the shell had them.

        A cap that held while the job took only a part of its peak counts for that part.
        """
        if not self._earlier and self._when_read == self._in_the_shell:
            return None
        periods = [*self._earlier, _Period(self.start(), self.peak)]
        fullest = max(reversed(periods), key=lambda period: period.peak)
        caps = (period.settings.fraction * fullest.peak / period.peak for period in periods if period.peak)
        return replace(fullest.settings, fraction=min([fullest.settings.fraction, *caps]))

    def report(self, live_bytes: int, warn: Callable[[Text], None], doubt: Callable[[Text], None]) -> None:
        for name, read in zip(VARIABLES, self._when_read):
            if self.has_started and os.environ.get(name) != read:
                warn(f"{name} is set after CUDA has started, so PyTorch ignores it. Set it before importing torch.")
        if self._placed_tensors_in_two_ways(live_bytes):
            doubt(Note(_CHANGED, self._changed_at))

    def _placed_tensors_in_two_ways(self, live_bytes: int) -> bool:
        """Whether much came and went under settings other than those at the peak."""
        if not self._earlier:
            return False
        periods = [*self._earlier, _Period(self.start(), self.peak, self.peak - live_bytes)]
        fullest = max(reversed(periods), key=lambda period: period.peak)
        others = (x for x in periods if replace(x.settings, fraction=1) != replace(fullest.settings, fraction=1))
        return any(period.passing > _NOTABLE_SHARE * fullest.peak for period in others)

    def _change(self, settings: AllocatorSettings, source: str, live_bytes: int) -> None:
        self._earlier.append(_Period(self.start(), self.peak, self.peak - live_bytes))
        self._settings, self.peak = replace(settings, source=source), 0


def _variables() -> tuple[str | None, ...]:
    return tuple(map(os.environ.get, VARIABLES))
