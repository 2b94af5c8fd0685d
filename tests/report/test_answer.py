"""The lines that every report starts with."""

import json
import re
import shlex
from dataclasses import replace

import pytest

import memest
from memest.options import Options, settings_of
from memest.report import FORMATS, headline, notebook_html, render
from memest.result import Advice, BenchmarkSearch
from memest.version import VERSION
from tests.models import example
from tests.report.samples import (
    ADVICE,
    COMPARISON,
    CRASH,
    DOUBT,
    ESTIMATE,
    FIT,
    FITS,
    GIB,
    LAYERS,
    LEAK,
    MIB,
    POOL,
    SCRIPT,
    SHORT,
    VERIFICATION,
    doubted,
)

TOO_LARGE = replace(ESTIMATE, layers=LAYERS * 40, verdict=SHORT, fitting_batch=3, advice=ADVICE[::-1])


def words(text):
    return " ".join(text.split())


def test_the_headline_of_a_job_that_does_not_fit():
    assert headline(replace(TOO_LARGE, layers=LAYERS), width=200).splitlines() == [
        "It does not fit on the H100 80GB: it needs 1.73 GiB, so it is 750.0 MiB short.",
        "The peak is 1.04 GiB allocated, in the backward pass of body.0.conv.",
        "The largest batch that fits is 3.",
        "What helps most: Train in mixed precision (--precision amp-bf16). "
        "That is enough: the peak is then 700.0 MiB allocated.",
    ]


@pytest.mark.parametrize("format", sorted(set(FORMATS) - {"csv"}))
def test_the_answer_comes_before_any_layer(format):
    text = render(TOO_LARGE, format)
    assert text.index("It does not fit") < text.index("The largest batch that fits is 3") < text.index("stem.relu")


@pytest.mark.parametrize("format", ["table", "simplenn"])
def test_a_terminal_ends_with_the_answer_too(format):
    assert render(TOO_LARGE, format).endswith(headline(TOO_LARGE))


@pytest.mark.parametrize("result", [ESTIMATE, SCRIPT, FIT, COMPARISON, VERIFICATION])
def test_a_doubt_makes_the_answer_not_sure_and_nothing_says_that_it_fits(result):
    text = words(headline(doubted(result)))
    assert text.startswith("Not sure") and DOUBT in text and "fits" not in text.replace("whether it fits", "")


def test_what_was_seen_can_be_too_much_and_no_cure_is_then_promised():
    text = words(headline(doubted(TOO_LARGE)))
    assert text.startswith("It does not fit on the H100 80GB: it needs at least 1.73 GiB") and DOUBT in text
    assert "The largest batch that may fit is 3." in text and "The peak is then at least" in text
    assert "enough" not in text


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (ESTIMATE, "Training at batch 4 takes 1.93 GiB of GPU memory."),
        (replace(SCRIPT, leak=LEAK), "grows by 37.0 MiB a step; out of memory near step 600."),
        (replace(SCRIPT, leak=LEAK), "made at train.py:33"),
        (SCRIPT, "during training, in the backward pass of body.0.conv, at train.py:31"),
        (replace(ESTIMATE, layers=(*LAYERS[:3], replace(LAYERS[3], name="4"))), "backward pass of layer 4 (Conv)"),
        (CRASH, "The script stopped with an error. The error: KeyError"),
        (CRASH, "KeyError: 'label' The peak so far is 1.04 GiB"),
        (replace(ESTIMATE, verdict=FITS, settings={"devices": 8}), "It fits on each of 8 GPUs (H100 80GB)"),
        (replace(ESTIMATE, verdict=FITS, settings={"memory": 6 * GIB}), "It fits in 6.00 GiB"),
        (replace(TOO_LARGE, fitting_batch=0), "Not even batch 1 fits."),
        (replace(SCRIPT, advice=(Advice("Use autocast", "", 0, 0, estimated=False),)), "can't estimate by how much"),
        (COMPARISON, "It fits on 2 of 3 cards. The smallest is the Medium 4GB"),
        (replace(COMPARISON, cards=COMPARISON.cards[:1]), "the Small 1GB is 512.0 MiB short"),
        (replace(COMPARISON, cards=(replace(COMPARISON.cards[0], largest_batch=2),)), "fits on the Small 1GB is 2."),
        (VERIFICATION, "shares the estimate's guesses"),
        (replace(VERIFICATION, source="script", passed=False, errors={"allocated": 2.0}), "Go by the estimate"),
        (replace(VERIFICATION, source="module"), "This checks a step of your own module"),
        (
            replace(SCRIPT, leak=replace(LEAK, per_step=512, out_of_memory_step=None)),
            "to spare. Memory grows by 512 B",
        ),
        (replace(VERIFICATION, errors={"allocated": 0.0, "process": -0.125}), "process is 12.5% too low"),
    ],
)
def test_what_the_headline_says(result, text):
    assert text in words(headline(result))


def test_frameworks_are_named_only_for_someone_who_preallocates():
    for format in ("table", "markdown", "html"):
        assert "JAX" in render(replace(FIT, preallocation=POOL), format)
        assert "JAX" not in render(replace(FIT, preallocation=replace(POOL, asked=None, works=None)), format)


def test_the_options_of_a_report_can_be_typed_again():
    given = {"checkpoint": ["body.?", "stem"], "inplace": False, "dims": {"n": 8}, "shapes": {"y": "4x9"}}
    given |= {"memory": "6GiB", "context": 300 * MIB + 1, "margin": "3%", "torch_version": "2.11", "ema": True}
    result = replace(ESTIMATE, settings=settings_of(Options.of(**given)))
    (line,) = (line for line in render(result, width=500).splitlines() if line.startswith("Options: "))
    assert shlex.split(line)[1:] == [
        *("--dim", "n=8", "--shape", "y=4x9", "--checkpoint", "body.?", "--checkpoint", "stem", "--ema"),
        *("--no-inplace", "--torch-version", "2.11", "--memory", "6GiB", "--context", "314572801", "--margin", "0.03"),
    ]
    (line,) = (line for line in render(result, width=500, keywords=True).splitlines() if line.startswith("Options: "))
    assert Options.of(**eval(f"dict({line.removeprefix('Options: ')})")) == Options.of(**given)


@pytest.mark.parametrize("result", [ESTIMATE, TOO_LARGE, replace(FIT, limited_by="max-batch"), VERIFICATION])
def test_python_gets_keywords_instead_of_flags(result):
    result = replace(result, assumptions=(), settings={"ema": True})
    for text in (str(result), notebook_html(result).replace("<code>", "")):
        assert "ema=True" in text
        assert not any(word.lstrip("(").startswith("--") and word.strip("-") for word in text.split())


def test_json_names_the_version():
    assert json.loads(render(ESTIMATE, "json"))["version"] == VERSION


def test_fit_names_the_options_that_it_was_given_and_not_those_it_tried():
    result = memest.fit(example("resnet50"), gpu="t4", preallocate=0.5, max_batch=16)
    assert "\nOptions: --gpu t4 --max-batch 16 --preallocate 0.5\n" in render(result)
    assert "in a pool of 0.5 of the T4 16GB is 16" in headline(result)


@pytest.mark.parametrize(("cards", "is_measured"), [(["t4", "h100"], True), (["h100", "t4", "b200"], False)])
def test_a_comparison_gives_the_assumptions_of_the_card_that_it_describes(cards, is_measured):
    too_large_for_all = memest.compare(example("vgg16"), batch=5000, gpus=cards)
    assert any("context was not measured" in line for line in too_large_for_all.assumptions) != is_measured


SEARCH = BenchmarkSearch(5 * GIB, 6 * GIB, 7 * GIB, 12, 4 * GIB, "stem.conv", "backward")


@pytest.mark.parametrize("result", [ESTIMATE, SCRIPT, FIT, COMPARISON, VERIFICATION], ids=lambda x: type(x).__name__)
def test_every_answer_says_how_high_the_search_of_cudnn_benchmark_goes(result):
    text = words(headline(replace(result, benchmark_search=SEARCH)))
    assert "max_memory_allocated may reach about 5.00 GiB, and nvidia-smi may show 7.00 GiB" in text


def test_a_search_below_the_peak_gets_no_figures():
    low = replace(SEARCH, allocated=MIB, reserved=MIB, process=MIB)
    assert "cudnn.benchmark stays below these figures" in words(headline(replace(SCRIPT, benchmark_search=low)))


def test_verify_sets_the_search_beside_the_real_run():
    assert "allocated 5.00 GiB 1.03 GiB" in words(render(replace(VERIFICATION, benchmark_search=SEARCH), "table"))


def test_a_need_below_the_figure_of_nvidia_smi_is_explained():
    cache = "With memory to spare, PyTorch keeps a cache, so nvidia-smi shows up to 1.93 GiB."
    assert cache in words(headline(replace(ESTIMATE, verdict=replace(FITS, headroom=FITS.memory - 1900 * MIB))))
    assert "(1.93 GiB in nvidia-smi)" in words(text := headline(replace(ESTIMATE, verdict=FITS)))
    assert "cache" not in text


def test_the_chart_of_a_leak_names_the_step_that_the_answer_does():
    chart = render(replace(SCRIPT, leak=LEAK), "html").partition('<section id="run">')[2].partition("</section>")[0]
    assert re.findall(r"[Ss]tep (\d+)", chart) == ["600"]


def test_verify_says_that_one_rank_has_no_nccl():
    sharded = replace(VERIFICATION, source="config", errors={"allocated": 0.0, "process": 0.3})
    text = words(headline(replace(sharded, step=replace(sharded.step, devices=8))))
    assert "one rank with no NCCL" in text and "too high" not in text
    assert "NCCL" not in headline(sharded)
