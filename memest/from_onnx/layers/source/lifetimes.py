"""Finds when Python drops its last reference to each tensor."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from math import inf, prod

from memest.from_onnx.layers.network import ACTIVATIONS, NORMS, Network
from memest.from_onnx.layers.source.calls import Call, CallTree, Part, Step
from memest.from_onnx.layers.source.names import Names, Value

_LEVELS_OF_A_PYRAMID = 3
_NUMBER = re.compile(r"(?:^|(?<=\.))\d+(?=\.|$)")


def last_references(network: Network, hold_variables: bool | None) -> list[list[str]]:
    """For each layer, the tensors whose last variable goes once it has run.

    Where the source is hidden, `hold_variables` picks between the longest life that a local variable can give a tensor
    and the guesses in each layer's `variables` and `holds`.
    """
    released: list[list[str]] = [[] for _ in network.layers]
    for value in _Lifetimes(network, hold_variables).found():
        released[value.end].append(value.name)
    return released


class _Lifetimes:
    def __init__(self, network: Network, hold_variables: bool | None) -> None:
        self._network, self._tree = network, CallTree(network.layers)
        self._longest, self._shortest = hold_variables is True, hold_variables is False
        self._values: dict[str, Value] = {}
        self._results: dict[Step, list[Value]] = defaultdict(list)  # what a statement makes and a later one reads
        self._inner: dict[Step, list[Value]] = defaultdict(list)  # what it makes and uses up
        self._has_functions = len(self._tree.calls) > 1 or network.shows_modules

    def found(self) -> Iterator[Value]:
        self._find_values()
        for call in self._tree.calls:
            for step, value in self._returned_unread(call) if self._longest else ():
                if step.hides_code or len(step.statement.binds) > 1:
                    (self._inner if step.hides_code else self._results)[step].append(value)
            if len(call.steps) > 1:
                Names(call, self._results, self._longest).follow(len(self._network.layers) - 1)
        self._apply_guesses()
        if self._network.shows_modules and not self._shortest:
            for step, values in self._inner.items():
                if step.hides_code and self._longest:
                    _name_each(step, [value for value in values if not self._is_only_activated(value)])
                elif step.hides_code and len(step.parts) > 2:
                    self._name_stages(step, values)
                    self._name_unpacked_results(step, values)
            for call in self._tree.calls:
                if call.end - call.start + 1 >= _LEVELS_OF_A_PYRAMID:
                    self._keep_collected(call)
        for call in self._tree.calls:
            call.steps.clear()  # without these cycles, the tree's memory is free at once
        return iter(self._values.values())

    def _find_values(self) -> None:
        values, tree = self._values, self._tree
        for index, layer in enumerate(self._network.layers):
            for name in layer.inputs:
                if name in values:
                    values[name].readers.append(index)
            values.update((name, Value(name, index, [], index)) for name in layer.outputs if name)
        for value in values.values():
            last = value.readers[-1] if value.readers else value.maker
            value.end = tree.end_as_argument(value.maker, last)
            for step in tree.step_of(value.maker).outwards():
                (self._results if last > step.end else self._inner)[step].append(value)
                if last <= step.call.end:
                    break

    def _apply_guesses(self) -> None:
        """A guess counts inside hidden code, and where it says that a function returns what nothing reads."""
        tree = self._tree
        for index, layer in enumerate(self._network.layers):
            for name in (*layer.holds, *layer.variables):
                if (value := self._values.get(name)) and value.maker <= index:
                    step = tree.shared_step(value.maker, index)
                    home = tree.shared_step(value.maker, min(index, max(value.readers, default=0)))
                    is_returned = step is not home
                    if is_returned or (step.hides_code and index <= step.end):
                        end = step.call.end if is_returned else step.end
                        is_local = name in layer.variables and self._has_functions
                        value.keep_until(end if is_local else tree.end_as_argument(value.maker, index))

    def _is_only_activated(self, value: Value) -> bool:
        """A norm and the activation after it are taken to share one name."""
        layers = self._network.layers
        is_normalised = layers[value.maker].op in NORMS and value.readers == [value.maker + 1]
        return is_normalised and layers[value.maker + 1].op in ACTIVATIONS

    def _returned_unread(self, call: Call) -> Iterator[tuple[Step, Value]]:
        """If one block returns a tensor, blocks with the same layers return theirs, though nothing may read them."""
        layers, alike = self._network.layers, defaultdict[tuple[str, ...], list[Part]](list)
        for part in (part for step in call.steps for part in step.parts if part.end > part.start):
            alike[tuple(layer.op for layer in layers[part.start : part.end + 1])].append(part)
        for ops, blocks in alike.items():
            for offset in range(len(ops) - 1) if len(blocks) > 1 else ():
                made = [(part, self._values.get(layers[part.start + offset].outputs[0])) for part in blocks]
                unread = [value for part, value in made if value and max(value.readers, default=0) <= part.end]
                if len(unread) < len(blocks):
                    yield from ((call.step_at(value.maker), value) for value in unread)

    def _name_stages(self, step: Step, values: list[Value]) -> None:
        """In hidden code, a stage's result usually has its own name if it is concatenated, or skips the next stage."""
        starts = [part.start for part in step.parts]
        for value in (x for x in values if x.readers and len(self._network.tensors[x.name].shape) > 3):
            made, read = (bisect_right(starts, index) - 1 for index in (value.maker, value.readers[-1]))
            maker, reader = step.parts[made], step.parts[read]
            is_joined = reader.module is None and self._network.layers[reader.start].op == "Concat"
            skips = read > made + (1 if reader.end > reader.start else 3)
            # A loop over a decoder's stages may pop each skip connection from a list.
            taker = step.parts[min(read + is_joined, len(step.parts) - 1)]
            if maker.end > maker.start and not _loop_of(taker) and (is_joined or skips):
                value.keep_until(step.end)

    def _name_unpacked_results(self, step: Step, values: list[Value]) -> None:
        """After `residual, skip = block(x)`, a loop adds each result to a sum. So each result and `x` has a name."""
        layers, starts = self._network.layers, [part.start for part in step.parts]

        def part_at(index: int) -> Part:
            return step.parts[bisect_right(starts, index) - 1]

        def is_a_sum(index: int) -> bool:
            return layers[index].op == "Add" and part_at(index).module is None

        terms: dict[Part, list[Value]] = defaultdict(list)
        for value in values:
            if value.readers and _loop_of(part_at(value.maker)) and all(map(is_a_sum, value.readers)):
                terms[part_at(value.maker)].append(value)
        for loop in {_loop_of(part) for part, results in terms.items() if len(results) > 1}:
            rounds = [part for part in step.parts if _loop_of(part) == loop]
            for part, end in zip(rounds, [*(each.end for each in rounds[1:]), step.end]):
                for value in terms.get(part, ()):
                    value.keep_until(end)
            for value in values:
                if value.readers and is_a_sum(value.maker) and part_at(value.readers[-1]) == rounds[-1]:
                    value.keep_until(step.end)

    def _keep_collected(self, call: Call) -> None:
        """A backbone returns a list with the last feature map of each size, of which the rest may read only some."""
        modules = [part.module for step in call.steps for part in step.parts]
        if all(_NUMBER.fullmatch((module or "").removeprefix(f"{call.module}.")) for module in modules):
            return  # nn.Sequential
        local = [value for step in call.steps for value in (*self._inner.get(step, ()), *self._results.get(step, ()))]
        returned = [value for value in local if value.readers and value.readers[-1] > call.end]
        kept = _results_of_loops(call, local, returned) if self._longest and len(returned) > 1 else []
        if (pyramid := self._pyramid(local)) and (self._longest or self._returns_a_list(returned)):
            kept += pyramid
        if kept:
            callers = [self._tree.shared_step(value.maker, value.readers[-1]) for value in returned]
            end = max([call.end, *(step.end for step in callers if step.hides_code), *(x.end for x in returned)])
            for value in (*kept, *returned):
                value.keep_until(end)

    def _pyramid(self, values: list[Value]) -> list[Value]:
        """The last map of each size, for as long as they shrink. Dilated stages differ only in their channels."""
        last: dict[tuple[int, int], Value] = {}
        smallest = inf
        for value in sorted(values, key=lambda value: value.maker):
            shape = self._network.tensors[value.name].shape
            if len(shape) > 3 and (pixels := prod(shape[2:])) > 1:
                if pixels > smallest:
                    break
                last[pixels, shape[1] if self._longest else 0], smallest = value, pixels
        return list(last.values()) if len({pixels for pixels, _ in last}) >= _LEVELS_OF_A_PYRAMID else []

    def _returns_a_list(self, returned: list[Value]) -> bool:
        """The caller reads maps of several sizes, or takes one item, or gives the result a name such as `features`."""
        if len(returned) != 1:
            return len({self._network.tensors[value.name].shape for value in returned}) > 1
        (value,) = returned
        names = self._tree.shared_step(value.maker, value.readers[-1]).statement.binds
        reading = (step for step in self._tree.step_of(value.readers[-1]).outwards() if step.start > value.maker)
        return any(step.statement.takes_an_item for step in reading) or any(name.endswith("s") for name in names)


def _loop_of(part: Part) -> str | None:
    """What the modules of one list have in common."""
    return _NUMBER.sub("N", part.module) if part.module and _NUMBER.search(part.module.rpartition(".")[2]) else None


def _results_of_loops(call: Call, local: list[Value], returned: list[Value]) -> list[Value]:
    """A loop that gives out the results of two of its blocks may have gathered those of all."""
    parts = [part for step in call.steps for part in step.parts]
    loops = {index: loop for part in parts if (loop := _loop_of(part)) for index in range(part.start, part.end + 1)}
    given_out = [loops.get(value.maker) for value in returned]
    return [value for value in local if (loop := loops.get(value.maker)) and given_out.count(loop) > 1]


def _name_each(step: Step, values: list[Value]) -> None:
    """Any tensor of hidden code may have a variable of its own. Only the next round of a loop binds that again."""
    next_rounds: dict[str, list[Part]] = defaultdict(list)  # the nearest comes last
    rebound_at: dict[int, int] = {}
    following: list[Part] = []
    for part in reversed(step.parts):
        if loop := _loop_of(part):
            rounds = next_rounds[loop]
            for own in (part, *following):
                end = rounds[-1].end if rounds and own is part else rounds[-2].start - 1 if rounds[1:] else step.end
                rebound_at.update(dict.fromkeys(range(own.start, own.end + 1), end))
            rounds.append(part)
            following = []
        else:
            following.append(part)
    for value in values:
        end = rebound_at.get(value.maker, step.end)
        value.keep_until(end if value.end <= end else step.end)
