"""The name of a function that builds a model."""

from pathlib import Path

import pytest

from memest.from_torch.module.factory import parse_factory


@pytest.mark.parametrize(
    ("typed", "place", "name"),
    [
        ("torchvision.models:vgg16", "torchvision.models", "vgg16"),
        (" nets/small:Net.create() ", "nets/small", "Net.create"),
        ("my nets/u-net.py:make", "my nets/u-net.py", "make"),
        (Path("~/net.py:make"), str(Path.home() / "net.py"), "make"),
    ],
)
def test_each_form_is_parsed(typed, place, name):
    assert parse_factory(typed)[1:] == (place, name)


@pytest.mark.parametrize("given", ["train.py", "runs:best.onnx", "net:", "net:3", "https://a.org/b", b"net:make", None])
def test_anything_else_is_no_factory(given):
    assert parse_factory(given) is None


def test_a_file_of_that_name_comes_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net:make").touch()
    assert parse_factory("net:make") is None
