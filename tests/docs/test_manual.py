import re

import pytest

from tests.docs.pages import ROOT, blocks, run_in

MANUAL = sorted((ROOT / "docs").rglob("*.md"))
BESIDE_CODE = [page for folder in ("benchmarks", "calibration", "memest") for page in (ROOT / folder).rglob("*.md")]
PAGES = sorted([*ROOT.glob("*.md"), *MANUAL, *BESIDE_CODE])
SAMPLES = [block for page in PAGES for block in blocks(page, "console")]


def test_the_manual_is_short():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in MANUAL) <= 15_000


def test_the_memory_check_in_ci_passes_and_can_fail(tmp_path):
    commands = "".join(blocks("docs/how-to/memory-check-in-ci.md", "sh")).splitlines()
    assert [run_in(tmp_path, command).returncode for command in commands] == [0] * 5
    assert (tmp_path / "memory.html").exists() and "layer" in (tmp_path / "comment.md").read_text()
    assert run_in(tmp_path, commands[-1].replace("5%", "1%")).returncode == 1  # the batch grew by 3%
    assert run_in(tmp_path, f"{commands[0]} --batch 640").returncode == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles], target


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample[2:40])
def test_a_sample_shows_what_its_commands_print(sample, tmp_path):
    (tmp_path / "gpt2.json").write_text('{"model_type": "gpt2"}')  # the defaults are GPT-2's, so no network is needed
    for example in re.sub(r"hf:\S+", "gpt2.json", sample).split("$ ")[1:]:
        command, *shown = example.splitlines()
        assert " ".join(" ".join(shown).split()) in " ".join(run_in(tmp_path, command).stdout.split())
