"""Reads a loop, with the loops and comprehensions inside it."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from memest.from_torch.loops.dry.builder import NumberIn
from memest.from_torch.loops.dry.code import Line, Size
from memest.from_torch.loops.dry.findings import Findings
from memest.from_torch.loops.dry.flow import Jumps, nothing
from memest.from_torch.loops.dry.statements import DATA, Statements
from memest.from_torch.loops.dry.values import (
    NUMBERS,
    Cause,
    Computed,
    Constant,
    Items,
    Pattern,
    Unknown,
    Value,
    is_computable,
    sequence,
    unknown_from,
)
from memest.from_torch.loops.dry.variables import Scope
from memest.from_torch.loops.observed import Observed
from memest.from_torch.loops.syntax import Comprehension

_MAX_UNROLLED, _MAX_UNROLLED_NUMBERS = 16, 3


class Reader(Statements):
    """One reading."""

    def __init__(
        self, observed: Observed, findings: Findings, number_in: NumberIn, scope: Scope, first_tick: int
    ) -> None:
        super().__init__(observed, findings, number_in)
        self.scope, self.jumps = scope, Jumps(self.target())
        self.constant_calls, self.callees_read = {}, set()
        self.first_tick = first_tick

    def read_loop(self, node: ast.For | ast.While, pattern: Pattern) -> None:
        self._repeat(node, "items", pattern)

    def read_ListComp(self, node: Comprehension | ast.SetComp | ast.DictComp) -> Value:
        """Its members are known if it runs over items that are known."""
        own = {each.id for clause in node.generators for each in ast.walk(clause.target) if isinstance(each, ast.Name)}
        outer, results = self.scope, []
        self.scope = outer.inner(frozenset(own), (hash(self.identity(node)),))
        first, is_exact = len(self.out), [True]

        def clause(at: int, condition: int) -> None:
            if at == len(node.generators):
                parts = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
                results.append((sequence(map(self.value, parts)) if len(parts) > 1 else self.value(parts[0]), self.out))
            elif condition == 0:
                loop = ast.copy_location(ast.For(node.generators[at].target, node.generators[at].iter, [], []), node)
                is_exact[0] &= self._loop_over(loop, partial(clause, at, 1), most=64)
            elif condition <= len(tests := node.generators[at].ifs):
                self.branch(tests[condition - 1], partial(clause, at, condition + 1), nothing)
            else:
                clause(at + 1, 0)

        clause(0, 0)
        self.scope, values = outer, [value for value, _ in results]
        if is_exact[0] and not isinstance(node, ast.DictComp):
            if all(out is self.out for _, out in results):
                return sequence(values, list)
            if all(isinstance(x, Constant) or is_computable(x) for x in values):  # the dry loop picks among them
                self.out.insert(first, Line(name := self.temporary(), "[]"))
                for value, out in results:
                    out.append(Line(name, f"appended({name}, {self.code_of(value)})", 3))
                return self.compute(name, values, is_plain=all(map(is_computable, values)))
        return self.mixed(values) if all(map(is_computable, values)) else unknown_from(values, Cause.TENSOR)

    read_GeneratorExp = read_SetComp = read_DictComp = read_ListComp

    def run_For(self, node: ast.For) -> None:
        self._loop_over(node, partial(self.block, node.body))
        self.block(node.orelse)

    def run_While(self, node: ast.While) -> None:
        turns = self.compute("0").code
        self._repeat(node, self._endless(node), DATA, lambda: self.out.append(Line(turns, f"{turns} + 1")))
        self._note_length(node, turns)

    def _note_length(self, node: ast.For | ast.While, code: str) -> None:
        """What the iterations of an inner loop keep adds up, as the graph of a model that is unrolled does."""
        if not self.is_in_library:
            self.out.append(Size((self.identity(node), "length"), (self.compute(code).code,), only_grows=True))

    def _loop_over(self, node: ast.For, body: Callable[[], None], most: int = _MAX_UNROLLED) -> bool:
        """Returns whether the dry loop has its true items."""
        if (counter := self._counter(node)) is not None:
            self._repeat(node, counter, Computed(""), body)
            return True
        items = self.value(node.iter)
        if self.knowledge is None:
            return True
        members = self.members(items, most)
        if members is None or (node.body and len(members) > _MAX_UNROLLED_NUMBERS and all(map(_is_number, members))):
            tensor_work, first_guess = self.tensor_work, len(self.guessed)
            self._repeat(node, *self._items(node, items), body)
            if self.tensor_work > tensor_work and self.may_gain_items(items):
                self.sightings.over_results[self.site(node)] = self.guessed[first_guess:]
            return all(map(is_computable, items.parts if isinstance(items, Items) else [items]))
        outer, scope, end = self.jumps, self.scope, self.target()

        def iteration(number: int, member: Value) -> None:
            self.scope = replace(scope, turn=(*scope.turn, number))
            self.jumps = Jumps(outer.result, end, self.target())
            self.assign(node.target, member)
            body()
            self.land(self.jumps.next)  # type: ignore[arg-type]

        self.in_turn(partial(iteration, *each) for each in enumerate(members))
        self.land(end)
        self.scope, self.jumps = scope, outer
        return True

    def _counter(self, node: ast.For) -> str | None:
        """The code of an `itertools.count`, if the dry loop can tell where the loop over it ends."""
        call = node.iter
        if not (isinstance(call, ast.Call) and ast.unparse(call.func).endswith("count")) or call.keywords:
            return None
        function, args = self.value(call.func), [self.value(each) for each in call.args]
        is_count = isinstance(function, Constant) and function.value is count and all(map(is_computable, args))
        if not is_count or self.identity(node) in self.findings.open_ended:
            return None
        return f"{self.name_of(count)}({', '.join(map(self.code_of, args))})"

    def _repeat(self, node: ast.For | ast.While, items: str, pattern: Pattern, block: Any = None) -> None:
        outer = self.jumps

        def body(item: str, jumps: Jumps) -> None:
            self.jumps = jumps
            if isinstance(node, ast.While):
                self.in_turn([block] if block else [])
                self.branch(node.test, partial(self.block, node.body), partial(self._end_loop, jumps))
            else:
                self.assign(node.target, self._item(node, item, pattern))
                block() if block else self.block(node.body)

        site, observed = self.site(node), self.observed
        read = partial(self.repeat, site, self.identity(node), items, body, outer)
        if self.loops and self.loops[0].site in observed.too_costly and site not in observed.on_the_gpu:
            self.unless_on_the_cpu(self.identity(node), read)
        else:
            read()
        self.jumps = outer

    def _end_loop(self, jumps: Jumps) -> None:
        if len(self.loops) == 1:
            self.stop(has_ended=True)
        self.jump(jumps.end)

    def _item(self, node: ast.For, code: str, pattern: Pattern) -> Value:
        if isinstance(pattern, tuple):
            return sequence(self._item(node, f"{code}[{at}]", each) for at, each in enumerate(pattern))
        if isinstance(pattern, Computed):
            return self.compute(code, is_plain=pattern.is_plain, is_random=pattern.is_random)
        if len(self.loops) == 1:  # the loop's own items come with their sizes
            self.out.append(
                Size((self.identity(node), code.partition("[")[2]), (self.compute(code).code,), only_grows=True)
            )
        assert isinstance(pattern, Unknown)
        return replace(pattern, is_data=len(self.loops) == 1)

    def _items(self, node: ast.For, items: Value) -> tuple[str, Pattern]:
        """The code of what an inner loop runs over, and the form of an item."""
        if isinstance(items, Items):
            if items.function is zip:
                codes, patterns = zip(*(self._items(node, each) for each in items.parts))
                return f"zip({', '.join(codes)})", patterns
            (code, pattern), start = self._items(node, items.parts[0]), [*items.parts[1:], Constant(0)][0]
            if is_computable(start):
                return f"enumerate({code}, {self.code_of(start)})", (Computed(""), pattern)
            return f"enumerate({code})", (Unknown(Cause.HIDDEN), pattern)
        if is_computable(items):
            if isinstance(items, Computed):
                self._note_length(node, f"length({items.code}, 0)")
            return self.code_of(items), Computed("", is_random=isinstance(items, Computed) and items.is_random)
        if isinstance(items, Computed):
            self.work(self.identity(node), [items])
            return f"as_many({items.code}, {self._last_length(node)})", DATA
        if isinstance(items, Constant) and isinstance(items.value, Sized) and not isinstance(items.value, Iterator):
            with suppress(Exception):  # a DataLoader over a stream has no length
                return f"repeat(None, {len(items.value)})", DATA
        self.work(self.identity(node), [items])
        if isinstance(items, Unknown) and items.of_list and items.of_list.length:
            return f"repeat(None, {items.of_list.length})", Unknown(items.cause)
        cause = unknown_from([items], Cause.TENSOR).cause
        is_counted = isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func).endswith(("range", "count"))
        return f"repeat(None, {self._last_length(node)})", Unknown(Cause.HIDDEN if is_counted else cause)

    def _endless(self, node: ast.While) -> str:
        is_open_ended = self.identity(node) in self.findings.open_ended
        return f"repeat(None, {self._last_length(node)})" if is_open_ended else "repeat(None)"

    def _last_length(self, node: ast.For | ast.While) -> int:
        return self.lengths_used.setdefault(self.site(node), self.observed.lengths.get(self.site(node), 1))


def _is_number(value: Value) -> bool:
    return isinstance(value, Constant) and isinstance(value.value, NUMBERS)
