"""The settings of PyTorch's CUDA allocator, read as c10/core/AllocatorConfig.cpp reads them."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from memest.errors import OptionError
from memest.units import MIB, quote, round_up

VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # the first that is set, even to nothing, hides the other

SMALLEST_BLOCK = 512
LARGE_SEGMENT = 20 * MIB
OWN_SEGMENT_FROM = 10 * MIB
UNLIMITED = 1 << 63

_INTERVALS = 16  # each doubling from 1 MiB to 64 GiB has its own number of divisions
_SETTING = re.compile(r"(\w+):(\[[^\]]*\]|[^,\[\]]+)(?:,|$)")


@dataclass(frozen=True)
class AllocatorSettings:
    backend: Literal["native", "cudaMallocAsync"] = "native"
    expandable: bool = False
    large_segment: int = LARGE_SEGMENT
    max_split: int = UNLIMITED  # a block of this size or more is never split
    max_rounding: int = LARGE_SEGMENT  # how much larger than the request such a block may be
    divisions: tuple[int, ...] = ()
    collects_above: float = 0  # the share of `limit` from which old cached blocks are given back
    fraction: float = 1  # of the card's total memory
    limit: int | None = None  # that fraction in bytes, once the card is known
    source: str = field(default="", compare=False)  # what made these settings, for the report

    @property
    def maps_pages(self) -> bool:
        """Whether memory is taken and given back page by page, so that no tensor keeps a large segment reserved."""
        return self.expandable or self.backend == "cudaMallocAsync"

    def on_card(self, total: int) -> AllocatorSettings:
        return replace(self, limit=int(self.fraction * total) if self.fraction < 1 else None)

    def rounded(self, size: int) -> int:
        """The size of the block that a request asks for."""
        if self.divisions and (count := self._divisions_for(size)) > 1 and size > SMALLEST_BLOCK * count:
            return round_up(size, (1 << size.bit_length() - 1) // count)
        return -(-size // SMALLEST_BLOCK) * SMALLEST_BLOCK

    def rounded_at_worst(self, total: int, size: int) -> int:
        """What rounding to a power of two's divisions can make of `total` bytes in requests of about this size."""
        count = self._divisions_for(size) if self.divisions else 0
        return total + total // count if count > 1 else total

    def _divisions_for(self, size: int) -> int:
        return self.divisions[min(max(size.bit_length() - MIB.bit_length(), 0), _INTERVALS - 1)]


DEFAULT_SETTINGS = AllocatorSettings()


def settings_in(environment: Mapping[str, str]) -> AllocatorSettings:
    if not (name := next((name for name in VARIABLES if name in environment), None)):
        return DEFAULT_SETTINGS
    try:
        return replace(parsed(environment[name]), source=f"{name}={environment[name]}")
    except ValueError as error:
        raise OptionError(f"PyTorch would refuse {name}={quote(environment[name])}: {error}.") from None


def parsed(text: str, before: AllocatorSettings = DEFAULT_SETTINGS) -> AllocatorSettings:
    """As in PyTorch, some settings outlast a new text that doesn't name them. Those of pinned memory are ignored."""
    text = "".join(text.split())
    if _SETTING.sub("", text):
        raise ValueError("it must be a list of name:value, with commas between")
    named = dict(_SETTING.findall(text))
    segment = _mebibytes(named, "large_segment_size_mb", before.large_segment, OWN_SEGMENT_FROM + MIB)
    backend: Any = _one_of(named, "backend", ("native", "cudaMallocAsync")) or before.backend
    expandable = _one_of(named, "expandable_segments", ("True", "False")) or str(before.expandable)
    fraction = _share(named, "per_process_memory_fraction", before.fraction)
    if backend == "cudaMallocAsync":
        return AllocatorSettings(backend, fraction=fraction)
    return AllocatorSettings(
        expandable=expandable == "True" and sys.platform != "win32",
        large_segment=segment,
        max_split=_mebibytes(named, "max_split_size_mb", UNLIMITED, segment),
        max_rounding=_mebibytes(named, "max_non_split_rounding_mb", segment, segment),
        divisions=_divisions(named["roundup_power2_divisions"]) if "roundup_power2_divisions" in named else (),
        collects_above=_share(named, "garbage_collection_threshold", 0),
        fraction=fraction,
    )


def _one_of(named: Mapping[str, str], name: str, choices: tuple[str, str]) -> str | None:
    if name in named and named[name] not in choices:
        raise ValueError(f"{name} must be {' or '.join(choices)}")
    return named.get(name)


def _mebibytes(named: Mapping[str, str], name: str, default: int, least: int) -> int:
    if name not in named:
        return default
    if not (digits := re.match(r"\d+", named[name])) or int(digits[0]) * MIB < least:
        raise ValueError(f"{name} must be a number from {least // MIB} on")
    return int(digits[0]) * MIB


def _share(named: Mapping[str, str], name: str, default: float) -> float:
    if not 0 <= (share := float(named.get(name, default))) <= 1:
        raise ValueError(f"{name} must be between 0 and 1")
    return share


def _divisions(text: str) -> tuple[int, ...]:
    """One number, or a list such as [256:1,512:2,>:4]. Its first entry also holds for all smaller sizes."""
    if not text.startswith("["):
        return (_power_of_two(text),) * _INTERVALS
    divisions, last = [0] * _INTERVALS, None
    for start, _, count in (entry.partition(":") for entry in text[1:-1].split(",") if entry):
        if start == ">":
            intervals = range((last or 0) + 1, _INTERVALS)
        else:
            index = min(_power_of_two(start).bit_length() - 1, _INTERVALS - 1)
            intervals, last = range(0 if last is None else index, index + 1), index
        for interval in intervals:
            divisions[interval] = 0 if count == "0" else _power_of_two(count)
    return tuple(divisions)


def _power_of_two(text: str) -> int:
    if not text.isdecimal() or int(text).bit_count() != 1:
        raise ValueError("roundup_power2_divisions takes only powers of two")
    return int(text)
