"""What the answer says about a loop that may hold more than memest saw."""

from __future__ import annotations

from memest.notes import N, Note, Setting

_STEPS, _SAMPLES = Setting("steps", N), Setting("read_samples", N)


def not_followed(place: str, iterations: int, why: str) -> Note:
    text = "memest couldn't follow the loop at {} past {:,} iterations, since {}. {} runs it further."
    return Note(text, place, iterations, why, _STEPS)


def uneven_steps(place: str) -> Note:
    text = "The steps at {} differ in size for a reason that memest can't see, so one that it skipped may be larger."
    return Note(f"{text} {{}} runs more of them.", place, _STEPS)


def episodes_differ(place: str) -> Note:
    text = "The memory at {} follows the length of an episode, which differs and may grow as the model learns."
    return Note(f"{text} Estimate the script with episodes of the greatest length.", place)


def size_may_change(place: str, iterations: int) -> Note:
    text = "memest followed {:,} iterations of the loop at {}, and a size may still change after them."
    return Note(f"{text} Estimate a shorter run that reaches its largest size.", iterations, place)


def unforeseen_size(place: str) -> Note:
    text = "A size follows from the value at {}, which memest can't foresee, so a step that it skipped may be larger."
    return Note(f"{text} Estimate the script with the largest size in its place.", place)


def unknown_number_kept(place: str) -> Note:
    text = "How many tensors the loop at {} keeps depends on when an inner loop ends, which memest can't foresee."
    return Note(f"{text} Estimate the script with its buffer full, or give the buffer a lower limit.", place)


def unread_items(place: str, items: int) -> Note:
    text = "memest read {:,} items of the loop at {}, and a later one may need more memory. {} reads more of them."
    return Note(text, items, place, _SAMPLES)


def unread_data(place: str, why: str) -> Note:
    text = "The loop at {} loads data that was not read ahead, since {}, so a step that was skipped may be larger."
    return Note(f"{text} A DataLoader would settle it, or {{}} runs more steps.", place, why, _STEPS)


def largest_not_run(place: str) -> Note:
    text = "The data at {} has a larger item than any that ran, and memest couldn't skip to it."
    return Note(f"{text} A DataLoader would settle it, or {{}} runs more steps.", place, _STEPS)


def unread_batches(place: str, read: str) -> Note:
    text = "memest read {} batches at {}, and a later one may be larger. {} reads more of them."
    return Note(f"{text} Samples that all have one size would settle it too.", read, place, _SAMPLES)
