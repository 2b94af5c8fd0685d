"""Which GPU an estimate is for."""

from __future__ import annotations

from typing import NamedTuple

from memest.hardware.catalogue import CARDS, find_card, matching_cards
from memest.hardware.gpu import Gpu
from memest.hardware.nvml import read_gpus
from memest.notes import Note, Setting, Text, deciding, joined
from memest.options.parsing import parse_gpu
from memest.units import bad_value, format_size, quote

DEFAULT_CARD = "H100"  # the card that memest was measured on
_GPU = Setting("gpu")


class Choice(NamedTuple):
    gpu: Gpu
    assumptions: tuple[Text, ...]  # why this card, and who else holds memory


def gpus() -> tuple[Gpu, ...]:
    """This machine's visible GPUs, then the catalogue's, whose `index` is None."""
    return (*read_gpus().gpus, *(card.gpu for card in CARDS))


def select_gpu(spec: str | int | None) -> Gpu:
    """A name is an empty catalogue card, and an index or a UUID a live one. None is the freest, or the default."""
    return choose_gpu(spec).gpu


def choose_gpu(spec: str | int | None) -> Choice:
    """Like `select_gpu`, with what the result should say about the choice."""
    spec = None if spec is None else parse_gpu(spec)
    if isinstance(spec, str) and not spec.startswith(("GPU-", "MIG-")):
        return _from_catalogue(spec)
    live, notes = read_gpus()
    if spec is None and not live:
        default = find_card(DEFAULT_CARD).gpu
        why = Note("With no GPU visible, the card is taken to be an {}; {} names another.", default.name, _GPU)
        return Choice(default, (deciding(joined(" ", (*notes, why)), "context", "workspace"),))
    if spec is None:
        gpu = freest(live)
        picked = [Note("GPU {} has the most memory free; {} picks another.", gpu.index, _GPU)] if len(live) > 1 else []
        return Choice(gpu, (*picked, *map(_state, live), *notes))
    found = [gpu for gpu in live if gpu.index == spec or (isinstance(spec, str) and str(gpu.uuid).startswith(spec))]
    if len(found) != 1:
        visible = ", ".join(f"{gpu.index} ({gpu.name})" for gpu in live) or "none"
        cause = f"{quote(spec)} is not one of this machine's GPUs. Visible: {visible}."
        cure = Note("Give a visible index, or a name such as {}.", Setting("gpu", "rtx4090"))
        raise bad_value(_GPU, joined(" ", (cause, *notes, cure)))
    return Choice(found[0], (_state(found[0]), *notes))


def freest(live: tuple[Gpu, ...]) -> Gpu:
    return max(live, key=lambda gpu: gpu.free)


def _from_catalogue(name: str) -> Choice:
    card = find_card(name)
    others = [other.gpu for other in matching_cards(name) if other.model == card.model and other != card]
    smaller = "The card is taken to be the {}; {} names the larger."
    stated = [
        deciding(Note(smaller, card.gpu.name, Setting("gpu", other.name)), size=other.free - card.usable)
        for other in others
    ]
    if card.shares_host_memory:
        shared = "The {} shares its memory with the system. Give what is free with {}."
        stated.append(Note(shared, card.model, Setting("memory")))
    return Choice(card.gpu, tuple(stated))


def _state(gpu: Gpu) -> str:
    held = f" It is used by {describe_users(gpu)}." if gpu.users else ""
    return f"GPU {gpu.index} ({gpu.name}) has {format_size(gpu.free)} of {format_size(gpu.total)} free now.{held}"


def describe_users(gpu: Gpu) -> str:
    return ", ".join(
        f"{user.name} (pid {user.pid}{'' if user.used is None else f', {format_size(user.used)}'})"
        for user in gpu.users
    )
