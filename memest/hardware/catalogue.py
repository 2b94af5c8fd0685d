"""Common cards, and finding one by a loosely spelled name."""

from __future__ import annotations

import re
from typing import NamedTuple

from memest.errors import OptionError
from memest.hardware.gpu import Gpu
from memest.units import MIB, quote


class Card(NamedTuple):
    model: str
    gigabytes: int  # the figure on the box
    capability: tuple[int, int]
    multiprocessors: int
    reported: int | None = None  # MiB: the total that CUDA gives in a public log; docs/gpus.md says which

    @property
    def usable(self) -> int:
        return (self.reported or self.gigabytes * 1024 * 97 // 100) * MIB

    @property
    def gpu(self) -> Gpu:
        return Gpu(f"{self.model} {self.gigabytes}GB", self.usable, self.usable, self.capability, self.multiprocessors)


# Where a name fits several rows, the first is taken, so the smaller memory stands first.
CARDS = (
    Card("GT 750M", 2, (3, 0), 2),
    Card("H100", 80, (9, 0), 132, 81079),
    Card("L40S", 48, (8, 9), 142),
    Card("RTX 4090", 24, (8, 9), 128),
)

_GENERATIONS = {
    (3, 0): "Kepler",
    (5, 0): "Maxwell",
    (6, 0): "Pascal",
    (7, 0): "Volta",
    (7, 5): "Turing",
    (8, 0): "Ampere",
    (8, 9): "Ada",
    (9, 0): "Hopper",
    (10, 0): "Blackwell",
}
_FORM = r"(?:sxm\d?|pcie|hbm\de?|maxwell)*"  # words of a full product name that don't tell cards apart here


def generation(capability: tuple[int, int]) -> str:
    return next((name for first, name in reversed(_GENERATIONS.items()) if capability >= first), "Fermi")


def match_card(name: str) -> Card | None:
    key = _key(name)
    # The longest model first, so that "H100 PCIe" is not taken for the H100.
    for card in sorted(CARDS, key=lambda card: -len(card.model)):
        model = _key(card.model)
        if key.startswith(model) and re.fullmatch(rf"{_FORM}({card.gigabytes}(gi?b?)?)?{_FORM}", key[len(model) :]):
            return card
    return None


def find_card(name: str) -> Card:
    if card := match_card(name):
        return card
    from difflib import SequenceMatcher

    key = _key(name)[:40]
    likeness = {card: SequenceMatcher(None, key, _key(card.model)).ratio() for card in CARDS}
    nearest = ", ".join(card.gpu.name for card in sorted(CARDS, key=lambda card: -likeness[card])[:4])
    raise OptionError(
        f"--gpu: {quote(name)} is not in the catalogue. The nearest are {nearest}; `memest gpus` lists all. "
        "For another card, name one of its generation and give its memory with --memory."
    )


def _key(name: str) -> str:
    return re.sub(r"^(nvidia|geforce|tesla|quadro|gtx|rtx|gt)+", "", re.sub(r"[^a-z0-9]", "", name.lower()))
