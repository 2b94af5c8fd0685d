import sys
from importlib import import_module

import pytest

from memest.errors import ModelError
from memest.patching.library import Library, Names
from memest.patching.patches import TracePatches

SOURCE = """
__version__ = "3.10.1+cpu"
class Engine:
    def __init__(self):
        self._fuel_left = 1
    def _start(self):
        pass
"""


@pytest.fixture(autouse=True)
def engines(tmp_path, monkeypatch):
    (tmp_path / "engines.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("engines", None)


def load(*names, hook=None, needed_by="", patches=None):
    library = Library("engines", "1.0 to 2.5", *names)
    with TracePatches() as own:
        library.when_imported(patches or own, "engines", hook or (lambda _: library.check()), needed_by)
        assert "engines" not in sys.modules
        return import_module("engines")


@pytest.mark.parametrize(
    "names",
    [
        Names("engines", "Engine._start"),
        Names("engines", "_fuel_left", of_instances=True),
        Names("engines", "Engine._stop", since=(3, 11)),
        Names("engines", "Engine._stop", only_in="CUDA builds"),
    ],
)
def test_a_release_that_has_what_it_should_is_accepted(names):
    assert load(names).__name__ == "engines"


@pytest.mark.parametrize(
    "names",
    [
        Names("engines", "Engine._stop"),
        Names("engines", "_fuel", of_instances=True),
        Names("engines", "Engine._stop", since=(3, 9)),
    ],
)
def test_a_missing_name_is_an_error_that_gives_the_releases(names):
    with pytest.raises(ModelError) as caught:
        load(names)
    assert f"needs engines.{names.paths}, which engines 3.10.1+cpu doesn't have" in str(caught.value)
    assert "supports engines 1.0 to 2.5" in str(caught.value)


def test_patching_a_public_name_that_is_missing_gives_the_same_error():
    with pytest.raises(ModelError, match=r"needs Engine\.run, which engines 3\.10.* supports engines 1\.0 to 2\.5"):
        load(hook=lambda module: TracePatches().answer(module.Engine, "run", print))


def test_the_error_can_wait_for_a_function_that_needs_the_name():
    with TracePatches() as patches:
        engines = load(Names("engines", "Engine._stop"), needed_by="Engine.__init__ Motor.run", patches=patches)
        with pytest.raises(ModelError, match=r"needs engines\.Engine\._stop"):
            engines.Engine()
    assert engines.Engine()._fuel_left == 1
