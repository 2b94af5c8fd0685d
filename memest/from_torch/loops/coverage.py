"""Says how far a script was run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from memest.from_torch.gpu.record.source_lines import shown_line
from memest.from_torch.loops.records import LoopRecord
from memest.notes import listed

_MAX_LOOPS, _MAX_REMARKS = 6, 4


def summary_of(steps: Sequence[tuple[int, str]], loops: Sequence[LoopRecord], remarks: Iterable[str]) -> str:
    kinds = Counter("training" if kind == "first step" else kind for _, kind in steps)
    counts = [f"{count:,} {kind} step{'s' * (count != 1)}" for kind, count in kinds.items()]
    ran = f"memest ran {listed(counts)}." if counts else "The script ran no model."
    firsts = {(loop.place, loop.is_outer, loop.length): loop for loop in reversed(loops) if loop.was_cut}
    cut = "; ".join(map(_how_far, list(reversed(firsts.values()))[:_MAX_LOOPS]))
    how_far = f"It cut loops short: {cut}." if cut else "No loop was cut short."
    return " ".join([ran, how_far, *list(dict.fromkeys(remarks))[:_MAX_REMARKS]])


def _how_far(loop: LoopRecord) -> str:
    ran = len(loop.iterations)
    length = "" if loop.was_ended and loop.length is None else f" of {loop.length or ran + loop.skipped:,}"
    return f"{ran:,}{length} {'iterations' if loop.is_outer else 'steps'} at {shown_line(loop.place)}"
