"""Memory that grows from one iteration to the next: finds what it is proportional to, and counts it through skips.

What a line keeps may follow the length of a container, or the number of times that some branch is taken.
"""

from __future__ import annotations

import gc
import math
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from statistics import mean

from memest.from_torch.gpu.record.private_pools import GRAPH_OPERATORS
from memest.from_torch.loops.captured_graphs import CapturedGraphs
from memest.from_torch.loops.item_sizes import ItemSizes, Upcoming, bytes_of
from memest.from_torch.loops.laws import (
    ITERATIONS,
    RISES_FOR_A_BRANCH,
    RISES_FOR_A_CONTAINER,
    RISES_FOR_AN_AVERAGE,
    Counts,
    History,
    Law,
    Sample,
    average,
    proportional,
)
from memest.from_torch.loops.tally import Levels, Maker, Slots, Tally, block_size
from memest.timeline.events import Buffer
from memest.units import MIB

SMALL_GROWTH = 4096  # a few scalars for each step, as in a list of losses

_SHARE_THAT_MATTERS = 0.001  # of the peak
_ASSUMED_LENGTH = 1_000_000  # of a loop with no known end
_SAMPLES = 10
_BEFORE_A_BOUND = 2  # iterations that run, since the loop may end as soon as a tensor has that length
_JOINS = "cat"  # the operator that makes a tensor longer
_OBJECTS_IN_A_CYCLE = 2  # at the least, beside the tensors


class Growth:
    def __init__(self, tally: Tally, in_use: set[Maker]) -> None:
        """`in_use` are the makers whose tensors were no garbage in any run of this loop. It is added to."""
        self.laws: dict[Maker, Law] = {}
        self.item_sizes = defaultdict[Maker, ItemSizes](ItemSizes)
        self.is_unexplained = False  # in the last iteration
        self.has_risen = False  # the last iteration left more than any before it, and not by a law
        self.has_lengthened = False  # a tensor that only some iterations replace is longer than in the one before
        self.has_grown_again = False  # by no law, in an iteration like others that kept nothing
        self.net_change = 0  # in the last iteration, without what containers hold
        self.is_irregular = False  # something has been kept in several of the last iterations
        self.graphs = CapturedGraphs(tally.captures)
        self._tally, self._in_use = tally, in_use
        self._before = self._highest = Levels({}, {})
        self._lengths: Mapping[Hashable, int] = {}
        self._samples = deque[Sample](maxlen=_SAMPLES)
        self._kinds: dict[Hashable, Sample] = {}  # the last of each, since only those that grow may run again
        self._shapes: dict[Maker, list[list[tuple[int, ...]]]] = {}
        self._known_steps: dict[Maker, list[tuple[int, ...]]] = {}
        self._in_container: dict[Maker, int] = {}  # the last observation in which a container explained it
        self._explained: set[Maker] = set()  # at any time
        self._has_grown: set[Maker] = set()  # in the number of their buffers, by so much that it may matter
        self._at_first = tally.levels().sizes
        self._observed = 0
        self._awaited: dict[Maker, list[tuple[int, ...]]] = {}  # the shapes that a skip couldn't give to its tensors
        self._last_made: tuple[Mapping[Maker, int], ...] = ({}, {})  # at the start of the last two iterations

    @property
    def containers(self) -> set[Hashable]:
        return {slots.container for slots in self._tally.slots.values()}

    @property
    def follows_branches(self) -> bool:
        return any(law.rates for law in self.laws.values())

    @property
    def counts_graphs(self) -> bool:
        return any(operator in GRAPH_OPERATORS for _, operator in self.laws)

    @property
    def lengthens_a_tensor(self) -> bool:
        return any(law.shape_steps for law in self.laws.values())

    @property
    def kept_bytes(self) -> int:
        sizes = self._tally.levels().sizes if self._explained else {}
        return sum(sizes[maker] - self._at_first.get(maker, 0) for maker in self._explained)

    def has_lost_a_tensor(self) -> bool:
        """Whether a tensor that a skip couldn't lengthen is still too short after the next real iteration."""
        awaited, self._awaited = self._awaited, {}
        self._tally.advance()
        return any(
            not buffer.origin or math.prod(buffer.origin.shape) < math.prod(shape)
            for maker, shapes in awaited.items()
            for buffer, shape in zip(self._tally.newest(maker, len(shapes)), shapes)
        )

    def start_again(self) -> None:
        """What is known so far is void once some of the buffers are known to be in containers."""
        self.laws.clear()
        self.item_sizes.clear()
        self._samples.clear()
        self._kinds.clear()
        self._highest = Levels({}, {})
        pairs = zip(self._before, self._tally.levels())
        self._before = Levels(*({x: min(n, now.get(x, 0)) for x, n in before.items()} for before, now in pairs))

    def begin(self, lengths: Mapping[Hashable, int]) -> None:
        self._before, self._lengths = self._tally.levels(), lengths
        self._last_made = self._last_made[1], dict(self._tally.last_made)

    def observe(self, counts: Counts, lengths: Mapping[Hashable, int], remaining: int | None, may_decode: bool) -> None:
        """Call it when a real iteration has ended."""
        now, before = self._tally.levels(), self._before
        change = now.minus(before)
        items = {key: length - self._lengths[key] for key, length in lengths.items() if key in self._lengths}
        highest = self._highest.raised_to(before)
        self._highest = highest.raised_to(now)
        matters = max(MIB, self._tally.peak_bytes * _SHARE_THAT_MATTERS)
        rising = [
            maker
            for maker in change.sizes
            if now.sizes[maker] > highest.sizes.get(maker, 0)
            and (self.graphs.are_extrapolated or maker[1] not in GRAPH_OPERATORS)
            and (
                ((may_decode or maker[1] == _JOINS) and not change.buffers[maker])
                or block_size(change.sizes[maker]) * (remaining or _ASSUMED_LENGTH) >= matters
            )
        ]
        self._observed += 1
        if self._observed > 1:  # the first also makes what lasts, such as the optimizer's state
            self._samples.append(sample := Sample(counts, items, change))
            self._kinds[frozenset(counter for counter, times in counts.items() if times), len(counts)] = sample
        self.is_unexplained = self.has_risen = self.has_lengthened = False
        self._has_grown.update(maker for maker in rising if change.buffers[maker] > 0)
        irregular = {*filter(self._grows_now_and_then, self._has_grown)}
        self.net_change = sum(change.sizes.values())
        for maker in {*rising, *self.laws, *irregular}:
            is_longer = maker in rising and now.buffers[maker] <= highest.buffers.get(maker, 0)
            self._note_shapes(maker, now.buffers[maker], is_longer)
            earlier, latest = (each.get(maker) for each in self._last_made)
            lasted = is_longer and latest is not None and earlier == latest  # a batch is replaced in every iteration
            self.has_lengthened |= lasted
            if self._explain(maker, lengths, now, maker in rising):
                self._explained.add(maker)
            elif lasted:
                self.is_unexplained = self.has_risen = True
            elif maker in rising and (not is_longer or self._has_only_risen(maker)):
                self.is_unexplained = True
                self.has_risen |= not is_longer and change.sizes[maker] >= matters
        self.is_irregular = bool(irregular)
        again = [x for x in irregular - self.laws.keys() if now.buffers[x] > change.buffers[x] > 0]
        # A layer that is unfrozen gets these once.
        again = [x for x in again if all(b.kind not in ("optimizer", "gradients") for b in self._tally.newest(x, 1))]
        alike = [each.change.buffers for each in self._samples if each.counts == counts][:-1]
        self.has_grown_again = any(alike and not any(each.get(maker) for each in alike) for maker in again)
        self.is_unexplained |= self.graphs.runs_again
        self.is_unexplained |= len(self._samples) < _SAMPLES and bool(irregular - self.laws.keys())
        if any(now.buffers[maker] >= law.most for maker, law in self.laws.items()):
            self._collect_garbage()

    def note_measures(self, measures: Mapping[Hashable, float]) -> None:
        """Those of the iteration that was observed last."""
        change = self._samples[-1].change if self._samples and measures else Levels({}, {})
        for maker, law in self.laws.items():
            count, size = (each.get(maker, 0) for each in change)
            if count > 0 and size > 0 and law.shape_steps is None and (newest := self._tally.newest(maker, 1)):
                shape = newest[0].origin.shape if newest[0].origin else ()
                self.item_sizes[maker].add(measures, [size / count, math.prod(shape)], [[shape]])

    def bytes_for(self, counts: Counts, items: Mapping[Hashable, int]) -> int:
        """What iterations with these counts would keep."""
        added = (
            self._amount(x, law, counts, items) * block_size(law.size)
            for x, law in self.laws.items()
            if law.most == math.inf
        )
        return round(sum(added))

    def iterations_until(self, bounds: Collection[int], counts: Counts) -> int | None:
        """Until a tensor that gets longer has one of these lengths, at which the script may start to cut it short.

        It is 0 until the tensor is well past that length.
        """
        found = []
        for maker, law in self.laws.items():
            units = self._amount(maker, law, counts, {}) / (counts.get(ITERATIONS) or 1) if law.shape_steps else 0
            for buffer, steps in zip(self._tally.newest(maker, len(law.shape_steps or ())), law.shape_steps or ()):
                for length, step in zip(buffer.origin.shape if buffer.origin else (), steps):
                    ahead = [bound - length for bound in bounds if step * units > 0 and length <= bound + 2 * step]
                    found += [max(0, math.floor(each / (step * units)) - _BEFORE_A_BOUND) for each in ahead]
        return min(found, default=None)

    def extrapolate(self, counts: Counts, lengths: Mapping[Hashable, int], upcoming: Upcoming) -> None:
        """Adds what the skipped iterations would have kept. `lengths` are those of the containers after them."""
        tally = self._tally
        tally.advance()
        level = tally.levels().buffers
        for maker, law in self.laws.items():
            slots, amount = tally.slots.get(maker), self._amount(maker, law, counts, {})
            if not law.rates and slots and slots.container in lengths:
                amount = slots.others + slots.per_item * lengths[slots.container] - level[maker]
            amount = min(amount, max(0, law.most - 1 - level[maker]))
            if law.example.kind == "optimizer":
                amount = tally.take_optimizer_room(amount * law.size) / law.size
            if law.shape_steps is None:
                per_unit = max(1, round(max(law.rates.values(), default=slots.per_item if slots else 1)))
                size, sizes = law.size, self.item_sizes.get(maker)
                if amount >= 1 and sizes and sizes.follows_any(upcoming):
                    size = math.ceil(bytes_of(sizes.for_a_skip(upcoming, math.ceil(amount / per_unit))))
                tally.keep(maker, round(amount), size, per_unit, law.garbage)
            elif amount:
                self._lengthen(maker, law.shape_steps, amount)

    def _amount(self, maker: Maker, law: Law, counts: Counts, items: Mapping[Hashable, int]) -> float:
        if law.rates:  # where the samples can't tell two branches apart, the more frequent one counts
            return max(rate * counts.get(counter, 0) for counter, rate in law.rates.items())
        slots = self._tally.slots[maker]
        return slots.per_item * items.get(slots.container, 0)

    def _explain(self, maker: Maker, lengths: Mapping[Hashable, int], now: Levels, is_rising: bool) -> bool:
        earlier, samples, slots = self.laws.pop(maker, None), list(self._samples), self._tally.slots.get(maker)
        if slots and (slots.container in lengths or slots.container in self._lengths):
            self._in_container[maker] = self._observed
        elif maker in self._in_container:  # what the container took says nothing of what comes after it is full
            samples = samples[self._in_container[maker] - self._observed :]
        if not (newest := self._tally.newest(maker, 2)):
            return False
        history = History.of(maker, samples)
        law = Law({}, history.size_of_a_buffer or newest[-1].size, newest[-1])
        is_full = earlier and not earlier.rates and (self._in_container.get(maker) == self._observed or not is_rising)
        is_garbage = earlier and earlier.most < math.inf
        if self._follows_a_container(maker, history, lengths, now):
            self.laws[maker] = law
        elif earlier and is_garbage and history.buffers[-1] < 0:  # the script collects the garbage itself
            self.laws[maker] = replace(earlier, most=self._highest.buffers[maker] + 1)
        elif not is_full and (rates := self._branches(maker, history.buffers, history.counts)):
            self.laws[maker] = replace(law, rates=rates, most=earlier.most if earlier else math.inf)
            if earlier is None and law.size > SMALL_GROWTH and maker not in self._in_use:
                self._test_for_garbage(maker)
        elif earlier and (is_full or is_garbage):
            self.laws[maker] = earlier
        elif found := self._lengthening(maker, history, newest[0]) or average(history, law):
            self.laws[maker] = found
        return maker in self.laws

    def _follows_a_container(
        self, maker: Maker, history: History, lengths: Mapping[Hashable, int], now: Levels
    ) -> bool:
        slots = self._tally.slots
        if maker in slots and slots[maker].container in lengths:
            return True
        for container, rate in proportional(history.buffers, history.items, RISES_FOR_A_CONTAINER).items():
            slots[maker] = Slots(container, rate, now.buffers[maker] - rate * lengths[container])
            return True
        return False

    def _lengthening(self, maker: Maker, history: History, example: Buffer) -> Law | None:
        """For tensors that are replaced by longer ones, as by torch.cat."""
        rates = self._branches(maker, history.sizes, history.counts)
        if not rates:
            return self._uneven_lengthening(maker, history, example)
        if not (steps := self._shape_steps(maker)):
            return None
        size = max(history.sizes[-RISES_FOR_A_BRANCH:])
        return Law({counter: rate / size for counter, rate in rates.items()}, size, example, shape_steps=steps)

    def _uneven_lengthening(self, maker: Maker, history: History, example: Buffer) -> Law | None:
        """As when batches of different sizes are joined to all those before them."""
        sizes = history.sizes[1:]  # the first may have made the tensor
        is_rising = maker[1] == _JOINS and len(sizes) >= RISES_FOR_AN_AVERAGE - 1 and min(sizes) > 0
        if not (is_rising and (steps := self._shape_steps(maker))):
            return None
        size = round(sum(map(_bytes_of_step, self._tally.newest(maker, len(steps)), steps)))
        return Law({ITERATIONS: mean(sizes) / size}, size, example, shape_steps=steps) if size > 0 else None

    def _branches(self, maker: Maker, amounts: Sequence[int], counts: Sequence[Counts]) -> dict[Hashable, float]:
        rates = proportional(amounts, counts, RISES_FOR_A_BRANCH)
        idle = [x.counts for x in self._kinds.values() if not any(part.get(maker) for part in x.change)]
        exceptions = {counter: sum(bool(each.get(counter)) for each in idle) for counter in rates}
        return {counter: rate for counter, rate in rates.items() if exceptions[counter] == min(exceptions.values())}

    def _has_only_risen(self, maker: Maker) -> bool:
        """For a tensor that is replaced by a larger one. The batch that an iteration leaves may be so by chance."""
        sizes = [each.change.sizes.get(maker, 0) for each in self._samples]
        is_early = len(sizes) < RISES_FOR_A_BRANCH or (len(sizes) <= 2 * RISES_FOR_A_BRANCH and not all(sizes))
        return (
            bool(sizes)
            and min(sizes) >= 0
            and (is_early or sizes[-1] == sizes[-2] or (maker[1] == _JOINS and all(sizes)))
        )

    def _grows_now_and_then(self, maker: Maker) -> bool:
        """As a cache does. More iterations will give its average, or show that it is full."""
        history = History.of(maker, self._samples)
        rises = [counts for counts, buffers in zip(history.counts, history.buffers) if buffers > 0]
        may_recur = len(rises) > 1 or any(history.counts.count(each) > 1 for each in rises)  # no branch explains it
        return may_recur and any(history.buffers[-RISES_FOR_A_BRANCH:]) and min(history.buffers) >= 0

    def _note_shapes(self, maker: Maker, count: int, is_longer: bool) -> None:
        if is_longer:
            shapes = [each.origin.shape for each in self._tally.newest(maker, count) if each.origin]
            self._shapes[maker] = [*self._shapes.get(maker, ())[-1:], shapes]

    def _shape_steps(self, maker: Maker) -> list[tuple[int, ...]] | None:
        if len(both := self._shapes.get(maker, [])) < 2 or len(both[0]) != len(both[1]):
            return None
        steps = [tuple(new - old for old, new in zip(*pair)) for pair in zip(*both)]
        return self._known_steps.setdefault(maker, steps)  # after a skip, the last two shapes are far apart

    def _lengthen(self, maker: Maker, steps: Sequence[tuple[int, ...]], units: float) -> None:
        newest = self._tally.newest(maker, len(steps))
        shapes = {
            buffer: tuple(length + round(more * units) for length, more in zip(buffer.origin.shape, step))
            for buffer, step in zip(newest, steps)
            if buffer.origin and any(step)
        }
        if not self._tally.lengthen(shapes):
            self._awaited[maker] = [shapes.get(buffer, ()) for buffer in newest]

    def _test_for_garbage(self, maker: Maker) -> None:
        """Python collects cycles once enough objects have been made, and those that are in use then ten times later."""
        if freed := self._collect_garbage().get(maker):
            law, (young, middle, _) = self.laws[maker], gc.get_threshold()
            per_iteration = max(law.rates.values())
            law.most = per_iteration * (young / (per_iteration + _OBJECTS_IN_A_CYCLE) + middle)
            self._tally.keep(maker, freed, law.size, 0, law.garbage)
        else:  # a collection visits every object, which is too slow for a loop that runs in each step
            self._in_use.add(maker)

    def _collect_garbage(self) -> dict[Maker, int]:
        before = self._tally.levels().buffers
        gc.unfreeze()
        gc.collect()
        self._tally.free_garbage()
        self._tally.advance()
        return {maker: before[maker] - n for maker, n in self._tally.levels().buffers.items() if maker in before}


def _bytes_of_step(buffer: Buffer, step: tuple[int, ...]) -> float:
    shape = buffer.origin.shape if buffer.origin else ()
    return sum(buffer.size * more / length for more, length in zip(step, shape) if length)
