import inspect
from dataclasses import fields

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import memest
from memest.errors import OptionError
from memest.options import SETTINGS, TABLE, Options, Settings, honoured_by
from memest.options.option import MODEL_COMMANDS, MODEL_KINDS, Group

SHAPE = (4, 3, 512, 512)


@pytest.mark.parametrize(
    "inputs",
    [
        *("4x3x512x512", "4X3X512X512", "4×3×512×512", "4,3,512,512", "[4, 3, 512, 512]", "(4, 3, 512, 512,)"),
        *("4 3 512 512", " 4 x 3 x 512 x 512\r\n", "4*3*512*512", "torch.Size([4, 3, 512, 512])", "４x3x512x512"),
        *(SHAPE, list(SHAPE), [SHAPE], ["4x3x512x512"], {0: SHAPE}, tuple(np.array(SHAPE))),
        np.broadcast_to(0.0, SHAPE),
    ],
    ids=lambda inputs: type(inputs).__name__,
)
def test_every_spelling_of_one_shape(inputs):
    assert Options.of(inputs).inputs == {0: SHAPE}


@pytest.mark.parametrize(
    ("inputs", "shapes"),
    [
        ("serving_default:0:1x8", {"serving_default:0": (1, 8)}),
        ("ids=2x16", {"ids": (2, 16)}),
        (["ids:2x16", "mask: [2, 16]", "ids:2,16"], {"ids": (2, 16), "mask": (2, 16)}),
        ([(2, 16), (2,)], {0: (2, 16), 1: (2,)}),
        ({"ids": "2x16", "sr": ()}, {"ids": (2, 16), "sr": ()}),
        (["sr:[]", "lengths:4"], {"sr": (), "lengths": (4,)}),
        ("past.0.key:1x2x0x8", {"past.0.key": (1, 2, 0, 8)}),
        ([], {}),
    ],
)
def test_named_and_several_inputs(inputs, shapes):
    assert Options.of(inputs).inputs == shapes


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("0x3x8x8", "size of 0"),
        ("image:1x3x0x0", "size of 0"),
        ("-1x3x8x8", "negative"),
        ("Nx3x8x8", "as a number"),
        ((None, 3, 8, 8), "as a number"),
        ("4xx3", "as a number"),
        ("4x3.5", "whole number"),
        ("image:", "missing"),
        (["a:1x2", "a:1x3"], "twice"),
        (f"{10**20}x3", "64-bit"),
    ],
)
def test_bad_inputs(inputs, message):
    with pytest.raises(OptionError, match=message):
        Options.of(inputs)


@pytest.mark.parametrize(
    ("name", "value", "parsed"),
    [
        ("batch", "32", 32),
        ("batch", np.int64(32), 32),
        ("batch", str(2**53 + 1), 2**53 + 1),
        ("dims", ["past=0", "total = 8"], {"past": 0, "total": 8}),
        ("dims", "a=b=3", {"a=b": 3}),
        ("values", ["sr=16000", "cache=True", "scales=0.5,1"], {"sr": 16000, "cache": 1, "scales": (0.5, 1)}),
        ("values", {"scales": np.array([0.5, 1]), "on": False}, {"scales": (0.5, 1), "on": 0}),
        ("shapes", "out:0=4x0x2", {"out:0": (4, 0, 2)}),
        ("mode", "Inference", "infer"),
        ("runtime", "KEEP_ALL", "keep-all"),
        ("precision", "AMP_bf16", "amp-bf16"),
        ("precision", "torch.float16", "fp16"),
        ("optimizer", "AdamW", "adamw"),
        ("loss", "CrossEntropy", "cross-entropy"),
        ("allocator", "expandable_segments", "expandable-segments"),
        ("freeze", "layer[1,2]", ("layer[1,2]",)),
        ("checkpoint", ["a", "b"], ("a", "b")),
        ("dropout", False, False),
        ("torch_version", "2.11.0+cu130", (2, 11)),
        ("torch_version", "2.15.0a0+git1", (2, 15)),
        ("torch_version", (2, 12), (2, 12)),
        ("gpu", "cuda:1", 1),
        ("gpu", "0", 0),
        ("gpu", 4090, "4090"),
        ("memory", "6 GB", 6 * 2**30),
        ("context", "0", 0),
        ("margin", "10%", 0.1),
        ("optimizer", None, "adamw"),
    ],
)
def test_settings_as_people_write_them(name, value, parsed):
    assert getattr(Options.of(**{name: value}), name) == parsed


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"batch": 0}, "--batch must be a whole number, 1 or more"),
        ({"batch": True}, "--batch"),
        ({"batch": float("nan")}, "--batch"),
        ({"dims": "length=-1"}, "--dim length"),
        ({"dims": "128"}, "--dim sequence_length=128"),
        ({"values": "sr=fast"}, "not a value"),
        ({"memory": 6}, "unit"),
        ({"memory": "0"}, "unit"),
        ({"optimizer": "adamm"}, "Did you mean adam"),
        ({"mode": "fp16"}, "train, infer"),
        ({"precison": "fp16"}, "Did you mean precision"),
        ({"batch_size": 4}, "Did you mean batch"),
        ({"dropout": "no"}, "True or False"),
        ({"freeze": ""}, "globs"),
        ({"gpu": -1}, "index"),
        ({"torch_version": "2.4"}, "from 2.11 on"),
        ({"torch_version": "latest"}, "not a version"),
        ({"im2col": True}, "--runtime keep-all"),
        ({"arena": "kSameAsRequested"}, "--runtime onnxruntime"),
        ({"runtime": "onnxruntime", "mode": "train"}, "--mode train doesn't apply"),
        ({"runtime": "onnxruntime", "precision": "amp-fp16"}, "amp-fp16 doesn't apply"),
        ({"runtime": "keep-all", "checkpoint": "*"}, "--runtime torch"),
        ({"memory": "1g", "context": "2g"}, "must be smaller"),
    ],
)
def test_bad_settings(keywords, message):
    with pytest.raises(OptionError, match=message):
        Options.of(**keywords)


@pytest.mark.parametrize(
    ("given", "hosts"),
    [
        ("DB.Example.com", ["db.example.com"]),
        ("db.example.com.:05432", ["db.example.com:5432"]),
        (["a:1, b", "c,a:1"], ["a:1", "b", "c"]),
        ("user:secret@db:5432,cache", ["db:5432", "cache"]),
        ("postgresql://user:se,cr:et@DB:5432/name?options=a,b", ["db:5432"]),
        ("postgresql://user:s@cret@db/name", ["db"]),
        ("mongodb://user:secret@one:27017,two:27017/name", ["one:27017", "two:27017"]),
        ("a,https://b/path,c http://user:secret@d:80#part", ["a", "b", "c", "d:80"]),
        (["[::1]:5432", "::1", "redis://[2001:DB8:0:0:0:0:0:1]/0"], ["[::1]:5432", "[::1]", "[2001:db8::1]"]),
        ([], []),
    ],
)
def test_hosts_are_normalised(given, hosts):
    assert Options.of(allow_hosts=given).allow_hosts == tuple(hosts)


@pytest.mark.parametrize(
    "given",
    ["", ",", "db:0", "db:65536", "db:secret", "*.example.com", "[::g]", "https://", "https://u:12/secret@db", 5432],
)
def test_a_bad_host_is_refused_without_its_password(given):
    with pytest.raises(OptionError, match=r"^--allow-host takes a host") as raised:
        Options.of(allow_hosts=given)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_every_kind_of_model_takes_the_options_of_protection(kind):
    assert honoured_by(kind) >= {"allow_hosts", "allow_unguarded"}


@pytest.mark.parametrize("command", MODEL_COMMANDS)
def test_each_flag_of_a_command_is_a_keyword_of_its_function(command):
    flags = {name for name, option in TABLE.items() if command in option.commands and option.group is not Group.OUTPUT}
    assert flags <= inspect.signature(getattr(memest, command)).parameters.keys()


def test_the_typed_keywords_agree_with_the_table():
    assert list(Settings.__annotations__) == list(SETTINGS)
    for name, kind in Settings.__annotations__.items():
        assert ("bool" in kind.__forward_arg__) == (not SETTINGS[name].metavar), name
        assert ("Iterable" in kind.__forward_arg__) == (SETTINGS[name].repeats and name != "gpu"), name
    internal = {"inputs", "script_size", "skips_compiling", "is_worst_case", "given"}
    assert {field.name for field in fields(Options)} == {*internal, *Settings.__annotations__}
    assert Options.of(**dict.fromkeys(Settings.__annotations__)) == Options()


_SCALARS = st.one_of(
    st.text("0123456789x,.:=[]-e% gGB²", max_size=12), st.integers(), st.floats(), st.binary(max_size=2)
)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.sampled_from(["inputs", *Settings.__annotations__]), st.one_of(_SCALARS, st.lists(_SCALARS, max_size=3)))
def test_any_value_is_read_or_refused_by_name(name, value):
    try:
        assert isinstance(Options.of(**{name: value}), Options)
    except OptionError as error:
        assert "--" in str(error)
