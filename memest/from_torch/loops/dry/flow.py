"""Branches, loops and early exits of a dry loop."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from memest.from_torch.loops.dry.builder import UNDEFINED, Builder, Exit, Knowledge, OpenLoop, Target
from memest.from_torch.loops.dry.code import If, Line, Mark, Node, Repeat, walk
from memest.from_torch.loops.dry.values import NUMBERS, Cause, Computed, Unknown, is_computable, is_same, unknown_from
from memest.from_torch.loops.dry.variables import Scope
from memest.from_torch.loops.observed import Side
from memest.from_torch.loops.syntax import path_of

_MAY_FAIL = re.compile(r"\w\[|pick\(|\.index\(|\.pop| / ")

Action = Callable[[], object]
Test = Callable[[Action, Action], None]  # reads a condition, with what follows if it holds and if it doesn't


def nothing(*_: object) -> None:
    pass


class Jumps(NamedTuple):
    """The targets of the statements that leave a block."""

    result: Target
    end: Target | None = None
    next: Target | None = None


class _Path(NamedTuple):
    """One side of a condition, read but not yet placed in the dry code."""

    side: Side
    code: list[Node]
    knowledge: Knowledge | None
    exits: list[Exit]
    written: list[Hashable]
    keeps: bool  # it puts tensors in a container
    calls: bool
    works_on_tensors: bool
    acts: bool  # it does more than test conditions and write logs


class Flow(Builder):
    scope: Scope

    @property
    def leaving(self) -> tuple[Target, ...]:
        """The targets that end the outermost loop."""
        return self.loops[0].leaving if self.loops else ()

    def target(self) -> Target:
        self.out.append(Line(flag := self.temporary(), "False"))
        return Target(flag, len(self.loops))

    def jump(self, target: Target | None) -> None:
        if target is None or target in self.leaving:
            self.stop()
        if target is not None and self.knowledge is not None:
            self.out.append(Line(target.flag, "True"))
            self.exits.append(Exit(target, self.knowledge))
        self.knowledge = None

    def land(self, target: Target) -> None:
        arriving = [each.knowledge for each in self.exits if each.target is target]
        self.exits = [each for each in self.exits if each.target is not target]
        self.knowledge = self.join([self.knowledge, *arriving])

    def in_turn(self, actions: Iterable[Action]) -> None:
        """Each action is skipped if an earlier one has jumped."""
        with self.writing(self.out):
            for action in actions:
                if self.knowledge is None:
                    break
                before = len(self.exits)
                action()
                flags = sorted({each.target.flag for each in self.exits[before:] if each.target not in self.leaving})
                if flags and self.knowledge is not None:
                    self.out.append(rest := If(f"not ({' or '.join(flags)})"))
                    self.out = rest.body

    def choose(self, site: str, test: Computed, then: Action, otherwise: Action) -> None:
        """A condition that the dry loop works out."""
        paths = self._both(site, then, otherwise, is_foreseen=True)
        self.out.append(If(test.code, paths[0].code, paths[1].code, site))
        self.exits += [*paths[0].exits, *paths[1].exits]
        self.knowledge = self.join([each.knowledge for each in paths])
        for path in paths:
            if path.knowledge is None and not _does_work(path) and all(x.target in self.leaving for x in path.exits):
                self.leaves_the_loop.add(path.side)
            may_allocate = _does_work(path) or path.works_on_tensors
            if test.is_random and not self.observed.last_taken(path.side) and may_allocate:
                self.sightings.to_force[path.side] = Cause.CHANCE  # another seed may take it

    def if_both(self, first: Test, second: Test, then: Action, otherwise: Action) -> None:
        """Either test may lead to `otherwise`, so it is read twice. An `elif` chain doubles that at each link."""
        if self.loops[0].site not in self.observed.too_large:
            first(partial(second, then, otherwise), otherwise)
            return
        end = self.target()  # as if `then` returned early, which leaves one place for `otherwise`
        then_leave = partial(self.in_turn, [then, partial(self.jump, end)])
        self.in_turn([partial(first, partial(second, then_leave, nothing), nothing), otherwise])
        self.land(end)

    def steady_outcome(self, site: str, test: Unknown) -> bool | None:
        """How a condition goes that has always gone one way, and has no reason to change."""
        taken = self._taken(site)
        return taken[0] if len(taken) == 1 and not self._cause(site, test).may_change else None

    def _taken(self, site: str) -> list[bool]:
        return [outcome for outcome in (True, False) if self.observed.last_taken(Side(site, outcome))]

    def _cause(self, site: str, test: Unknown) -> Cause:
        """What a library asks of code that wasn't read is about its settings."""
        if site in self.observed.tests_a_tensor:
            return Cause.CONTENTS
        if self.is_in_library:
            return Cause.TENSOR if test.cause == Cause.RESULT else test.cause
        return max(test.cause, Cause.HIDDEN) if test.inputs or test.is_data else test.cause

    def guess(self, site: str, identity: Hashable, test: Unknown, then: Action, otherwise: Action) -> None:
        """A condition that it can't work out. It goes as it did in the real iterations."""
        self.guessed.append(site)
        if len(self.loops) == 1 and site.startswith(path_of(self.loops[0].site)):
            self._mark_flags(identity, test)
        if not self.is_in_library:  # an iteration that reaches this condition has to run, since it may now differ
            self.mark_block(identity)
        if (outcome := self.steady_outcome(site, test)) is not None:
            self.actions += 1  # the side that is not read may hold any
            self.sightings.left_to_the_data.update([Side(site, not outcome)] * (not self.is_in_library))
            (then if outcome else otherwise)()
            return
        cause, taken = self._cause(site, test), self._taken(site)
        paths = self._both(site, then, otherwise)
        ranked = sorted(
            paths, key=lambda each: (each.side.outcome in taken, each.knowledge is not None, self._when(each))
        )
        other, followed = ranked
        for path, opposite in () if self.is_in_library else (paths, paths[::-1]):
            self._note_what_may_hide(path, opposite)
        if len(taken) == 2 and cause == Cause.SHAPE and other.keeps and not (_does_work(followed) or followed.exits):
            other, followed = followed, other  # a cache by shape may gain an item in any iteration
        must_run = self._note_other(other, followed, cause, has_run=other.side.outcome in taken)
        working = [each.side for each in paths if _does_work(each)] if not taken else []
        for side in working if cause.may_change else ():  # the first real iteration that gets here may be the last
            self.sightings.to_force[side] = cause
            self.out.append(Mark((identity, side), side, is_heavy=True))
        if must_run or working:
            self.out.append(Mark((identity, bool(taken)), is_waiting=True))
        self.out += followed.code
        self.exits += followed.exits
        self.knowledge = followed.knowledge
        is_untaken = cause.may_change and other.side.outcome not in taken and not self.is_in_library
        sides = frozenset([other.side] * is_untaken)
        changed = Unknown(cause, test.inputs, sides)
        # As in `while not done`: each iteration that there is takes this side, so what it writes is known.
        other_leaves = other.knowledge is None and all(each.target in self.leaving for each in other.exits)
        written = [*other.written, *(() if len(taken) == 1 or (taken and other_leaves) else followed.written)]
        for knowledge in (followed.knowledge, *(each.knowledge for each in followed.exits)):
            self._blur(knowledge, written, changed)
        for each in (*other.exits, *(followed.exits if other.knowledge is not None else ())):
            each.target.unknown_result = unknown_from([changed, each.target.unknown_result or changed])

    def _note_what_may_hide(self, path: _Path, opposite: _Path) -> None:
        """Decides whether memory may hide behind a look-up or a division that fails when this side is forced."""
        goes_further = opposite.knowledge is None and path.knowledge is not None
        if not (path.calls or path.works_on_tensors or goes_further or path.side in self.findings.reach_tensors):
            self.sightings.only_compute.add(path.side)
        if path.side in self.cache_hits:  # a hit takes no more memory than the miss that made its item
            self.sightings.needs_its_keys[path.side] = False
        elif path.side.site in self.asks_for_a_key and not (path.calls or path.works_on_tensors or goes_further):
            self.sightings.needs_its_keys.setdefault(path.side, False)
        elif path.works_on_tensors or goes_further or path.side in self.findings.reach_work:
            self.sightings.needs_its_keys[path.side] = True

    def _mark_flags(self, identity: Hashable, test: Unknown) -> None:
        """As in `done = loss < goal or step == last`. Where the known part changes, a real iteration decides."""
        for at, code in enumerate(sorted(test.inputs, key=lambda code: (len(code), code))):
            for flag in (True, False):
                self.out.append(If(f"is_flag({code}, {flag})", [Mark((identity, at, flag), is_heavy=True)]))

    def attempt(self, identity: Hashable, body: Action, errors: str, handler: Action) -> bool:
        """A `try` whose body may fail in the dry loop, as a look-up in a table does. Returns False if it can't."""
        tried = self._read(self.side or Side("", True), body)
        lookups = [
            each for each in walk(tried.code) if isinstance(each, Line) and each.target and _MAY_FAIL.search(each.code)
        ]
        if not lookups:
            self.out += tried.code
            self.knowledge, self.exits = tried.knowledge, self.exits + tried.exits
            return False
        for line in lookups:
            line.target, line.code = None, f"{line.target} = {line.code}"
        self.knowledge = self.join([self.knowledge, tried.knowledge])
        handled = self._read(
            self.side or Side("", False), partial(self.in_turn, [partial(self.mark, identity), handler])
        )
        self.out.append(If("", tried.code, handled.code, catches=errors))
        self.knowledge, self.exits = (
            self.join([tried.knowledge, handled.knowledge]),
            self.exits + tried.exits + handled.exits,
        )
        return True

    def handle(self, target: Target, handler: Action) -> None:
        """Reads a handler for the paths that have raised its error."""
        raised, others = [x.knowledge for x in self.exits if x.target is target], self.knowledge
        self.exits = [each for each in self.exits if each.target is not target]
        if raised:
            self.knowledge = self.join(raised)
            handled = self._read(self.side or Side("", False), handler)
            self.out.append(If(target.flag, handled.code))
            self.knowledge, self.exits = self.join([others, handled.knowledge]), self.exits + handled.exits

    def perhaps(self, action: Action) -> None:
        """Code that may run at any time, as a handler of exceptions does. Only what it writes is noted."""
        path = self._read(Side("", True), action)
        if path.knowledge is not None:
            self._blur(self.knowledge, path.written, Unknown(Cause.HIDDEN))
        self._note_exits(path)

    def unless_on_the_cpu(self, identity: Hashable, action: Action) -> None:
        """Leaves code out of the dry loop if it uses no tensor and no counter. What it writes becomes unknown."""
        to_force, first_loaded = dict(self.sightings.to_force), len(self.loaded_computed)
        path = self._read(self.side or Side("", True), action)
        follows_a_counter = not set(self.loaded_computed[first_loaded:]) <= set(path.written)
        if path.works_on_tensors or follows_a_counter or path.exits or path.knowledge is None:
            self.out += path.code
            self.knowledge, self.exits = path.knowledge, self.exits + path.exits
            return
        self.sightings.to_force = to_force
        self.mark(identity)
        self._blur(self.knowledge, path.written, Unknown(Cause.HIDDEN))

    def repeat(
        self, site: str, identity: Hashable, items: str, body: Callable[[str, Jumps], None], outer: Jumps
    ) -> None:
        """`body` takes the code of the item."""
        assert self.knowledge is not None
        end, first_exit = self.target(), len(self.exits)
        self.sightings.open_ended.update([site] * (identity in self.findings.open_ended and not self.is_in_library))
        self.outermost = self.outermost if self.loops else identity
        self.loops.append(OpenLoop(site, identity, (end, outer.result), set(), set()))
        for name in (name for at, name in self.findings.local_counts if at == site):
            self.findings.carried.setdefault((identity, self.scope.variable(name).key), Computed(""))
        for (owner, key), value in self.findings.carried.items():
            if owner == identity and key in self.variables and len(self.loops) > 1:
                self.knowledge[key] = self.carried_on(self.variables[key], self.known(self.variables[key]), value)
        head = dict(self.knowledge)
        self.out.append(loop := Repeat(identity, self.temporary(), items))
        with self.writing(loop.body):
            jumps = Jumps(outer.result, end, self.target())
            body(loop.target, jumps)
            self.land(jumps.next)  # type: ignore[arg-type]
            self.count_hidden()
        self._note_carried(identity, head)
        self.at_end = self.knowledge or {}
        self.loops.pop()
        loop.until = " or ".join(sorted({each.target.flag for each in self.exits[first_exit:]}))
        if self.loops:
            self.knowledge = self.join([head, self.knowledge])
            self.land(end)
        else:
            self.knowledge = head

    def _note_carried(self, identity: Hashable, head: Knowledge) -> None:
        for key, value in (self.knowledge or {}).items():
            variable = self.variables[key]
            before = self.known(variable, head)
            if before is value or (is_same(before, UNDEFINED) and not variable.is_kept):
                continue
            joined = self.either(variable, before, value)
            if is_same(joined, before):
                continue
            if isinstance(joined, Computed):
                joined = Computed("", joined.is_plain, joined.is_random)
            else:
                is_count = is_computable(before) and isinstance(getattr(before, "value", 0), NUMBERS)
                joined = replace(unknown_from([joined], Cause.HIDDEN if is_count else Cause.SHAPE), inputs=frozenset())
            if joined == Computed("") and not variable.is_kept and isinstance(key, tuple) and variable.name == key[-1]:
                self.findings.local_counts.add((self.loops[-1].site, variable.name))
            if self.findings.carried.get((identity, key)) != joined:
                self.findings.carried[identity, key] = joined
                self.findings.is_stale |= key in self.loops[-1].read or key in self.unread
                if len(self.loops) == 1:
                    head[key] = self.carried_on(variable, before, joined)

    def _both(self, site: str, then: Action, otherwise: Action, is_foreseen: bool = False) -> list[_Path]:
        paths, outer = [], self.is_unvisited
        for outcome, action in ((True, then), (False, otherwise)):
            has_run = [bool(self.observed.last_taken(Side(site, each))) for each in (outcome, not outcome)]
            self.is_unvisited = outer or (is_foreseen and has_run == [False, True])
            paths.append(self._read(Side(site, outcome), action))
        self.is_unvisited = outer
        return paths

    def _read(self, side: Side, action: Action) -> _Path:
        knowledge, exits, first_written = self.knowledge, self.exits, len(self.written)
        self.knowledge, self.exits, keeps = dict(knowledge or {}), [], self.keeps
        calls, tensor_work, actions = self.calls, self.tensor_work, self.actions
        with self.writing(code := [], side):  # type: ignore[var-annotated]
            action()
        effects = self.keeps > keeps, self.calls > calls, self.tensor_work > tensor_work, self.actions > actions
        path = _Path(side, code, self.knowledge, self.exits, self.written[first_written:], *effects)
        self.knowledge, self.exits = knowledge, exits
        return path

    def _when(self, path: _Path) -> int:
        return self.observed.last_taken(path.side)

    def _note_other(self, other: _Path, followed: _Path, cause: Cause, has_run: bool) -> bool:
        """Notes the side that the dry loop leaves out. Returns whether it has to be forced."""
        self._note_exits(other)
        if not cause.may_change or not self._when(followed):
            return False
        if other.knowledge is None and any(each.target in self.leaving for each in other.exits):
            self.sightings.to_stay[followed.side] = cause
            self.sightings.ends_at_a_hidden_count |= cause == Cause.HIDDEN and not self.is_in_library
        marks = [each for each in walk(other.code) if isinstance(each, Mark) and each.is_heavy]
        inner = {each.side for each in marks if each.side and not self.observed.last_taken(each.side)} - {other.side}
        self.sightings.to_force.update(dict.fromkeys(inner, cause))
        self.sightings.inside[other.side] = frozenset(each.site for each in inner)
        goes_further = followed.knowledge is None and other.knowledge is not None and not self.is_in_library
        # A library's other conditions are mostly about its settings, and would be too many to force.
        may_allocate = (marks and other.acts) or (other.works_on_tensors and cause > Cause.HIDDEN)
        if (
            inner
            or (marks and other.keeps)
            or (not has_run and (may_allocate or goes_further or other.side in self.findings.reach_work))
        ):
            self.sightings.to_force[other.side] = cause
        return other.side in self.sightings.to_force and other.side not in self.observed.forced

    def _note_exits(self, path: _Path) -> None:
        """A loop that a path out of sight may leave is taken to be as long as it last was."""
        for each in path.exits:
            for loop in self.loops[max(1, each.target.depth) :]:
                if loop.identity not in self.findings.open_ended:
                    self.findings.open_ended.add(loop.identity)
                    self.findings.is_stale = True

    def _blur(self, knowledge: Knowledge | None, keys: Iterable[Hashable], changed: Unknown) -> None:
        for key in set(keys) if knowledge is not None else ():
            assert knowledge is not None
            if key not in knowledge and not self.variables[key].is_kept and key in self.ended:
                continue
            before = self.known(self.variables[key], knowledge)
            knowledge[key] = unknown_from(
                [before, changed], Cause.HIDDEN if isinstance(before, Computed) else Cause.SHAPE
            )


def _does_work(path: _Path) -> bool:
    return any(isinstance(each, Mark) and each.is_heavy for each in walk(path.code))
