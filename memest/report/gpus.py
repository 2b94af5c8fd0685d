"""The report of `memest gpus`."""

from __future__ import annotations

from dataclasses import asdict

from memest.hardware.catalogue import CARDS, generation
from memest.hardware.gpu import Gpu
from memest.hardware.nvml import Reading
from memest.hardware.select import DEFAULT_CARD, describe_users, freest
from memest.notes import flag_of
from memest.report.document import Section, Table
from memest.units import format_size


def render_gpus(reading: Reading, format: str, width: int) -> str:
    if format == "json":
        from memest.report.as_json import dump

        live = [_fields(gpu) for gpu in reading.gpus]
        catalogue = [_fields(card.gpu) | {"derived": not card.reported} for card in CARDS]
        default = freest(reading.gpus).index if reading.gpus else DEFAULT_CARD
        return dump({"gpus": live, "default": default, "notes": reading.notes, "catalogue": catalogue})
    from memest.report.as_table import write_sections

    return write_sections([_catalogue(), _live(reading)], width)  # a terminal shows the end of the long list


def _fields(gpu: Gpu) -> dict[str, object]:
    return asdict(gpu) | {"used": gpu.total - gpu.free, "generation": generation(gpu.capability)}


def _generation(gpu: Gpu) -> str:
    return "{} {}.{}".format(generation(gpu.capability), *gpu.capability)


def _live(reading: Reading) -> Section:
    if not reading.gpus:
        default = (
            f"No GPU is visible, so estimates are for an {DEFAULT_CARD} unless {flag_of('gpu')} names another card."
        )
        return Section("This machine", lead=[*reading.notes, default])
    rows = [
        (str(gpu.index), gpu.name, _generation(gpu), *map(format_size, (gpu.total, gpu.total - gpu.free, gpu.free)))
        for gpu in reading.gpus
    ]
    return Section(
        "This machine",
        table=Table(("GPU", "name", "generation", "total", "used", "free"), rows, "rllrrr"),
        notes=[f"The default is GPU {freest(reading.gpus).index}, which has the most free.", *reading.notes],
        items=[f"GPU {gpu.index} is used by {describe_users(gpu)}." for gpu in reading.gpus if gpu.users],
    )


def _catalogue() -> Section:
    rows = [
        (
            card.gpu.name,
            ("" if card.reported else "~") + format_size(card.usable),
            _generation(card.gpu),
            str(card.multiprocessors),
        )
        for card in CARDS
    ]
    return Section(
        f"The catalogue: pass a name to {flag_of('gpu')}. Case, spaces and dashes don't matter.",
        table=Table(("name", "usable", "generation", "multiprocessors"), rows, "lrlr"),
        notes=[
            "Usable is the total memory that CUDA reports, before the CUDA context takes its part. "
            "~ marks a figure that is estimated from the card's advertised size."
        ],
    )
