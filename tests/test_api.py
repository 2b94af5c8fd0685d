import inspect

import pytest

import memest
from memest.options import Settings
from tests.models import example


@pytest.mark.parametrize("function", [memest.estimate, memest.fit, memest.compare, memest.verify])
def test_every_keyword_shows_with_its_type_and_is_explained(function):
    parameters = inspect.signature(function).parameters
    assert parameters.keys() >= Settings.__annotations__.keys()
    assert parameters["memory"].annotation == "int | str | None"
    assert [name for name in parameters if name not in function.__doc__] == []


def test_messages_name_keywords():
    with pytest.raises(memest.OptionError, match=r'^mode="train" .* runtime="torch"'):
        memest.estimate(example("unet"), runtime="onnxruntime", mode="train")
    result = memest.estimate(example("unet"), mode="infer", optimizer="sgd")
    assert "--" not in " ".join((*result.assumptions, *result.warnings))


@pytest.mark.parametrize("inference", [{"mode": "infer"}, {"runtime": "onnxruntime"}])
@pytest.mark.parametrize(
    "setting", [{"optimizer": "adamw"}, {"loss": "mse"}, {"accumulate": True}, {"freeze": "*"}, {"checkpoint": "*"}]
)
def test_an_option_with_no_effect_gets_a_warning(inference, setting):
    plain, result = (memest.estimate(example("vgg16_trunk"), **inference, **more) for more in ({}, setting))
    (warning,) = set(result.warnings) - set(plain.warnings)
    assert warning.startswith(*setting) and "has no effect" in warning and result.peak == plain.peak


def test_an_onnx_file_takes_the_options_of_protection_without_a_warning():
    plain = memest.estimate(example("vgg16_trunk"))
    result = memest.estimate(example("vgg16_trunk"), allow_hosts="https://me:secret@DB:1/x", allow_unguarded=True)
    assert (result.warnings, result.peak, result.settings["allow_hosts"]) == (plain.warnings, plain.peak, ("db:1",))


def test_strict_judges_the_assumed_card():
    assert memest.estimate(example("vgg16"), batch=4096).verdict is None
    assert not memest.estimate(example("vgg16"), batch=4096, strict=True).verdict.fits
