import pickle

import pytest

from memest.errors import OptionError
from memest.notes import Note, Placeholder, Setting, Together, as_string, joined, worded


@pytest.mark.parametrize(
    ("setting", "flag", "keyword"),
    [
        (Setting("steps", 5), "--steps 5", "steps=5"),
        (Setting("steps", Placeholder("N")), "--steps N", "steps=N"),
        (Setting("memory_format", "channels_last"), "--memory-format channels_last", 'memory_format="channels_last"'),
        (Setting("inplace", False), "--no-inplace", "inplace=False"),
        (Setting("freeze", "layer.*"), "--freeze 'layer.*'", 'freeze="layer.*"'),
        (Setting("dims", {"height": 32}), "--dim height=32", 'dims={"height": 32}'),
        (Setting("shapes", {"a b": (2, 3)}), "--shape 'a b=2x3'", 'shapes={"a b": [2, 3]}'),
        (Setting("freeze", ("a", "it's")), "--freeze a --freeze 'it'\"'\"'s'", 'freeze=["a", "it\'s"]'),
        (Together([Setting("ema", True), Setting("batch", 8)]), "--ema --batch 8", "ema=True, batch=8"),
        (Setting("gpu"), "--gpu", "gpu="),
    ],
)
def test_a_setting_is_worded_as_each_reader_would_type_it(setting, flag, keyword):
    assert (setting.worded(keywords=False), setting.worded(keywords=True)) == (flag, keyword)


def test_the_users_text_is_never_reworded():
    note = Note("It printed: {} Give {}.", "usage: --steps 5 {x}", joined(" or ", [Setting("steps", 5), "nothing"]))
    assert worded(note, keywords=True) == "It printed: usage: --steps 5 {x} Give steps=5 or nothing."


def test_an_error_keeps_its_note_between_processes():
    error = pickle.loads(pickle.dumps(OptionError(Note("Give {}.", Setting("steps", 5)))))
    assert (type(error), str(error)) == (OptionError, "Give --steps 5.")
    assert worded(error.text, keywords=True) == "Give steps=5."


def test_a_string_in_a_result_can_be_worded_again():
    string = as_string(Note("Give {}.", Setting("steps", 5)))
    assert string == "Give --steps 5."
    assert worded(string, keywords=True) == "Give steps=5."
