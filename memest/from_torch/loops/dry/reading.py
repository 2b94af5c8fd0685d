"""Reads a loop until nothing new turns up, and keeps only what its dry loop needs."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from memest.from_torch.loops.dry.builder import NumberIn
from memest.from_torch.loops.dry.code import If, Line, Mark, Node, Repeat, Size, pruned, repeated, walk
from memest.from_torch.loops.dry.expressions import TooLargeError
from memest.from_torch.loops.dry.findings import Findings
from memest.from_torch.loops.dry.program import Numbering
from memest.from_torch.loops.dry.reader import Reader
from memest.from_torch.loops.dry.sightings import Sightings
from memest.from_torch.loops.dry.values import Cause, Computed, Pattern, Unknown, Value
from memest.from_torch.loops.dry.variables import Attribute, Cell, Scope, Variable
from memest.from_torch.loops.observed import Observed, Side, is_users
from memest.from_torch.loops.syntax import path_of

_MAX_READINGS = 12
_CONSTANT = re.compile(r"\bc\d+\b")


class Subject(NamedTuple):
    """A running loop."""

    node: ast.For | ast.While
    scope: Scope
    first_tick: int
    pattern: Pattern


class Followed(NamedTuple):
    """A variable that outlasts an iteration."""

    variable: Variable
    home: str
    is_computed: bool
    is_filled: bool  # it holds a container that the loop changes
    unknown: Cause | None  # why the dry loop can't say what an iteration leaves in it


@dataclass
class Result:
    loop: Repeat  # with its marks and sizes
    live: frozenset[str]
    variables: dict[Hashable, Followed]
    containers: dict[Hashable, str]  # the homes of those that the loop fills, and whose items take memory
    probed: dict[Hashable, Attribute]
    constants: dict[str, Any]
    generators: dict[int, Any]
    sightings: Sightings
    lookups: list[str]  # the sites of the handlers that keep the loop from work on tensors
    sides: set[Side]  # of the conditions that it works out, but for those that only leave the loop
    lengths_used: dict[str, int]
    is_provisional: bool
    lacks_a_stand_in: bool
    nodes_read: int

    def holds_with(self, lengths: Mapping[str, int]) -> bool:
        """Whether it is as good as a new reading, now that the inner loops have had these lengths."""
        is_final = not (self.is_provisional or self.lacks_a_stand_in)
        return is_final and all(lengths.get(site, 1) == length for site, length in self.lengths_used.items())


def read(
    subject: Subject, observed: Observed, number_in: NumberIn, numbering: Numbering, measured: Collection[Hashable]
) -> Result:
    """`measured` are the containers whose lengths count as sizes."""
    findings, is_provisional, nodes_read = Findings(dict(numbering.counters)), False, 0
    for _ in range(_MAX_READINGS):
        findings.is_stale = False
        reader = Reader(observed, findings, number_in, subject.scope, subject.first_tick)
        reader.read_loop(subject.node, subject.pattern)
        is_provisional, nodes_read = is_provisional or reader.is_provisional, nodes_read + reader.nodes_read
        if not findings.is_stale:
            break
    else:
        raise TooLargeError
    findings.made.clear()  # copies of the script's lists, whose tensors a skip may free
    numbering.counters = {key: each for key, each in findings.carried.items() if each == Computed("")}
    variables = {key: _followed(reader, each) for key, each in reader.variables.items() if each.is_kept}
    loop = next(each for each in reader.out if isinstance(each, Repeat))
    containers = {key: variables[key].home for key in measured if key in variables and variables[key].is_filled}
    body = [*loop.body, *_lengths(reader, containers)]
    live = _live_after(body, variables)
    body = repeated(body, live, keeps_marks=True)[0]
    used = {name for node in walk(body) for name in _CONSTANT.findall(_code_in(node))}
    sites = {each.site for each in walk(body) if isinstance(each, If) and each.site and _matters(each)}
    return Result(
        replace(loop, body=body, until=""),
        live,
        variables,
        containers,
        reader.probed,
        {name: reader.constants[name] for name in used},
        reader.generators,
        reader.sightings,
        [site for site, work_before in reader.lookups.items() if reader.tensor_work > work_before],
        {Side(site, outcome) for site in sites for outcome in (True, False)} - reader.leaves_the_loop,
        reader.lengths_used,
        is_provisional,
        reader.lacks_a_stand_in,
        nodes_read,
    )


def _followed(reader: Reader, variable: Variable) -> Followed:
    head, end = reader.known(variable), reader.at_end.get(variable.key)
    unknown = end.cause if isinstance(end, Unknown) else Cause.HIDDEN if isinstance(head, Unknown) else None
    return Followed(variable, reader.homes[variable.key], isinstance(head, Computed), _is_filled(head), unknown)


def _is_filled(value: Value) -> bool:
    return isinstance(value, Computed) and value.filling is not None


def _lengths(reader: Reader, containers: Mapping[Hashable, str]) -> Iterator[Node]:
    for key, home in containers.items():
        name = reader.temporary()
        yield from (Line(name, f"len({home})"), Size(key, (name,)))


def _live_after(body: list[Node], variables: Mapping[Hashable, Followed]) -> frozenset[str]:
    """A real iteration follows each skip, so a variable that it sets before it reads it needs no value."""
    changing = [each for each in variables.values() if each.is_computed]
    shared = [x for x in changing if not isinstance(x.variable, Cell) and not isinstance(x.variable.read(), float)]
    return pruned(body, frozenset(each.home for each in changing), keeps_marks=True)[1] | {each.home for each in shared}


def _matters(condition: If) -> bool:
    return is_users(path_of(condition.site)) or any(isinstance(x, Mark) and x.is_heavy for x in walk([condition]))


def _code_in(node: Node) -> str:
    if isinstance(node, Line | If):
        return node.code if isinstance(node, Line) else node.test
    return node.items if isinstance(node, Repeat) else ""
