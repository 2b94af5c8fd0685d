import csv
import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

import memest
from memest.report import FORMATS, notebook_html, render
from memest.result import Moment, OutOfMemory, TensorInfo
from memest.units import format_size
from tests.models import ROOT, example
from tests.report.samples import (
    ADVICE,
    COMPARISON,
    CRASH,
    DOUBT,
    ESTIMATE,
    FIT,
    GIB,
    LAYERS,
    MIB,
    NO_FIT,
    POOL,
    SCRIPT,
    SHORT,
    VERIFICATION,
    doubted,
    named,
)

GOLDEN = Path(__file__).parent / "golden"
RESULTS = {
    "estimate": replace(ESTIMATE, verdict=SHORT, advice=ADVICE, fitting_batch=1),
    "fit": replace(FIT, preallocation=POOL),
    "no_fit": NO_FIT,
    "verify": VERIFICATION,
    "script": SCRIPT,
    "compare": COMPARISON,
}
each_result = pytest.mark.parametrize("result", RESULTS.values(), ids=RESULTS)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    "name", [*(f"{kind}.table" for kind in RESULTS), "estimate.simplenn", "estimate.md", "estimate.tex"]
)
def test_layout(name):
    kind, format = name.split(".")
    assert render(RESULTS[kind], format) == (GOLDEN / name).read_text(encoding="utf-8")


@each_result
@pytest.mark.parametrize("format", FORMATS)
def test_no_format_passes_on_a_control_character(result, format):
    text = render(named("a\x1b[2J\x9b\u202e\u2066\r\n\x00\u2028\udc80\x01z", result), format)
    assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize("format", FORMATS)
def test_a_graph_with_no_layers(format):
    peak = replace(ESTIMATE.peak, allocated=0, layer="", layer_index=-1, breakdown={"weights": 0})
    empty = replace(ESTIMATE, layers=(), inputs=(), peak=peak, moments=(Moment(-1, "setup", (0,) * 6),))
    assert "stem.conv" not in render(empty, format, depth=1, top=1)


@pytest.mark.parametrize("format", sorted(set(FORMATS) - {"csv"}))
@each_result
def test_an_incomplete_result_says_so(result, format):
    assert DOUBT in " ".join(re.sub("</?code>", "", render(doubted(result), format)).split())


@pytest.mark.parametrize("width", [80, 100, 140])
@pytest.mark.parametrize("format", ["table", "simplenn"])
def test_long_names_keep_their_end_and_the_page_its_width(format, width):
    shape = (TensorInfo("y", (128, 2048, 112, 112), "float32"),) * 3
    name = "model.encoder.layers.11.attention." * 5 + "q_proj"
    layers = tuple(replace(row, name=name, type="SkipSimplifiedLayerNormalization", outputs=shape) for row in LAYERS)
    advice = (replace(ADVICE[1], change="Checkpoint the blocks " * 8),)
    text = render(replace(ESTIMATE, layers=layers, advice=advice, assumptions=("word " * 90,)), format, width=width)
    assert max(map(len, text.splitlines())) <= width
    assert text.count("q_proj") >= len(LAYERS)


def test_scoped_names_give_way_to_module_paths_only_when_they_are_too_long():
    layers = tuple(replace(row, name=f"/model/backbone/trunk/{row.module}/{row.type}") for row in LAYERS)
    result = replace(ESTIMATE, layers=layers)
    assert "* body.0.conv " in render(result, width=100)
    assert "* /model/backbone/trunk/body.0.conv/Conv " in render(result, width=140)


def test_numbered_nodes_are_shown_by_module_but_keep_their_names_in_data():
    layers = tuple(replace(row, name=f"node_op_{index}") for index, row in enumerate(LAYERS))
    result = replace(ESTIMATE, layers=layers, peak=replace(ESTIMATE.peak, layer="node_op_3"))
    for format in FORMATS:
        assert ("node_op_3" in render(result, format)) == (format in ("csv", "json"))
        assert "body.0.conv" in render(result, format)


def test_json_has_the_documented_shape():
    report = json.loads(render(VERIFICATION, "json"))
    assert report["inputs"] == [{"name": "input", "shape": [4, 3, 512, 512], "dtype": "float32"}]
    assert report["layers"][3] == {
        "name": "body.0.conv",
        "type": "Conv",
        "module": "body.0.conv",
        "outputs": [{"name": "body.0.conv_out", "shape": [4, 32, 256, 256], "dtype": "float32"}],
        "activation": 32 * MIB,
        "saved": 64 * MIB,
        "weights": 2 * MIB,
        "gradient": 34 * MIB,
        "workspace": 96 * MIB,
    }
    assert sum(report["peak"]["breakdown"].values()) == report["peak"]["allocated"] == 1062 * MIB
    assert report["measured"].keys() == report["peak"].keys()
    assert {"batch", "outputs", "totals", "per_sample", "assumptions", "warnings"} < report.keys()


def test_json_stays_valid_when_nothing_was_measured():
    check = replace(VERIFICATION, errors={"allocated": float("inf")})
    assert json.loads(render(check, "json"))["errors"] == {"allocated": None}


def test_depth_sums_a_module_and_keeps_its_largest_workspace():
    report = json.loads(render(ESTIMATE, "json", depth=1))
    rows = [(row["name"], row["activation"] // MIB, row["workspace"] // MIB) for row in report["layers"]]
    assert rows == [("stem", 256, 268), ("body", 64 + 32 + 1, 96), ("head", 1, 0)]
    assert report["peak"]["layer_index"] == 1


def test_depth_folds_by_scope_where_there_are_no_modules():
    layers = tuple(replace(row, name=row.name.replace(".", "/"), module="") for row in LAYERS)
    report = json.loads(render(replace(ESTIMATE, layers=layers), "json", depth=1))
    assert [row["name"] for row in report["layers"]] == ["stem", "body", "head"]


def test_top_keeps_the_largest_and_says_what_it_left_out():
    rows = csv.DictReader(render(ESTIMATE, "csv", top=2).splitlines())
    assert [(row["name"], row["peak"]) for row in rows] == [("stem.conv", "0"), ("stem.relu", "0")]
    table = " ".join(render(ESTIMATE, top=2).split())
    assert "4 smaller rows not shown" in table and "in the backward pass of body.0.conv" in table


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (replace(ESTIMATE, totals=replace(ESTIMATE.totals, kv_cache=3 * GIB)), "key/value cache 3.00 GiB"),
        (replace(ESTIMATE, verdict=replace(SHORT, tight=True)), "750.0 MiB short of a safe margin"),
        (replace(FIT, solved="size", size=608, batch=2), "largest size at batch 2 that fits on the H100 80GB is 608"),
        (replace(FIT, gpu_mem_limit=5 * GIB), "gpu_mem_limit to 5368709120"),
        (replace(FIT, limited_by="max-batch"), "limited by --max-batch"),
        (replace(FIT, confirmed=False), "REFUTED"),
        (replace(FIT, preallocation=replace(POOL, lowest=0.9)), "No fraction works: batch 1 needs 0.9 of"),
        (replace(FIT, preallocation=replace(POOL, lowest=1.01)), "needs more than the card's total"),
        (
            replace(VERIFICATION, out_of_memory=OutOfMemory("head", "backward", GIB)),
            "of head (Linear), asking for 1.00 GiB",
        ),
    ],
)
def test_what_the_table_says(result, text):
    assert text in " ".join(render(result).split())


def test_simplenn_gives_padding_as_top_bottom_left_right():
    layer = replace(LAYERS[0], window=replace(LAYERS[0].window, support=(1, 7), padding=(0, 2, 1, 3)))
    text = render(replace(ESTIMATE, layers=(layer,)), "simplenn").replace(" ", "")
    assert "support|n/a|1x7|" in text and "pad|n/a|0x1x2x3|" in text


@pytest.mark.parametrize(
    ("name", "cell"),
    [*((name, f"'{name}") for name in ("=1+1", "+1", "-1", "@SUM(A1)", " =1")), ("a;=1", "a;'=1"), ('a,"b"', 'a,"b"')],
)
def test_csv_holds_no_formula(name, cell):
    assert next(csv.DictReader(render(named(name), "csv").splitlines()))["name"] == cell


def test_csv_of_a_fit_and_of_a_verification():
    (pick,) = csv.DictReader(render(NO_FIT, "csv").splitlines())
    assert (pick["batch"], int(pick["headroom"])) == ("0", -750 * MIB)
    assert render(VERIFICATION, "csv").splitlines()[1] == f"allocated,peak,{1062 * MIB},{1050 * MIB}"


def test_markdown_holds_no_markup():
    text = render(named("a|b <i>_c_ [d](http://e) `f` g_h"), "markdown")
    assert r"| a\|b &lt;i&gt;\_c\_ \[d\](http\://e) \`f\` g_h |" in text


def test_latex_holds_no_command():
    text = render(named(r"[\input{x}] $&#%_^^5c"), "latex")
    assert r"\item {[}\textbackslash{}input\{x\}{]} \$\&\#\%\_\textasciicircum{}\textasciicircum{}5c" in text
    assert r"\input" not in text


@each_result
def test_html_holds_names_as_text_and_loads_nothing(result):
    name = '"></title></script><img src=x onerror=alert(1)>'
    for text in (render(named(name, result), "html"), fragment := notebook_html(named(name, result))):
        page = Page(text)
        assert name in page.text
        assert not page.tags & {"img", "link"} and not page.attributes & {"src", "href", "onerror"}
        assert not re.search(r"url\(|@import|https?:", text)
    assert "script" not in Page(fragment).tags


def test_the_notebook_style_is_scoped():
    style = re.search("<style>(.*)</style>", notebook_html(ESTIMATE), re.DOTALL)[1]
    selectors = [selector for rule in re.findall(r"([^{}]+){", style) for selector in rule.split(",")]
    assert selectors and all(selector.strip().startswith(".memest ") for selector in selectors)


def test_a_long_step_is_thinned_without_losing_its_peak():
    quiet = (ESTIMATE.moments[1],) * 5000
    text = render(replace(ESTIMATE, moments=(*quiet, ESTIMATE.moments[5], *quiet)), "html")
    assert text.count('class="strip"') < 1000
    assert "body.0.conv (Conv), in the backward pass: 1.04 GiB" in text


@pytest.mark.parametrize("prefix", ["node_op_", "/block/Op_"])
def test_rows_of_one_module_get_different_names(prefix):
    types = ("MatMul", "Softmax", "MatMul")
    layers = [replace(LAYERS[0], name=f"{prefix * 9}{i}", type=kind, module="attn") for i, kind in enumerate(types)]
    lines = render(replace(ESTIMATE, layers=tuple(layers))).splitlines()
    names = [line.split()[0] for line in lines if "4x64x512x512" in line]
    assert names == ["attn/MatMul", "attn/Softmax", "attn/MatMul#2"]


def test_csv_of_a_comparison():
    rows = csv.DictReader(render(COMPARISON, "csv").splitlines())
    assert [(row["gpu"], row["fits"], row["largest_batch"]) for row in rows] == [
        ("Small 1GB", "0", "0"),
        ("Medium 4GB", "1", "15"),
        ("Large 8GB", "1", "38"),
    ]


@each_result
def test_the_manual_names_every_field_and_column(result):
    manual = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    names = [*json.loads(render(result, "json")), *render(result, "csv").splitlines()[0].split(",")]
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_a_name_that_is_cut_keeps_the_number_of_its_block():
    paths = [f"model.encoder.layer.{block}.attention.output.dense_projection_dropout" for block in (1, 11)]
    layers = tuple(replace(LAYERS[0], name=path, module=path) for path in paths)
    names = [line.split()[0] for line in render(replace(ESTIMATE, layers=layers)).splitlines() if "4x64x512" in line]
    assert [name.split("…")[0] for name in names] == ["1", "11"]
    assert all(name.endswith("dense_projection_dropout") for name in names)


def test_options_and_notes_go_under_their_row_when_the_table_is_too_wide():
    flags = "--allocator expandable-segments --checkpoint auto --optimizer adafactor"
    result = replace(ESTIMATE, advice=(replace(ADVICE[0], flags=flags, note="slower"),))
    lines = render(result, width=90).splitlines()
    row = next(index for index, line in enumerate(lines) if line.startswith("  Train in mixed precision"))
    assert lines[row].split()[-4:] == ["700.0", "MiB", "4", "yes"] and lines[row + 1] == f"      {flags}: slower"
    assert f"yes     {flags}  slower" in render(result, width=160)


@pytest.mark.parametrize("format", ["table", "simplenn"])
def test_warnings_and_the_traceback_can_be_left_to_the_caller(format):
    result = replace(CRASH, warnings=("It ran as eager.",))
    for text in ("It ran as eager.", 'File "train.py", line 44'):
        assert text in render(result, format) and text not in render(result, format, warnings=False)


def test_the_page_of_a_fit_has_one_figure_for_the_pick():
    fit = memest.fit(example("vgg16"), gpu="t4", curve=True)
    chart = render(fit, "html").partition('<section id="batches">')[2]
    readout = re.findall("<span>(.*?)</span>", re.search('<p class="readout">.*?</p>', chart)[0])
    needed, allocated = format_size(fit.verdict.needed), format_size(fit.peak.allocated)
    assert readout == [f"Batch {fit.batch} is within the limit", f"needed {needed}", f"allocated {allocated}"]
