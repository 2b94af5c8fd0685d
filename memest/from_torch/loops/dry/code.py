"""The statements of a dry loop, and the removal of those that nothing depends on."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from memest.from_torch.loops.observed import Side

_VARIABLE = re.compile(r"\b[tv]\d+\b")  # temporary values, and the variables that stand for the script's
_LENGTH = re.compile(r"len\(v\d+\)")


@dataclass
class Line:
    target: str | None  # None for a line that is run for its effect
    code: str
    work: int = 1


@dataclass
class If:
    test: str
    body: list[Node] = field(default_factory=list)
    orelse: list[Node] = field(default_factory=list)
    site: str = ""
    catches: str = ""  # with this it is a `try`, and `orelse` handles these errors


@dataclass
class Repeat:
    identity: Hashable
    target: str
    items: str
    body: list[Node] = field(default_factory=list)
    until: str = ""  # tested after each iteration


@dataclass
class Mark:
    """Real work would be done here. The marks that an iteration passes tell it from other iterations."""

    identity: Hashable
    side: Side | None = None  # the branch that it is in
    is_heavy: bool = False  # it is the user's code or calls a model, unlike the bookkeeping of a library
    is_waiting: bool = False  # for a real iteration, which will show how a condition goes


@dataclass
class Size:
    """Values that go into real work, and may decide how large it is."""

    identity: Hashable
    codes: tuple[str, ...]
    only_grows: bool = False  # a smaller one never takes more memory


Node = Line | If | Repeat | Mark | Size


@lru_cache(maxsize=4096)
def variables_in(code: str) -> frozenset[str]:
    return frozenset(_VARIABLE.findall(code))


def walk(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        if isinstance(node, If | Repeat):
            yield from walk(node.body)
        if isinstance(node, If):
            yield from walk(node.orelse)


def sizes_that_move(loop: Repeat) -> set[Hashable]:
    """The identities of the sizes that follow from the loop's item, or from what an earlier iteration has left.

    A container's length is left out, since the caller sees it rise if the loop fills the container.
    """
    moving = {loop.target, *pruned(loop.body, frozenset(), keeps_marks=True)[1]}
    assignments = Counter(each.target for each in walk(loop.body) if isinstance(each, Line))

    def spread(nodes: Sequence[Node], is_conditional: bool) -> None:
        for node in nodes:
            if isinstance(node, Line):
                is_chosen = is_conditional and (node.target is None or assignments[node.target] > 1)
                if is_chosen or variables_in(node.code) & moving:
                    moving.update([node.target] if node.target else variables_in(node.code))
            elif isinstance(node, If):
                spread(
                    [*node.body, *node.orelse], is_conditional or bool(node.catches or variables_in(node.test) & moving)
                )
            elif isinstance(node, Repeat):
                moves = bool(variables_in(f"{node.items} {node.until}") & moving)
                moving.update([node.target] * moves)
                spread(node.body, is_conditional or moves)

    before = 0
    while len(moving) > before:
        before = len(moving)
        spread(loop.body, False)
    moving -= {each.target for each in walk(loop.body) if isinstance(each, Line) and _LENGTH.fullmatch(each.code)}
    return {each.identity for each in walk(loop.body) if isinstance(each, Size) and moving.intersection(each.codes)}


def pruned(nodes: Sequence[Node], live: frozenset[str], keeps_marks: bool) -> tuple[list[Node], frozenset[str]]:
    """The statements that are needed for the variables that are `live` after them, and those that are live before."""
    kept: list[Node] = []
    for node in reversed(nodes):
        if isinstance(node, Line):
            if node.target is None or node.target in live:
                kept.append(node)
                live = live - {node.target} | variables_in(node.code)
        elif isinstance(node, If):
            (body, first), (orelse, second) = (pruned(each, live, keeps_marks) for each in (node.body, node.orelse))
            if body or orelse:
                kept.append(replace(node, body=body, orelse=orelse))
                live = first | second | variables_in(node.test)
        elif isinstance(node, Repeat):
            live = _prune_loop(node, live, keeps_marks, kept)
        elif keeps_marks:
            kept.append(node)
            live |= variables_in(" ".join(node.codes)) if isinstance(node, Size) else frozenset()
    return kept[::-1], live


def repeated(nodes: Sequence[Node], live: frozenset[str], keeps_marks: bool) -> tuple[list[Node], frozenset[str]]:
    """As `pruned`, for statements that follow themselves."""
    while True:
        body, before = pruned(nodes, live, keeps_marks)
        if before <= live:
            return body, live
        live |= before


def _prune_loop(loop: Repeat, live: frozenset[str], keeps_marks: bool, kept: list[Node]) -> frozenset[str]:
    until, items = variables_in(loop.until), variables_in(loop.items)
    body, before = repeated(loop.body, live | until, keeps_marks)
    lines = [each for each in walk(body) if isinstance(each, Line)]
    if not any(each.target is None or each.target in live for each in lines):
        inputs = (pruned(body, until, keeps_marks)[1] - until - {loop.target}) | items
        if not inputs or not any(isinstance(each, Mark | Size) for each in walk(body)):
            if any(isinstance(each, Mark) for each in walk(body)):  # it does the same each time that it runs
                kept.append(Mark(loop.identity, is_heavy=True))
            return live
    kept.append(replace(loop, body=body))
    return before - {loop.target} | items
