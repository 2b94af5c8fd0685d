"""Which of the sweep's architectures are held out. No rule is developed on those."""

from __future__ import annotations

from hashlib import sha256

UNSEEN = "unseen_"
# A rule was corrected on each of these, so no score counts them. They stay out of the calibration too.
CORRECTED_ON = [
    "hf_falcon",
    "hf_ibert",
    "hf_rt_detr",
    "hf_vivit",
    "nf_regnet_b0",
    "smp_upernet",
    "twins_svt_small",
    "unseen_monai_efficientnet",
    "unseen_realplksr",
]


def is_held_out(name: str) -> bool:
    """True for about a fifth of the names, which a hash chooses so that nobody does, and for all of unseen.py."""
    return name.startswith(UNSEEN) or int(sha256(name.encode()).hexdigest(), 16) % 5 == 0
