"""Tensors are grouped before the largest groups are chosen."""

from memest.planning.largest_tensors import largest_tensors
from memest.timeline.events import Buffer, Origin
from tests.models import MIB


def tensor(mebibytes, line, times=1, **facts):
    origin = Origin(f"train.py:{line}", "mm", (mebibytes, MIB // 4), "float32")
    return Buffer(int(times * mebibytes * MIB), "activations", origin=origin, **facts)


LARGE = [tensor(50, line) for line in range(100, 112)]


def test_many_small_tensors_outrank_a_few_large_ones():
    first, *others = largest_tensors([*LARGE, *(tensor(4, 7) for _ in range(200))])
    assert (first.source, first.count, first.size, first.total) == ("train.py:7", 200, 4 * MIB, 800 * MIB)
    assert [each.count for each in others] == [1] * 9


def test_so_do_those_of_many_shapes():
    first = largest_tensors([*LARGE, *(tensor(size, 7) for size in range(1, 41))])[0]
    assert (first.count, first.size, first.total) == (40, 40 * MIB, 820 * MIB)


def test_a_stand_in_counts_as_the_tensors_that_it_stands_for():
    (group,) = largest_tensors([tensor(4, 7), *(tensor(4, 7, times=499.5, is_stand_in=True) for _ in range(2))])
    assert (group.count, group.size) == (1000, 4 * MIB)
