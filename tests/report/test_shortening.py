"""The terminal's report on code has at most 80 lines, and loses nothing in silence."""

import json
import re
from dataclasses import replace

import pytest

from memest.report import render
from memest.report.folding import Folding
from memest.report.names import names_of
from memest.report.text import elide_path
from memest.report.view import COLUMNS
from memest.result import Coverage, HostMemory, LayerCheck, LayerMemory, Stage, TensorInfo, Totals
from tests.report.samples import (
    ADVICE,
    COMPARISON,
    ESTIMATE,
    FIT,
    LEAK,
    MIB,
    SCRIPT,
    SHORT,
    TRACEBACK,
    VERIFICATION,
    alike,
    doubted,
)


def layer(name, kind, mebibytes, module=None):
    size, outputs = int(mebibytes * MIB), (TensorInfo(name, (4, 2048, 4096), "float32"),)
    return LayerMemory(name, kind, outputs, size, size, size, size, size, name if module is None else module)


def block(path):
    yield from (layer(f"{path}.attn.{name}", "Linear", 16) for name in ("query", "key", "value"))
    yield from (layer(f"{path}.attn.to_copy{f'_{n}' * bool(n)}", "Cast", 0.5, f"{path}.attn") for n in range(6))
    yield from (layer(f"{path}.mlp.{name}", "Linear", 64) for name in ("up", "down"))


LAYERS = (
    layer("embed", "Gather", 250),
    *(row for number in range(32) for row in block(f"layers.{number}")),
    layer("head", "Linear", 500),
)
PEAK_ROW = next(index for index, row in enumerate(LAYERS) if row.name == "layers.30.attn.to_copy_2")
SUM = sum(row.activation for row in LAYERS)
LARGE = {
    "layers": LAYERS,
    "is_traced": True,
    "totals": Totals(SUM, SUM, SUM, SUM, 500 * MIB, 0),
    "peak": replace(SCRIPT.peak, layer=LAYERS[PEAK_ROW].name, layer_index=PEAK_ROW),
}
DECODER = replace(SCRIPT, **LARGE)


def sentences(name, count):
    return tuple(f"{name} {number} is " + "very " * 25 + "long." for number in range(count))


def crowded(result):
    """With far too much of everything."""
    advice = tuple(replace(ADVICE[1], change=f"Change {number}", recommended=number == 19) for number in range(20))
    result = replace(
        result,
        **LARGE,
        advice=advice,
        assumptions=sentences("Assumption", 20),
        warnings=sentences("Warning", 10),
        arguments=("--an-argument",) * 200,
        leak=LEAK,
        coverage=Coverage(3, " ".join(sentences("Loop", 5)), '  File "train.py", line 1\n' * 90 + TRACEBACK),
        largest_tensors=tuple(alike(9, 9 * MIB, "activations", f"net.py:{n}", "mm") for n in range(10)),
        stages=tuple(Stage(f"stage {rank}", rank, MIB) for rank in range(64)),
        host=HostMemory(MIB, MIB, MIB, 8, 8 * MIB),
    )
    for doubt in sentences("Doubt", 4):
        result = replace(doubted(result, doubt), doubts=(doubt, *result.doubts))
    return result


CHECKED = replace(VERIFICATION, layer_checks=tuple(LayerCheck(row.name, "forward", MIB, MIB) for row in LAYERS))
RESULTS = {"estimate": replace(SCRIPT, verdict=SHORT), "fit": FIT, "compare": COMPARISON, "verify": CHECKED}


def words(text):
    return " ".join(text.split())


@pytest.mark.parametrize("width", [80, 100, 200])
@pytest.mark.parametrize("result", RESULTS.values(), ids=RESULTS)
def test_it_has_80_lines_with_the_whole_answer(result, width):
    text = render(result := crowded(result), width=width)
    assert 60 < len(text.splitlines()) <= 80 and max(map(len, text.splitlines())) <= width
    answer = json.loads(render(result, "json"))["answer"]
    assert all(sentence in words(text) for sentence in (*answer, *sentences("Doubt", 4)))
    assert "--full shows everything." in words(text)


@pytest.mark.parametrize("width", [80, 120])
@pytest.mark.parametrize(("noun", "count"), [("Assumption", 20), ("Warning", 10), ("Change", 20)])
def test_what_is_left_out_is_counted(noun, count, width):
    body, _, closing = words(render(crowded(RESULTS["estimate"]), width=width)).partition("Not shown: ")
    left_out = re.search(rf"(\d+) (more )?{noun.lower()}", closing)
    assert len(set(re.findall(rf"{noun} (\d+) ", body))) + (int(left_out[1]) if left_out else 0) == count


def test_the_recommended_change_and_the_first_assumptions_stay():
    advice = tuple(replace(ADVICE[1], change=f"Change {number}", recommended=number == 59) for number in range(60))
    assert "\n  Change 59 " in render(replace(DECODER, advice=advice))
    shown = re.findall(r"Assumption (\d+)", render(replace(DECODER, assumptions=sentences("Assumption", 40))))
    assert 2 <= len(shown) < 40 and shown == [str(number) for number in range(len(shown))]


def test_no_doubt_is_dropped_even_if_they_alone_are_too_long():
    doubts = sentences("Doubt", 60)
    text = words(render(replace(DECODER, incomplete=True, doubts=doubts, warnings=doubts)))
    assert all(doubt in text for doubt in doubts)


@pytest.mark.parametrize("most", [3, 4, 6, 9, 20, 100])
@pytest.mark.parametrize("peak", [-1, 0, PEAK_ROW])
def test_folded_rows_hold_each_layer_once_and_the_peaks_by_itself(most, peak):
    rows = Folding(LAYERS, names_of(LAYERS), peak).rows(most)
    assert len(rows) <= most and sorted(index for row in rows for index in row.members) == list(range(len(LAYERS)))
    assert peak < 0 or [peak] in [row.members for row in rows]
    for column in COLUMNS[:-1]:
        assert sum(getattr(each.row, column) for each in rows) == SUM


def folded(layers, most):
    return {each.name.short: each.row.type for each in Folding(layers, names_of(layers), -1).rows(most)}


def test_blocks_are_opened_as_far_as_there_is_room():
    assert folded(LAYERS, 3) == {"embed": "Gather", "layers.{0-31}": "32 x block", "head": "Linear"}
    assert folded(LAYERS, 8)["layers.{0-31}.attn.to_copy"] == "192 x Cast"


@pytest.mark.parametrize(
    ("paths", "name"),
    [
        ([f"encoder_layer_{number}" for number in range(12)], "encoder_layer_{0-11}.mlp.up"),
        (["0", "2", "3", "4"], "{0,2-4}.mlp.up"),
        ([str(number) for number in range(0, 30, 2)], "{0,2,…,28}.mlp.up"),
        (["stage1", "stage4"], "stage4.mlp.up"),
    ],
)
def test_the_name_of_repeated_blocks(paths, name):
    assert name in folded([row for path in paths for row in block(path)], 14)


def test_blocks_with_other_modules_stay_apart():
    layers = [*block("0"), layer("0.shortcut", "Conv", 900), *block("1"), *block("2")]
    assert folded(layers, 2) == {"0": "12 layers", "{1-2}": "2 x block"}


def test_a_name_is_not_cut_inside_its_numbers():
    path = "model.layers.{10-31}.self_attention.query"
    assert all("{10-31}" in elide_path(path, width) for width in range(20, len(path)))


def test_the_printed_rows_add_up_to_the_total():
    lines = render(DECODER).splitlines()
    first, last = [number for number, line in enumerate(lines) if line.startswith("  ----")][:2]
    rows = lines[first + 1 : last]
    assert sum(float(row.split()[-2]) for row in rows) == float(lines[last + 1].split()[-2]) == SUM / MIB
    assert sum(row.startswith("* layers.30.attn.to_copy_2 ") for row in rows) == 1


@pytest.mark.parametrize(
    ("result", "format", "options"),
    [
        (DECODER, "table", {"full": True}),
        (DECODER, "table", {"top": len(LAYERS)}),
        (replace(DECODER, is_traced=False), "table", {}),
        *((DECODER, format, {}) for format in ("json", "csv", "markdown", "html")),
    ],
)
def test_where_every_row_is_kept(result, format, options):
    assert len(set(re.findall(r"layers\.\d+\.mlp\.down", render(result, format, width=120, **options)))) == 32


def test_depth_and_top_give_the_rows_that_they_ask_for():
    assert len(re.findall(r"\n[ *] layers\.\d+ +11 layers", render(DECODER, depth=2))) == 32
    text = render(DECODER, top=5)
    assert f"the {len(LAYERS) - 5} smaller rows not shown" in words(text) and len(text.splitlines()) <= 80
    text = render(replace(CHECKED, **LARGE), top=90)
    assert text.count(" forward ") == 90 and f"Not shown: {len(LAYERS) - 90} rows" in text


def test_python_is_told_how_to_see_everything():
    assert "memest.report.render(result, full=True) shows everything" in words(str(DECODER))


@pytest.mark.parametrize("width", [80, 100, 160])
@pytest.mark.parametrize("format", ["table", "markdown", "html"])
def test_the_answer_and_the_table_give_the_peaks_layer_one_name(format, width):
    modules = [f"backbone.stage3.{number}.attention.projection" for number in range(len(ESTIMATE.layers))]
    layers = [replace(row, name=f"/{x}/Conv".replace(".", "/"), module=x) for row, x in zip(ESTIMATE.layers, modules)]
    result = replace(ESTIMATE, layers=tuple(layers), peak=replace(ESTIMATE.peak, layer=layers[3].name))
    text = re.sub("<[^>]*>", " ", render(result, format, width=width))
    name = re.search(r"backward pass of (\S+?)\.? ", words(text))[1]
    assert re.search(rf"(\* |\| |this row: | ){re.escape(name)}(\.\n| +Conv| \(peak\))", text)


def test_a_need_below_the_process_figure_is_explained_on_a_card_that_is_too_small():
    peak = replace(DECODER.peak, process=2 * SHORT.needed)
    assert "The need is less." in render(replace(DECODER, verdict=SHORT, peak=peak), width=80)


def test_optimizer_state_that_comes_after_the_peak_is_no_part_of_it():
    peak = replace(DECODER.peak, breakdown={**DECODER.peak.breakdown, "optimizer": 0})
    text = render(replace(DECODER, peak=peak, totals=replace(DECODER.totals, optimizer=MIB)))
    assert re.search(r"optimizer state .* not all alive at the peak", text)
