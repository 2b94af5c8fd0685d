"""A message names memest's options as its reader would type them, and leaves the user's own text alone."""

import ast
import re
from pathlib import Path

import pytest

import memest
from memest.options import TABLE
from memest.report import render

PACKAGE = Path(memest.__file__).parent
FLAG = re.compile(rf"(?<![\w-])--(no-)?({'|'.join(option.flag[2:] for option in TABLE.values())})(?![\w-])")
SAID = "usage: train.py --steps 5 --no-inplace --gpu t4"


def spelled_flags(source):
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = [node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    # A single word is an argument of another program, such as nvidia-smi's --format.
    texts = [node for node in texts if " " in str(node.value)]
    return [(node.lineno, found[0]) for node in texts for found in FLAG.finditer(str(node.value))]


def test_the_scan_finds_flags_in_messages_and_nowhere_else():
    source = '"""--gpu"""\nfail(f"Give --steps {n} or --no-inplace, not --batch-size.")  # --lora'
    assert spelled_flags(source) == [(2, "--steps"), (2, "--no-inplace")]


def test_no_message_spells_a_flag_by_hand():
    files = [path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0] not in ("cli", "options")]
    found = [
        f"{path.relative_to(PACKAGE)}:{line}: {flag}"
        for path in files
        for line, flag in spelled_flags(path.read_text(encoding="utf-8"))
    ]
    assert len(files) > 100
    assert not found, "Use memest.notes.Setting, so that a caller in Python reads a keyword."


def test_a_scripts_output_is_not_reworded(tmp_path):
    (path := tmp_path / "train.py").write_text(f"print({SAID!r})")
    with pytest.raises(memest.ModelError) as raised:
        memest.estimate(path)
    assert SAID in str(raised.value)


def test_a_scripts_traceback_is_not_reworded(tmp_path):
    (path := tmp_path / "train.py").write_text(f"import torch\ntorch.ones(8).cuda()\nraise ValueError({SAID!r})")
    result = memest.estimate(path)
    for text in (result.coverage.error, str(result), render(result, "json", keywords=True)):
        assert f"ValueError: {SAID}" in text and "steps=5" not in text
