"""The page's horizontal bars: what is alive at the peak, and the cards against the need."""

from __future__ import annotations

from memest.report.markup import escape, panel
from memest.report.sections import memory, planning
from memest.report.text import share_text
from memest.report.view import View
from memest.result import CardFit, Comparison
from memest.units import format_size


def breakdown(view: View) -> str:
    result = view.result
    alive = memory.alive(result)
    rows = "".join(
        f'<li class="{escape(kind)}"><b>{escape(kind)}</b>'
        f'<span class="track"><i style="width:{size / alive[0][1]:.1%}"></i></span>'
        f'<span class="r">{format_size(size)}</span>'
        f'<span class="r note">{escape(share_text(size, result.peak.allocated))}</span>'
        f"<small>{escape(memory.KIND_MEANINGS.get(kind, ''))}</small></li>"
        for kind, size in alive
    )
    budget = "".join(f'<p class="note">{text}</p>' for text in planning.budget(result).lead)
    return panel("alive", "Alive at the peak", f'<ul class="bars">{rows}</ul>{budget}')


def cards(comparison: Comparison) -> str:
    """Each card's memory is a track, and the job's need is a bar that stays within it or runs past its end."""
    scale = max(max(card.memory, card.needed) for card in comparison.cards)
    keys = {"room": "free on the card", "within": "needed", "over": "short"}
    legend = "".join(f'<span class="{kind}">{name}</span>' for kind, name in keys.items())
    rows = "".join(_card(card, scale) for card in comparison.cards)
    note = f'<p class="note">{escape(planning.cards_note(comparison))}</p>'
    body = f'<div class="legend">{legend}</div><ul class="cards">{rows}</ul>{note}'
    return panel("cards", "The cards against the need, smallest first", body)


def _card(card: CardFit, scale: int) -> str:
    tone, verdict = ("good", "fits") if card.fits else ("doubtful", "not sure")
    if not card.fits and not card.unsure:
        short = card.needed - card.memory
        tone, verdict = "bad", f"{format_size(short)} short" if short > 0 else "does not fit"
    sizes = {"room": card.memory, "within": min(card.needed, card.memory)}
    sizes = {"over": card.needed} | sizes if card.needed > card.memory else sizes
    bars = "".join(f'<i class="{name}" style="width:{size / scale:.1%}"></i>' for name, size in sizes.items())
    figures = {"free": card.memory, "needed": card.needed, "allocated at the peak": card.allocated}
    facts = [f"{format_size(size)} {name}" for name, size in figures.items()]
    if card.largest_batch is not None:
        facts.append(f"largest batch: {planning.batch_text(card.largest_batch)}")
    return (
        f'<li><b>{escape(card.gpu)}</b><span class="verdict {tone}">{verdict}</span><span class="track">{bars}</span>'
        f"<small>{' · '.join(facts)}</small></li>"
    )
