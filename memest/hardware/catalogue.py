"""Common cards, and finding one by a loosely spelled name."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from memest.errors import OptionError
from memest.hardware.gpu import Gpu
from memest.units import MIB, quote


class Card(NamedTuple):
    model: str
    gigabytes: int  # the figure on the box
    capability: tuple[int, int]
    multiprocessors: int
    reported: int | None = None  # MiB: the least total that CUDA was seen to report for it; see docs/gpus.md
    inline_ecc: bool = False  # error correction is on as sold, and takes a sixteenth of GDDR memory

    @property
    def usable(self) -> int:
        return (self.reported or self.derived) * MIB

    @property
    def derived(self) -> int:
        """MiB left past a driver's reserve that is a little above any among the reported cards."""
        memory = self.gigabytes * (960 if self.inline_ecc else 1024)
        return memory - (64 + memory // 200 if self.capability < (7, 0) else 384 + memory // 100)

    @property
    def gpu(self) -> Gpu:
        return Gpu(f"{self.model} {self.gigabytes}GB", self.usable, self.usable, self.capability, self.multiprocessors)


# Where a name fits several rows, the first is taken, so the smaller memory stands first.
CARDS = (
    Card("GT 750M", 2, (3, 0), 2),
    Card("K80", 12, (3, 7), 13, 11441, inline_ecc=True),  # one of the board's two GPUs
    Card("GTX 960M", 2, (5, 0), 5),
    Card("GTX 960M", 4, (5, 0), 5),
    Card("GTX 980", 4, (5, 2), 16),
    Card("GTX 980 Ti", 6, (5, 2), 22),
    Card("GTX Titan X", 12, (5, 2), 24, 12202),
    Card("P100", 16, (6, 0), 56, 16280),
    Card("GTX 1050 Ti", 4, (6, 1), 6, 4031),
    Card("GTX 1060", 3, (6, 1), 9),
    Card("GTX 1060", 6, (6, 1), 10, 6063),
    Card("GTX 1070", 8, (6, 1), 15),
    Card("GTX 1080", 8, (6, 1), 20),
    Card("GTX 1080 Ti", 11, (6, 1), 28, 11177),
    Card("Titan X Pascal", 12, (6, 1), 28),
    Card("Titan Xp", 12, (6, 1), 30),
    Card("V100", 16, (7, 0), 80, 16130),
    Card("V100", 32, (7, 0), 80, 32494),
    Card("GTX 1650", 4, (7, 5), 14),
    Card("GTX 1660 Ti", 6, (7, 5), 24),
    Card("RTX 2060", 6, (7, 5), 30),
    Card("RTX 2070", 8, (7, 5), 36),
    Card("RTX 2080", 8, (7, 5), 46),
    Card("RTX 2080 Ti", 11, (7, 5), 68),
    Card("Titan RTX", 24, (7, 5), 72),
    Card("T4", 16, (7, 5), 40, 14912, inline_ecc=True),
    Card("A100", 40, (8, 0), 108, 40326),
    Card("A100", 80, (8, 0), 108, 81038),
    Card("RTX 3060", 12, (8, 6), 28, 12028),
    Card("RTX 3060 Ti", 8, (8, 6), 38),
    Card("RTX 3070", 8, (8, 6), 46),
    Card("RTX 3080", 10, (8, 6), 68),
    Card("RTX 3080", 12, (8, 6), 70),
    Card("RTX 3080 Ti", 12, (8, 6), 80),
    Card("RTX 3090", 24, (8, 6), 82, 24123),
    Card("RTX A4000", 16, (8, 6), 48),
    Card("RTX A5000", 24, (8, 6), 64, 24248),
    Card("RTX A6000", 48, (8, 6), 84),
    Card("A10", 24, (8, 6), 72, inline_ecc=True),
    Card("A10G", 24, (8, 6), 80, inline_ecc=True),
    Card("A40", 48, (8, 6), 84, 45618, inline_ecc=True),
    Card("RTX 4060", 8, (8, 9), 24),
    Card("RTX 4060 Ti", 8, (8, 9), 34, 7806),
    Card("RTX 4060 Ti", 16, (8, 9), 34),
    Card("RTX 4070", 12, (8, 9), 46),
    Card("RTX 4070 Ti", 12, (8, 9), 60),
    Card("RTX 4080", 16, (8, 9), 76),
    Card("RTX 4090", 24, (8, 9), 128, 24035),
    Card("RTX 6000 Ada", 48, (8, 9), 142),
    Card("L4", 24, (8, 9), 58, 22563, inline_ecc=True),
    Card("L40", 48, (8, 9), 142, inline_ecc=True),
    Card("L40S", 48, (8, 9), 142, 45495, inline_ecc=True),
    Card("H100", 80, (9, 0), 132, 81079),
    Card("H100 PCIe", 80, (9, 0), 114),
    Card("H100 NVL", 94, (9, 0), 132),
    Card("H200", 141, (9, 0), 132, 143072),
    Card("B200", 180, (10, 0), 148),
    Card("RTX 5080", 16, (12, 0), 84),
    Card("RTX 5090", 32, (12, 0), 170, 32108),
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
_FORM = r"(?:sxm\d?|pcie|hbm\de?|maxwell|generation)*"  # words of a full name that don't tell these cards apart


def generation(capability: tuple[int, int]) -> str:
    return next((name for first, name in reversed(_GENERATIONS.items()) if capability >= first), "Fermi")


def matching_cards(name: str) -> Iterator[Card]:
    key = _key(name)
    # The longest model first, so that "H100 PCIe" is not taken for the H100.
    for card in sorted(CARDS, key=lambda card: -len(card.model)):
        model = _key(card.model)
        if key.startswith(model) and re.fullmatch(rf"{_FORM}({card.gigabytes}(gi?b?)?)?{_FORM}", key[len(model) :]):
            yield card


def match_card(name: str) -> Card | None:
    return next(matching_cards(name), None)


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
