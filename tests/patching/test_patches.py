import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from memest.patching.import_hooks import when_imported
from memest.patching.patches import Patches, TracePatches


def adding(suffix):
    return lambda original: original() + suffix


@pytest.fixture
def library():
    return SimpleNamespace(say=lambda: "original", size=1)


@pytest.mark.parametrize("method", ["set", "wrap", "answer"])
def test_a_missing_name_is_never_skipped(library, method):
    with TracePatches() as patches, pytest.raises(AttributeError, match="shout"):
        getattr(patches, method)(library, "shout", print)
    assert not hasattr(library, "shout")


def test_a_suspension_takes_back_the_patches_of_every_instance(library):
    before = dict(vars(library))
    with TracePatches() as first, TracePatches() as second:
        first.wrap(library, "say", adding(" 1"))
        second.wrap(library, "say", adding(" 2"))
        first.set(library, "size", 2)
        first.add(library, "colour", "red")
        patched, imported = dict(vars(library)), library.say
        with pytest.raises(KeyError), first.suspended():
            with second.suspended():
                assert vars(library) == before
            assert vars(library) == before and imported() == "original"
            raise KeyError
        assert vars(library) == patched and imported() == "original 1 2"
    assert vars(library) == before and imported() == "original"


@pytest.mark.parametrize("order", ["pt", "tp", "tst"])
def test_other_patches_are_never_suspended(library, order):
    """`t` is a trace's patch, `p` the protection's, and `s` one that the protection makes in a suspension."""
    with Patches() as protection, TracePatches() as trace:
        for step in order:
            if step == "s":
                with trace.suspended():
                    protection.wrap(library, "say", adding(" p"))
            else:
                (trace if step == "t" else protection).wrap(library, "say", adding(f" {step}"))
        whole = library.say()
        with trace.suspended():
            assert library.say() == "original p"
        assert library.say() == whole and sorted(whole.split()[1:]) == sorted(order.replace("s", "p"))


def test_a_module_that_is_imported_in_a_suspension_is_patched_after_it(tmp_path, monkeypatch):
    (tmp_path / "late_library.py").write_text("def say(): return 'original'")
    monkeypatch.syspath_prepend(tmp_path)
    with TracePatches() as patches:
        patches.callback(sys.modules.pop, "late_library")
        patches.enter_context(when_imported("late_library", lambda module: patches.wrap(module, "say", adding("!"))))
        with patches.suspended():
            import late_library

            assert late_library.say() == "original"
        assert late_library.say() == "original!"
        with patches.suspended():
            assert late_library.say() == "original"


def test_patches_that_end_in_a_suspension_stay_undone(library):
    patches = TracePatches()
    patches.add(library, "colour", "red")
    with patches.suspended():
        patches.close()
    assert not hasattr(library, "colour")


def test_a_held_context_is_left_and_entered_again():
    seen = []

    @contextmanager
    def context():
        seen.append("enter")
        yield
        seen.append("exit")

    with TracePatches() as patches:
        patches.hold(context)
        with patches.suspended():
            seen.append("suspended")
    assert seen == ["enter", "exit", "suspended", "enter", "exit"]


@pytest.mark.parametrize(
    "module",
    ["patching.patches", "patching.library", "from_torch.gpu.record.recording", "from_torch.loops.growing"],
)
def test_what_the_parent_process_needs_imports_no_torch(module):
    code = f"import sys, memest.{module}; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
