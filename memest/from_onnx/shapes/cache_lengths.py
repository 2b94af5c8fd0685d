"""Works out a decoder's lengths from one another: the total is the past plus the new tokens."""

from __future__ import annotations

from collections.abc import Sequence

from memest.errors import ShapeError
from memest.from_onnx.graph import Declared
from memest.notes import N, Note, Setting, Text, deciding


def derive_lengths(inputs: Sequence[Declared], symbols: dict[str, int]) -> list[Text]:
    """Adds the lengths to `symbols`, and returns what it assumed."""
    names = list(dict.fromkeys(dim for each in inputs for dim in each.dims or () if isinstance(dim, str)))
    sums = {name: [term.strip() for term in name.split("+")] for name in names if "+" in name}
    pasts = [name for name in names if "past" in name.lower() and name not in sums]
    new = inputs[0].dims[1] if inputs and len(inputs[0].dims or ()) > 1 and inputs[0].dims else None
    totals = [name for name in names if "total" in name.lower() and pasts and new is not None and name != new]
    # Some exporters write "past + 1" whatever the number of new tokens.
    totals += [name for name, terms in sums.items() if new is not None and terms == [*pasts[:1], "1"]]
    sums |= {name: [pasts[0], str(new)] for name in totals}

    def size(term: str) -> int | None:
        return int(term) if term.isdecimal() else symbols.get(term)

    for name, terms in sums.items():
        missing = [term for term in terms if size(term) is None]
        if name in symbols and len(missing) == 1:
            symbols[missing[0]] = symbols[name] - sum(size(term) or 0 for term in terms)
            if symbols[missing[0]] < 0:
                raise ShapeError(f"{name} is {symbols[name]}, which is too small: it must be {' + '.join(terms)}.")
    empty = [name for name in pasts if name not in symbols]
    symbols.update(dict.fromkeys(empty, 0))
    for name, terms in sums.items():
        if None not in map(size, terms):
            symbols.setdefault(name, sum(size(term) or 0 for term in terms))
    return [
        deciding(Note("The key/value cache starts empty. {} sets its length.", Setting("dims", {name: N})), "inputs")
        for name in empty
    ]
