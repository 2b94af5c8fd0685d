"""Common cards, and finding one by a loosely spelled name."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from memest.errors import OptionError
from memest.hardware.gpu import Gpu
from memest.notes import Note, Setting
from memest.units import MIB, quote

_BRANDS_WITH_A_DISPLAY = ("GT", "RTX", "Titan", "Quadro")  # for desktops, laptops and workstations


class Card(NamedTuple):
    model: str
    gigabytes: int  # the figure on the box
    capability: tuple[int, int]
    multiprocessors: int
    reported: int | None = None  # MiB: the least total that CUDA was seen to report for it
    inline_ecc: bool = False  # error correction is on as sold, and takes a sixteenth of GDDR memory
    shares_host_memory: bool = False

    @property
    def usable(self) -> int:
        return (self.reported or self.derived) * MIB

    @property
    def derived(self) -> int:
        """MiB left past a driver's reserve that is a little above any among the reported cards."""
        memory = self.gigabytes * (960 if self.inline_ecc else 1024)
        return memory - (64 + memory // 200 if self.capability < (7, 0) else 416 + memory // 100)

    @property
    def gpu(self) -> Gpu:
        name, is_desktop = f"{self.model} {self.gigabytes}GB", self.model.startswith(_BRANDS_WITH_A_DISPLAY)
        return Gpu(name, self.usable, self.usable, self.capability, self.multiprocessors, is_desktop=is_desktop)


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
    Card("P40", 24, (6, 1), 30, inline_ecc=True),
    Card("V100", 16, (7, 0), 80, 16130),
    Card("V100", 32, (7, 0), 80, 32494),
    Card("GTX 1650", 4, (7, 5), 14),
    Card("GTX 1650 SUPER", 4, (7, 5), 20),
    Card("GTX 1660", 6, (7, 5), 22),
    Card("GTX 1660 SUPER", 6, (7, 5), 22),
    Card("GTX 1660 Ti", 6, (7, 5), 24),
    Card("RTX 2060", 6, (7, 5), 30),
    Card("RTX 2060 SUPER", 8, (7, 5), 34),
    Card("RTX 2070", 8, (7, 5), 36),
    Card("RTX 2070 SUPER", 8, (7, 5), 40),
    Card("RTX 2080", 8, (7, 5), 46),
    Card("RTX 2080 SUPER", 8, (7, 5), 48),
    Card("RTX 2080 Ti", 11, (7, 5), 68),
    Card("Titan RTX", 24, (7, 5), 72),
    Card("Quadro RTX 8000", 48, (7, 5), 72),
    Card("T4", 16, (7, 5), 40, 14912, inline_ecc=True),
    Card("A100", 40, (8, 0), 108, 40326),
    Card("A100", 80, (8, 0), 108, 81038),
    Card("A30", 24, (8, 0), 56),
    Card("A800", 40, (8, 0), 108),
    Card("A800", 80, (8, 0), 108),
    Card("RTX 3050 Laptop", 4, (8, 6), 20),
    Card("RTX 3050 Laptop", 6, (8, 6), 20),
    Card("RTX 3050 Ti Laptop", 4, (8, 6), 20),
    Card("RTX 3060 Laptop", 6, (8, 6), 30),
    Card("RTX 3070 Laptop", 8, (8, 6), 40),
    Card("RTX 3070 Ti Laptop", 8, (8, 6), 46),
    Card("RTX 3080 Laptop", 8, (8, 6), 48),
    Card("RTX 3080 Laptop", 16, (8, 6), 48),
    Card("RTX 3080 Ti Laptop", 16, (8, 6), 58),
    Card("RTX 3050", 6, (8, 6), 18),
    Card("RTX 3050", 8, (8, 6), 20),
    Card("RTX 3060", 12, (8, 6), 28, 11906),
    Card("RTX 3060 Ti", 8, (8, 6), 38),
    Card("RTX 3070", 8, (8, 6), 46),
    Card("RTX 3070 Ti", 8, (8, 6), 48),
    Card("RTX 3080", 10, (8, 6), 68),
    Card("RTX 3080", 12, (8, 6), 70),
    Card("RTX 3080 Ti", 12, (8, 6), 80),
    Card("RTX 3090", 24, (8, 6), 82, 24123),
    Card("RTX 3090 Ti", 24, (8, 6), 84),
    Card("RTX A4000", 16, (8, 6), 48),
    Card("RTX A5000", 24, (8, 6), 64, 24080),
    Card("RTX A6000", 48, (8, 6), 84),
    Card("A10", 24, (8, 6), 72, inline_ecc=True),
    Card("A10G", 24, (8, 6), 80, inline_ecc=True),
    Card("A40", 48, (8, 6), 84, 45618, inline_ecc=True),
    Card("RTX 4050 Laptop", 6, (8, 9), 20),
    Card("RTX 4060 Laptop", 8, (8, 9), 24),
    Card("RTX 4070 Laptop", 8, (8, 9), 36),
    Card("RTX 4080 Laptop", 12, (8, 9), 58),
    Card("RTX 4090 Laptop", 16, (8, 9), 76),
    Card("RTX 4060", 8, (8, 9), 24),
    Card("RTX 4060 Ti", 8, (8, 9), 34, 7806),
    Card("RTX 4060 Ti", 16, (8, 9), 34),
    Card("RTX 4070", 12, (8, 9), 46),
    Card("RTX 4070 SUPER", 12, (8, 9), 56),
    Card("RTX 4070 Ti", 12, (8, 9), 60),
    Card("RTX 4070 Ti SUPER", 16, (8, 9), 66),
    Card("RTX 4080", 16, (8, 9), 76),
    Card("RTX 4080 SUPER", 16, (8, 9), 80),
    Card("RTX 4090", 24, (8, 9), 128, 24035),
    Card("RTX 6000 Ada", 48, (8, 9), 142),
    Card("L4", 24, (8, 9), 58, 22563, inline_ecc=True),
    Card("L40", 48, (8, 9), 142, inline_ecc=True),
    Card("L40S", 48, (8, 9), 142, 45467, inline_ecc=True),
    Card("H100", 80, (9, 0), 132, 81079),
    Card("H100 PCIe", 80, (9, 0), 114),
    Card("H100 NVL", 94, (9, 0), 132),
    Card("H800", 80, (9, 0), 132),
    Card("H800 PCIe", 80, (9, 0), 114),
    Card("H20", 96, (9, 0), 78),
    Card("GH200", 96, (9, 0), 132),
    Card("H200", 141, (9, 0), 132, 143072),
    Card("B200", 180, (10, 0), 148),
    Card("B300", 288, (10, 3), 148, 274109),
    Card("RTX 5050 Laptop", 8, (12, 0), 20),
    Card("RTX 5060 Laptop", 8, (12, 0), 26),
    Card("RTX 5070 Laptop", 8, (12, 0), 36),
    Card("RTX 5070 Ti Laptop", 12, (12, 0), 46),
    Card("RTX 5080 Laptop", 16, (12, 0), 60),
    Card("RTX 5090 Laptop", 24, (12, 0), 82),
    Card("RTX 5060", 8, (12, 0), 30),
    Card("RTX 5060 Ti", 8, (12, 0), 36),
    Card("RTX 5060 Ti", 16, (12, 0), 36),
    Card("RTX 5070", 12, (12, 0), 48),
    Card("RTX 5070 Ti", 16, (12, 0), 70),
    Card("RTX 5080", 16, (12, 0), 84),
    Card("RTX 5090", 32, (12, 0), 170, 32108),
    Card("RTX PRO 6000", 96, (12, 0), 188, 97244),
    Card("GB10", 128, (12, 1), 48, 122475, shares_host_memory=True),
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
# Words of a full name that don't tell these cards apart. A GH200's name gives the host's 480 GB.
_FORM = r"(?:sxm\d?|pcie|hbm\de?|maxwell|blackwell|generation|workstation|server|maxq|edition|gpu|ac|480gb)*"
# Words that do, wherever they stand in the name.
_VARIANT = re.compile("(pcie|nvl|laptop)")


def generation(capability: tuple[int, int]) -> str:
    return next((name for first, name in reversed(_GENERATIONS.items()) if capability >= first), "Fermi")


def matching_cards(name: str) -> Iterator[Card]:
    key = _key(name)
    # The longest model first, so that "H100 PCIe" is not taken for the H100.
    for card in sorted(CARDS, key=lambda card: -len(card.model)):
        model, variant, *_ = *_VARIANT.split(_key(card.model)), ""
        rest = key.replace(variant, "", 1).removeprefix(model)
        is_named = key.startswith(model) and variant in key  # first, because each size compiles a pattern
        if is_named and re.fullmatch(rf"{_FORM}({card.gigabytes}(gi?b?)?)?{_FORM}", rest):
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
    unknown = (
        "{}: {} is not in the catalogue. The nearest are {}; `memest gpus` lists all. "
        "For another card, name one of its generation and give its memory with {}."
    )
    raise OptionError(Note(unknown, Setting("gpu"), quote(name), nearest, Setting("memory")))


@lru_cache(maxsize=256)
def _key(name: str) -> str:
    letters = re.sub("mobile|notebook", "laptop", re.sub(r"[^a-z0-9]", "", name.lower())).replace("dgxspark", "gb10")
    return re.sub(r"^(nvidia|geforce|tesla|quadro|gtx|rtx|gt)+", "", letters)
