"""Reading what calibration.sweep wrote."""

from __future__ import annotations

import gzip
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from calibration.shapes import DATA, Shape

RECORDED = DATA / "h100"
RECORDED_ON_H200 = DATA / "h200"  # it allocates as the H100 does, and has room for more jobs side by side


def read_records(folders: Iterable[Path], *probes: str) -> Iterator[dict]:
    """The records of these probes, from the files named after the first."""
    for path in (path for folder in folders for path in sorted(folder.glob(f"{probes[0]}*.jsonl.gz"))):
        with gzip.open(path, "rt") as lines:
            yield from (record for record in map(json.loads, lines) if record["probe"] in probes)


def shape_of(record: dict) -> Shape:
    return Shape(*(tuple(field) if isinstance(field, list) else field for field in record["shape"]))


def temporaries(events: list) -> list[int]:
    """Sizes of the requests that were freed again before the call returned, in the order made."""
    freed = {event for event in events if isinstance(event, int)}
    return [event[0] for index, event in enumerate(events) if index in freed]
