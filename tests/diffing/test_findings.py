"""What a diff blames, and what passes its check. The results are built by hand, so the right answer is known."""

import json
from dataclasses import replace

import pytest

import memest
from memest.report import render
from memest.result import LayerMemory, StepPeak, TensorInfo
from tests.report.samples import (
    COMPARISON,
    CRASH,
    ESTIMATE,
    FIT,
    FITS,
    GIB,
    LEAK,
    MIB,
    NO_FIT,
    SCRIPT,
    SHORT,
    VERIFICATION,
    doubted,
    named,
)

JUDGED = replace(ESTIMATE, verdict=FITS)


def with_peak(allocated, result=ESTIMATE):
    return replace(result, peak=replace(result.peak, allocated=allocated))


def with_layers(*rows, passing=False):
    """Each row has a name, a type, and the MiB that the layer saves, or else just makes."""
    layers = tuple(
        LayerMemory(name, kind, (TensorInfo(name, (size,), "float32"),), size * MIB, 0 if passing else size * MIB)
        for name, kind, size in rows
    )
    sums = {name: sum(getattr(row, name) for row in layers) for name in ("activation", "saved", "weights")}
    peak = replace(ESTIMATE.peak, layer_index=0)
    return replace(ESTIMATE, layers=layers, totals=replace(ESTIMATE.totals, **sums), peak=peak)


def with_lines(*rows):
    sizes = {source: size * MIB for source, _, size in rows}
    return replace(SCRIPT, peak_by_line=sizes, source_lines={source: code for source, code, _ in rows})


def in_mib(changes):
    return [(each.name, each.growth / MIB) for each in changes]


def blocks(count, wide=(), prefix="blocks"):
    parts = (("attention", "Attention", 8), ("mlp.fc1", "Linear", 32))
    return [(f"{prefix}.{n}.{x}", kind, size * (1 + (n in wide))) for n in range(count) for x, kind, size in parts]


@pytest.mark.parametrize(
    ("after", "blamed"),
    [
        (blocks(40, wide=range(40)), [("blocks.*.mlp.fc1", 40 * 32), ("blocks.*.attention", 40 * 8)]),
        (blocks(40, wide=[7]), [("blocks.7.mlp.fc1", 32), ("blocks.7.attention", 8)]),
        (blocks(42), [("blocks.*.mlp.fc1", 2 * 32), ("blocks.*.attention", 2 * 8)]),
        (blocks(40, prefix="module.renamed"), []),
        ([*blocks(40, prefix="module.renamed"), ("head", "Linear", 5)], [("head", 5)]),
    ],
    ids=["all wider", "one wider", "deeper", "renamed", "renamed and added"],
)
def test_repeated_blocks_share_a_row(after, blamed):
    assert in_mib(memest.diff(with_layers(*blocks(40)), with_layers(*after)).layers) == blamed


def test_an_inserted_layer_is_blamed_and_not_those_that_it_renumbers():
    def sequence(sizes):
        return with_layers(*((f"features.{index}", "Conv", size) for index, size in enumerate(sizes)))

    short, long = sequence([64, 32, 16, 8]), sequence([64, 50, 32, 16, 8])
    assert in_mib(memest.diff(short, long).layers) == [("features.1", 50)]
    assert in_mib(memest.diff(long, short).layers) == [("features.1", -50)]


def test_outputs_that_nothing_saves_are_not_added_up():
    before, after = (with_layers(*blocks(40, wide), passing=True) for wide in ((), range(40)))
    assert in_mib(memest.diff(before, after).layers) == [("blocks.*.mlp.fc1", 32), ("blocks.*.attention", 8)]


@pytest.mark.parametrize("view", [{"top": 2}, {"depth": 1}])
def test_rows_that_a_report_leaves_out_are_not_taken_for_removed(view, tmp_path):
    (path := tmp_path / "cut.json").write_text(render(ESTIMATE, "json", **view))
    found = memest.diff(ESTIMATE, path)
    assert found.layers == () and "layers are not compared" in str(found)


def test_the_text_stays_short():
    names = [f"part_{a}{b}" for a in "abcdefghij" for b in "abcdefghij"]
    before, after = (with_layers(*((name, name, size) for name in names)) for size in (1, 3))
    text = str(memest.diff(before, after))
    assert text.count("\n") < 20 and "94 smaller changes, +188.0 MiB together." in text


FORWARD, LOSS = "y = model(x)", "loss = criterion(y, labels)"
LINES = ("train.py:10", FORWARD, 100), ("train.py:11", LOSS, 10)


@pytest.mark.parametrize(
    ("after", "blamed"),
    [
        ([("train.py:11", FORWARD, 100), ("train.py:12", LOSS, 10)], []),
        ([("copy.py:3", FORWARD, 100), ("copy.py:4", LOSS, 15)], [("copy.py:4", 5)]),
        (
            [
                ("train.py:10", "noise = torch.randn_like(x)", 7),
                ("train.py:11", FORWARD, 100),
                ("train.py:12", LOSS, 10),
            ],
            [("train.py:10", 7)],
        ),
        ([LINES[0], ("train.py:14", "loss = criterion(y.float(), labels)", 30)], [("train.py:14", 20)]),
        ([LINES[0]], [("train.py:11 (before)", -10)]),
        ([*LINES, ("train.py:20", FORWARD, 100)], [("train.py:10 and 1 like it", 100)]),
    ],
    ids=["moved", "in another file", "inserted", "edited", "removed", "repeated"],
)
def test_a_line_is_known_by_its_code(after, blamed):
    assert in_mib(memest.diff(with_lines(*LINES), with_lines(*after)).lines) == blamed


def test_a_peak_that_moves_to_validation_is_not_blamed_on_layers():
    after = replace(SCRIPT, step_peaks=(*SCRIPT.step_peaks[:3], StepPeak("validation", 2 * GIB)), layers=SCRIPT.layers)
    found = memest.diff(SCRIPT, after)
    assert in_mib(found.steps) == [("validation", 2048 - 700)]
    assert "(training) to the backward pass (validation)" in " ".join(found.answer) and "another kind" in found.notes[0]


def group(line, size, count=1):
    sizes = {"size": size * MIB, "count": count, "total": count * size * MIB}
    return replace(SCRIPT.largest_tensors[0], source=f"a.py:{line}", **sizes)


@pytest.fixture
def early(tmp_path):
    def early(name, *sizes):
        result = replace(SCRIPT, largest_tensors=tuple(group(line, size) for line, size in sizes))
        (tmp_path / name).write_text(render(result, "json").replace('"peak_by_line": {},', ""))
        return tmp_path / name

    return early


@pytest.mark.parametrize(("alive", "changes"), [(250, []), (200, [("a.py:1", -48)])])
def test_a_large_tensor_may_hide_behind_many_small_ones(early, alive, changes):
    later = replace(SCRIPT, largest_tensors=(group(1, 2, count=100),), peak_by_line={"a.py:1": alive * MIB})
    assert in_mib(memest.diff(early("a.json", (1, 50)), later).lines) == changes


def test_a_line_that_an_early_report_leaves_out_is_not_taken_for_empty(early):
    # Line 3 has only pushed line 2 off the list.
    (line,) = memest.diff(early("a.json", (1, 50), (2, 40)), early("b.json", (3, 90), (1, 50))).lines
    assert (line.name, line.before, line.after, line.growth) == ("a.py:3", None, 90 * MIB, None)


def test_settings_that_differ_are_named():
    before = replace(SCRIPT, arguments=("--data", "here", "--side", "224", "--amp"), settings={"memory": 6 * GIB})
    after = replace(
        SCRIPT,
        arguments=("--data", "here", "--side", "256", "--amp"),
        step=replace(SCRIPT.step, optimizer="sgd", gpu="T4 16GB"),
        inputs=(TensorInfo("input", (8, 3, 512, 512), "float32"),),
        batch=8,
    )
    assert {each.name: (each.before, each.after) for each in memest.diff(before, after).settings} == {
        "batch": ("4", "8"),
        "card": ("H100 80GB", "T4 16GB"),
        "arguments": ("--side 224", "--side 256"),
        "memory": ("6.00 GiB", "default"),
        "optimizer": ("adamw", "sgd"),
    }


def test_an_unknown_need_is_not_zero():
    found = memest.diff(ESTIMATE, JUDGED, max_growth=0)
    assert (found.need.before, found.need.after, found.need.growth) == (None, FITS.needed, None)
    assert found.passed and "The need is not compared" in str(found)


@pytest.mark.parametrize(
    ("limit", "passed"),
    [("7%", True), (0.07, True), ("6.9%", False), ("150%", True), ("70MiB", True), (69 * MIB, False), (0, False)],
)
def test_the_limit_is_a_share_or_a_size(limit, passed):
    assert memest.diff(with_peak(1000 * MIB), with_peak(1070 * MIB), max_growth=limit).passed is passed


@pytest.mark.parametrize("limit", ["5", 5, 1.0, "-5%", -0.1, "much", "nan%", "", True])
def test_a_limit_that_means_nothing_is_refused(limit):
    with pytest.raises(memest.OptionError, match=r"^max_growth.*% or .*MiB"):
        memest.diff(ESTIMATE, ESTIMATE, max_growth=limit)


def test_growth_of_the_need_alone_fails():
    after = replace(JUDGED, verdict=replace(FITS, headroom=FITS.headroom - GIB))
    assert memest.diff(JUDGED, after, max_growth="5%").answer[0].startswith("FAILED: the need grew")


@pytest.mark.parametrize(
    "after",
    [
        doubted(SCRIPT),
        doubted(ESTIMATE),
        doubted(COMPARISON),
        CRASH,
        replace(SCRIPT, leak=LEAK),
        replace(SCRIPT, verdict=replace(SHORT, reason="A tensor is too large to index.")),
    ],
    ids=["doubt", "no verdict", "compare", "crash", "leak", "can't run"],
)
def test_a_job_that_may_take_more_never_passes(after):
    found = memest.diff(after, after, max_growth="100%")
    assert found.passed is False and found.incomplete and "Not sure" in str(found)


def test_a_smaller_pick_counts_as_growth_and_a_larger_one_does_not():
    def passes(after):
        return memest.diff(FIT, after, max_growth="5%").passed

    assert passes(replace(FIT, batch=26))  # 27 / 26 is under 4% more
    assert not passes(replace(FIT, batch=25)) and not passes(NO_FIT)
    assert passes(with_peak(2 * FIT.peak.allocated, replace(FIT, batch=60)))
    sizes = [replace(FIT, solved="size", size=size) for size in (512, 480)]
    assert not memest.diff(*sizes, max_growth="5%").passed


def test_comparisons_are_compared_on_one_card():
    small, medium, large = COMPARISON.cards
    cards = small, replace(medium, fits=False, largest_batch=2), replace(large, needed=5 * GIB)
    step, verdict = replace(COMPARISON.step, gpu=large.gpu), replace(FITS, headroom=GIB)
    found = memest.diff(replace(COMPARISON, verdict=FITS), replace(COMPARISON, cards=cards, step=step, verdict=verdict))
    assert (found.need.before, found.need.after, found.settings) == (large.needed, 5 * GIB, ())
    assert [(each.name, each.after) for each in found.cards] == [(medium.gpu, "does not fit, largest batch 2")]


@pytest.mark.parametrize("result", [ESTIMATE, FIT, NO_FIT, COMPARISON, VERIFICATION, SCRIPT])
def test_a_result_of_any_command_equals_its_own_file(result, tmp_path):
    (path := tmp_path / "report.json").write_text(render(result, "json"))
    found = memest.diff(path, result, max_growth=0)
    assert found.passed and (found.peak.before, found.peak.growth) == (result.peak.allocated, 0)
    assert not any((found.settings, found.parts, found.steps, found.layers, found.lines, found.notes))


def test_names_stay_text():
    name = "<img src=x> | [a](http://b) @team #1 `x`\x1b[2J\n# title"
    found = memest.diff(SCRIPT, replace(named(name, doubted(SCRIPT)), peak_by_line={name: MIB}))
    markdown = found._repr_markdown_()
    assert "\x1b" not in str(found) + markdown and "\n# title" not in str(found) + markdown
    assert not [mark for mark in ("<img", " [a]", " @team", " #1", " `x", "&gt; |") if mark in markdown]
    assert markdown.count("&lt;img") >= 4


def test_python_gets_each_format():
    found = memest.diff(with_peak(GIB), with_peak(2 * GIB))
    assert json.loads(found.render("json"))["peak"]["after"] == 2 * GIB
    assert found.render("Markdown").startswith("#") and found.render() == str(found)
    with pytest.raises(memest.OptionError, match="markdown"):
        found.render("html")
