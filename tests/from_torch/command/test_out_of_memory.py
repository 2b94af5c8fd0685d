"""Scripts that catch OutOfMemoryError. `work(n)` trains a step whose input takes n MiB, on a card with 1,000 free."""

import pytest

import memest
from tests.from_torch.scripts import PRELUDE
from tests.models import MIB

WORK = f"{PRELUDE}def work(mebibytes):\n    step(mebibytes << 10)\n"
CARD = {"memory": "1000MiB", "context": 0, "prelude": WORK}

ADAPTING = {
    "doubling": """
        size = 8
        while True:
            try:
                work(2 * size)
                size *= 2
            except torch.OutOfMemoryError:
                break
        assert size == 256
        for _ in range(5): work(size // 2)
    """,
    "bisecting": """
        def fits(size):
            try:
                work(size)
            except RuntimeError as error:
                if "out of memory" not in str(error):
                    raise
                return False
            return True
        low, high = 1, 4096
        while high - low > 32:
            middle = (low + high) // 2
            low, high = (middle, high) if fits(middle) else (low, middle)
        assert 200 < low < 500
        work(low // 2)
    """,
    "only printing the limit": """
        for size in (2**n for n in range(40)):
            try:
                work(size)
            except torch.cuda.OutOfMemoryError:
                break
        assert size == 512
    """,
    "halving under a broad handler": """
        size = 4096
        while True:
            try:
                for _ in range(4): work(size)
                break
            except Exception:
                size //= 2
        assert size == 256
    """,
    "accelerate": """
        from accelerate import find_executable_batch_size
        @find_executable_batch_size(starting_batch_size=700)
        def train(size):
            for _ in range(4): work(size)
            return size
        assert 200 < train() < 500
    """,
    "falling back at every step": """
        for _ in range(5):
            try:
                work(2000)
            except torch.OutOfMemoryError:
                work(100)
    """,
    "a context manager": """
        import contextlib
        @contextlib.contextmanager
        def attempt():
            try:
                yield
            except torch.OutOfMemoryError:
                pass
        for size in (4000, 2000, 100):
            with attempt():
                work(size)
                break
    """,
}
GIVING_UP = {
    "no handler": "work(2000)",
    "another error": "try: work(2000)\nexcept ValueError: pass",
    "raising again": "try: work(2000)\nexcept RuntimeError:\n    print('failed')\n    raise",
    "raising again if": "try: work(2000)\nexcept RuntimeError as error:\n    if 'memory' in str(error): raise",
    "ending the job": "try:\n    work(10)\n    work(2000)\nexcept Exception as error: print(error)",
    "ending with advice": "try:\n    work(10)\n    work(2000)\nexcept torch.OutOfMemoryError: pass\nspike(9)",
    "skipping every batch": "for _ in range(50):\n    try: work(2000)\n    except RuntimeError: continue\nwork(1)",
    "skipping two batches": "for size in (2000, 1500):\n    try: work(size)\n    except Exception: continue\nspike(9)",
    "skipping validation": "work(10)\ntry: spike(4000)\nexcept Exception: print('no validation')\nwork(10)",
    "trying for ever": "while True:\n    try:\n        work(2000)\n        break\n    except RuntimeError: pass",
}


@pytest.mark.parametrize("name", ADAPTING)
def test_code_that_adapts_runs_out_of_memory_and_fits(estimate, name):
    result = estimate(ADAPTING[name], **CARD)
    assert not result.coverage.error and result.verdict.fits and result.peak.allocated <= result.verdict.needed
    assert "ran out of memory" in str(result.warnings)


@pytest.mark.parametrize("name", GIVING_UP)
def test_code_that_gives_up_gets_its_true_peak(estimate, name):
    """The input and the layer's output are alive together."""
    result = estimate(GIVING_UP[name], **CARD)
    assert not result.incomplete and not result.verdict.fits and result.peak.allocated >= 4000 * MIB


def test_work_outside_the_handler_still_counts(estimate):
    result = estimate(ADAPTING["doubling"] + "    spike(3000)", **CARD)
    assert not result.verdict.fits and result.peak.allocated >= 3000 * MIB


def test_fit_picks_a_batch_that_needs_no_second_try(estimate):
    halving = ADAPTING["halving under a broad handler"].replace("4096", "int(__import__('sys').argv[1])")
    pick = estimate(halving.replace("assert", "#"), "{batch}", function=memest.fit, **CARD).batch
    assert 200 < pick < 500
