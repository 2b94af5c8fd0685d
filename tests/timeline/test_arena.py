"""Expected sizes follow from the rules of framework/bfc_arena.cc."""

from random import Random

from memest.from_onnx.onnxruntime.capped_arena import CappedArena, PatternSize, UncertainSize
from memest.timeline.arena import Arena
from memest.timeline.events import Buffer, Timeline
from memest.timeline.replay import replay

MIB = 1 << 20


def test_regions_double_and_a_request_that_forces_a_doubling_skips_the_next():
    arena, held = Arena(doubling=True), []
    for size in (MIB, MIB + 1, 5 * MIB, 5 * MIB, 1100 * MIB):
        arena.allocate(size)
        held.append(arena.reserved // MIB)
    assert held == [1, 1 + 2, 3 + 8, 11 + 8, 19 + 2048]


def test_a_chunk_is_split_only_for_half_of_it_or_for_128_mib():
    def taken(chunk, request):
        arena = Arena(doubling=False)
        arena.free(arena.allocate(chunk * MIB))
        return arena.allocate(request * MIB).size // MIB

    assert [taken(100, 50), taken(100, 51), taken(400, 272), taken(400, 273)] == [50, 100, 272, 400]


def test_a_freed_chunk_rejoins_the_rest_of_its_region_only_after_the_run():
    def held(run_ends):
        arena = Arena(doubling=True)
        arena.free(arena.allocate(MIB // 2))
        if run_ends:
            arena.end_step()
        arena.allocate(MIB)
        return arena.reserved // MIB

    assert (held(run_ends=False), held(run_ends=True)) == (3, 1)


def test_the_last_region_is_trimmed_to_the_cap_and_free_regions_are_not_given_back():
    arena = Arena(doubling=True, cap=7 * MIB)
    arena.free(arena.allocate(5 * MIB))
    assert arena.reserved == 7 * MIB
    assert arena.allocate(7 * MIB + 1) is None


def test_live_chunks_never_overlap():
    random, arena, live = Random(0), Arena(doubling=True), []
    for turn in range(2000):
        if live and random.random() < 0.48:
            arena.free(live.pop(random.randrange(len(live))))
        else:
            live.append(arena.allocate(int(2 ** random.uniform(0, 28))))
        if turn % 100 == 0:
            arena.end_step()
    spans = sorted((chunk.address, chunk.address + chunk.size) for chunk in live)
    assert all(end <= start for (_, end), (start, _) in zip(spans, spans[1:]))
    assert arena.allocated == sum(chunk.size for chunk in live) <= arena.reserved


def runs(allocator, weights, scratch, pattern=256):
    """Loads the weights, then three runs that each hold one scratch buffer; the later two ask for a pattern first."""
    buffer, block = Buffer(scratch, "workspace"), Buffer(PatternSize(pattern), "activations", optional=True)
    first = [(True, buffer, 0, "forward"), (False, buffer, 0, "forward")]
    later = [(True, block, -1, "forward"), *first, (False, block, -1, "forward")]
    setup = [(True, Buffer(size, "weights"), -1, "setup") for size in weights]
    return not replay(Timeline(setup, [first, later, later]), allocator).refused


def test_a_job_that_fits_in_only_some_load_orders_is_refused():
    # Rising, the weights fill regions of 1 and 2 MiB, and 1.5 MiB of the cap is left in one piece. Falling, the region
    # of 2 MiB comes first and the next is of 2 MiB too, which leaves 1 MiB in it and 0.5 MiB outside.
    rising, cap, scratch = [MIB, 2 * MIB], 9 * MIB // 2, MIB + 256
    assert runs(Arena(doubling=True, cap=cap), rising, scratch, pattern=4 * cap)
    assert not runs(Arena(doubling=True, cap=cap), rising[::-1], scratch, pattern=4 * cap)
    assert not runs(CappedArena(doubling=True, cap=cap), rising, scratch, pattern=4 * cap)
    assert runs(CappedArena(doubling=True, cap=2 * cap), rising, scratch, pattern=4 * cap)


def test_a_workspace_must_fit_at_its_cautious_size():
    workspace = UncertainSize.of(MIB, cautious=4 * MIB)
    assert not runs(CappedArena(doubling=False, cap=3 * MIB), [], workspace)
    assert runs(CappedArena(doubling=False, cap=9 * MIB), [], workspace)
