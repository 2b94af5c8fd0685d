import configparser
import re

import pytest

from memest import optional_libraries
from memest.optional_libraries import missing
from tests.docs.pages import ROOT


@pytest.mark.parametrize("library", ["bitsandbytes", "deepspeed", "diffusers", "liger_kernel", "peft", "transformers"])
def test_the_extra_that_a_message_names_has_the_library(library):
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    extra = re.search(r"\.\[(\w+)\]", str(missing(library, "It")))[1]
    assert library.replace("_", "-") in setup["options.extras_require"][extra]


@pytest.mark.parametrize(("platform", "words"), [("darwin", "no build for macOS"), ("win32", "Use memest in WSL")])
def test_a_platform_without_triton_is_told_so(monkeypatch, platform, words):
    with monkeypatch.context() as patches:
        patches.setattr(optional_libraries.sys, "platform", platform)
        message = str(missing("liger_kernel", "It"))
    assert words in message and "pip install liger-kernel" in message
