"""The HTML page in Chromium, used with a mouse, a finger, the keyboard and a printer."""

import shutil
import subprocess
from dataclasses import replace

import pytest

import memest
from tests.models import example
from tests.report.samples import (
    ADVICE,
    COMPARISON,
    ESTIMATE,
    FITS,
    GIB,
    LAYERS,
    LEAK,
    MIB,
    SCRIPT,
    SHORT,
    VERIFICATION,
    doubted,
)

HOSTILE = "<img src=x onerror=\"document.title='run'\">"
SMALL = replace(
    ESTIMATE,
    layers=(*LAYERS[:-1], replace(LAYERS[-1], name=HOSTILE)),
    verdict=replace(FITS, memory=2 * GIB, context=0),
)
_BLOCK = "model.encoder.layers.{}.attention.with_a_long_name"
LONG = replace(
    SCRIPT,
    layers=tuple(
        replace(layer, name=name, module=name, saved=layer.saved + block)
        for block in range(30)
        for layer in LAYERS[:2]
        if (name := f"{_BLOCK.format(block)}.{layer.type}")
    ),
    advice=ADVICE,
)
# The element is on the screen, and nothing covers it.
IS_IN_VIEW = """(element) => {
    const box = element.getBoundingClientRect();
    return [box.top + 2, box.bottom - 2].every((y) => element.contains(document.elementFromPoint(box.x + 8, y)));
}"""
PHONE = {"width": 390, "has_touch": True, "is_mobile": True}


def names(page):
    return page.locator("#layers tbody td.name:visible").all_text_contents()


def centre(locator):
    locator.scroll_into_view_if_needed()
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def readout(page, chart):
    return page.locator(f"#{chart} .readout span").first.text_content()


def test_the_pointer_names_the_layer_or_the_batch(open_page):
    page = open_page(SMALL)
    assert readout(page, "step") == "body.0.conv (Conv), in the backward pass: 1.04 GiB"
    page.mouse.move(*centre(page.locator("#step .strip").nth(3)))
    assert readout(page, "step").startswith(HOSTILE) and not page.locator("img").count()
    page.mouse.move(*centre(page.locator("circle.pick")))
    assert readout(page, "batches") == "Batch 27 is within the limit"


def test_the_peak_and_the_limit_are_drawn_to_one_scale(open_page):
    page = open_page(SMALL)
    marks = [page.locator(f"#step {mark}").first.bounding_box() for mark in ("line.grid", "circle.peak", "line.limit")]
    zero, peak, limit = (box["y"] + box["height"] / 2 for box in marks)
    assert (zero - peak) / (zero - limit) == pytest.approx(1062 / 2048, abs=0.005)


def test_the_table_sorts_and_folds(open_page):
    page = open_page(SMALL)

    def click(name):
        page.locator("#layers").get_by_text(name, exact=True).last.click()
        return names(page)

    start = names(page)
    assert start == [*(layer.name for layer in LAYERS[:-1]), HOSTILE]
    assert click("workspace")[:3] == click("workspace")[:-4:-1] == ["stem.conv", "body.0.conv", "body.1.mean"]
    assert click("workspace") == start
    assert click("Fold by module") == ["stem", "body", "body.0", "body.0.pool", "body.0.conv", "body.1.mean", HOSTILE]
    assert click("body") == ["stem", "body", HOSTILE]
    assert click("stem") == ["stem", "stem.conv", "stem.relu", "body", HOSTILE]
    assert click("saved") == ["stem", "stem.relu", "stem.conv", "body", HOSTILE]


def test_rows_that_top_chose_are_not_summed_into_modules(open_page):
    page = open_page(ESTIMATE, top=4)
    assert names(page) == ["stem.conv", "stem.relu", "head", "body.0.conv"]
    assert page.locator("#fold").is_hidden()


def test_sorting_shows_the_largest_rows(open_page):
    page = open_page(LONG)
    page.uncheck("#fold")
    page.locator("footer").scroll_into_view_if_needed()
    heading = page.locator("#layers th").get_by_text("saved").bounding_box()
    page.mouse.click(heading["x"] + 5, heading["y"] + 5)
    assert names(page)[0] == f"{_BLOCK.format(29)}.Relu"
    assert page.locator("#layers tbody td.name").first.evaluate(IS_IN_VIEW)


def test_after_back_the_fold_box_and_the_table_agree(open_page):
    page = open_page(SMALL)
    page.check("#fold")
    page.goto("about:blank")
    page.go_back()
    assert ("stem" in names(page)) == page.is_checked("#fold")


def test_the_keyboard_reaches_every_chart(open_page):
    page = open_page(SCRIPT)
    seen = {}
    for chart in ("run", "step", "batches"):
        page.keyboard.press("Tab")
        page.keyboard.press("End")
        page.keyboard.press("ArrowLeft")
        seen[chart] = readout(page, chart)
    assert seen == {
        "run": "Step 4 (training): 1.04 GiB",
        "step": "stem.conv (Conv), in the backward pass: 945.0 MiB",
        "batches": "Batch 28 is over the limit",
    }


def test_nothing_hides_the_focused_row(open_page):
    page = open_page(LONG)
    page.locator("tr.module button").first.focus()
    for key in ["Tab"] * 29 + ["Shift+Tab"] * 29:
        page.keyboard.press(key)
        assert page.evaluate(f"({IS_IN_VIEW})(document.querySelector('tr.module button:focus'))")


@pytest.mark.parametrize("result", [LONG, COMPARISON, VERIFICATION], ids=["script", "compare", "verify"])
def test_a_phone_shows_everything_at_a_readable_size(open_page, result):
    page = open_page(result, **PHONE)
    cut_off = """[...document.querySelectorAll("td, th, text, li, dd")].filter((element) => {
        const box = element.getBoundingClientRect();
        return box.width && (box.left < 0 || box.right > 390 || box.height < 11);
    }).map((element) => element.textContent)"""
    assert page.evaluate(cut_off) == []
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_tap_describes_a_layer(open_page):
    page = open_page(ESTIMATE, **PHONE)
    page.touchscreen.tap(*centre(page.locator("#step .strip").nth(2)))
    assert readout(page, "step") == "body.0.pool (MaxPool), in the forward pass: 766.0 MiB"


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext")
def test_print_keeps_every_column_and_each_chart_with_its_title(open_page, tmp_path):
    page = open_page(LONG, color_scheme="dark")
    page.uncheck("#fold")
    page.pdf(path=tmp_path / "report.pdf", format="A4")
    text = subprocess.check_output(["pdftotext", "-layout", tmp_path / "report.pdf", "-"], text=True)
    sheets = [" ".join(sheet.split()) for sheet in text.split("\f")]
    assert sum(sheet.count("256.0 12.0 <0.1 256.0 268.0") for sheet in sheets) == 30
    assert sum(sheet.count("total 354.0 461.0 102.0 712.0 268.0") for sheet in sheets) == 1
    for title, end in [
        ("The whole run", "Each bar is"),
        ("Memory over the step", "workspace 96.0 MiB"),
        ("Memory against batch size", "needed 1.89 GiB"),
    ]:
        assert end in next(sheet for sheet in sheets if title in sheet)
    page.emulate_media(media="print")
    key = "getComputedStyle(document.querySelector('.legend span'), '::before').printColorAdjust"
    assert page.evaluate(key) == "exact"


def test_only_a_complete_estimate_that_fits_is_green(open_page):
    changes = [{}, vars(doubted(SCRIPT)), {"leak": LEAK}, {"verdict": SHORT}]
    colours = [
        open_page(replace(SCRIPT, **change)).locator("#answer h2").evaluate("(h2) => getComputedStyle(h2).color")
        for change in changes
    ]
    channels = [[int(part) for part in colour[4:-1].split(",")] for colour in colours]
    assert [green > red for red, green, _ in channels] == [True, False, False, False]


def test_a_cards_bar_runs_past_its_memory_only_when_it_is_short(open_page):
    rows = open_page(COMPARISON).locator(".cards li").all()
    widths = [
        {bar.get_attribute("class"): bar.bounding_box()["width"] for bar in row.locator("i").all()} for row in rows
    ]
    assert widths[0]["over"] / widths[0]["room"] == pytest.approx(1.5, abs=0.02)
    assert widths[2]["within"] / widths[2]["room"] == pytest.approx(0.25, abs=0.01) and "over" not in widths[2]


@pytest.mark.parametrize(("model", "batch"), [("resnet50", 8), ("vgg16", 400)])
def test_the_chart_picks_what_fit_picks(open_page, model, batch):
    path = example(model)
    pick = memest.fit(path, gpu="t4").batch
    page = open_page(memest.estimate(path, batch=batch, gpu="t4", curve=True))
    assert page.locator("text.pick").text_content() == f"batch {pick} fits"
    dot, limit = centre(page.locator("circle.pick"))[1], page.locator("#batches line.limit").bounding_box()["y"]
    assert 0 <= dot - limit < 10  # just under the line
    page.locator("#batches .chart").press("End")
    assert readout(page, "batches").endswith("over the limit")


@pytest.mark.parametrize("chart", ["run", "step"])
@pytest.mark.parametrize("headroom", [-512, 256], ids=["short", "fits"])
def test_the_need_is_above_the_limit_only_when_the_job_does_not_fit(open_page, chart, headroom):
    """The tensors take 1,062 MiB of the 1,536 that the context leaves, so only the need shows why it fails."""
    verdict = replace(FITS, fits=headroom > 0, memory=2048 * MIB, context=512 * MIB, headroom=headroom * MIB)
    page = open_page(replace(SCRIPT, verdict=verdict))
    boxes = [page.locator(f"#{chart} line.{mark}").first.bounding_box() for mark in ("grid", "need", "limit")]
    zero, need, limit = (box["y"] + box["height"] / 2 for box in boxes)
    assert (zero - need) / (zero - limit) == pytest.approx((1536 - headroom) / 1536, abs=0.005)
    assert need > page.locator(f"#{chart} .chart").bounding_box()["y"]
    assert page.locator(f"#{chart} .legend .short").all_text_contents() == ["short: 512.0 MiB"] * (headroom < 0)


_SOURCE = "transformers/models/llama/modeling_llama.py:1234 (from train_the_classifier.py:45)"
_CODE = 'model = torchvision.models.get_model(args.model).to("cuda", memory_format=args.layout)'
_OPERATOR = "_scaled_dot_product_efficient_attention_backward"
# Six digits of MiB in each column, with the longest names that real reports have.
WIDE = replace(
    LONG,
    layers=tuple(replace(layer, saved=9999 * MIB, gradient=9999 * MIB) for layer in LONG.layers[:24]),
    totals=replace(LONG.totals, **dict.fromkeys(("activation", "saved", "weights", "gradient"), 888_888 * MIB)),
    peak=replace(LONG.peak, source=_SOURCE),
    largest_tensors=tuple(
        replace(LONG.largest_tensors[0], source=source, operator=_OPERATOR, shape=(512, 256, 16, 56, 56))
        for source in (_SOURCE, "classify.py:46")
    ),
    source_lines=dict.fromkeys((_SOURCE, "classify.py:46", "train.py:31"), _CODE),
)
LAYOUT_FAULTS = r"""() => {
    const faults = [];
    const boxes = (node, start, end) => {
        const range = document.createRange();
        start === undefined ? range.selectNodeContents(node) : (range.setStart(node, start), range.setEnd(node, end));
        return [...range.getClientRects()].filter((box) => box.width);
    };
    for (const cell of document.querySelectorAll("td, th")) {
        const own = cell.getBoundingClientRect(), panel = cell.closest("section").getBoundingClientRect();
        if (!own.width) continue;
        if (own.right > panel.right) faults.push(`cut off: ${cell.textContent}`);
        if (boxes(cell).some((box) => box.left < own.left - 1 || box.right > own.right + 1))
            faults.push(`outside its cell: ${cell.textContent}`);
        const next = cell.nextElementSibling?.getBoundingClientRect();
        if (next?.width && next.top < own.bottom - 1 && next.left < own.right - 1)
            faults.push(`under the next cell: ${cell.textContent}`);
        if (cell.textContent.length > 40 && own.width < 150) faults.push(`collapsed: ${cell.textContent}`);
    }
    const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
    for (let node; (node = texts.nextNode()); )
        for (const { 0: text, index } of node.data.matchAll(/\w\.py:\d+/g))
            if (new Set(boxes(node, index, index + text.length).map((box) => box.top)).size > 1)
                faults.push(`broken: ${text}`);
    if (document.documentElement.scrollWidth > innerWidth) faults.push("the page scrolls sideways");
    return faults;
}"""


@pytest.mark.parametrize("result", [WIDE, COMPARISON, VERIFICATION], ids=["script", "compare", "verify"])
def test_no_width_overprints_collapses_or_breaks_a_line_number(open_page, result):
    page, faults = open_page(result, width=1000), {}
    for width in (*range(360, 440, 10), 600, 780, 781, 840, 900, 1024, 1060, 1061, 1100, 1200, 1920):
        page.set_viewport_size({"width": width, "height": 800})
        faults[width] = page.evaluate(LAYOUT_FAULTS)[:3]
    assert {width: found for width, found in faults.items() if found} == {}


def test_a_comparison_in_which_no_card_fits_has_advice(open_page):
    page = open_page(memest.compare(example("vgg16"), batch=512, gpus="rtx3070,t4"))
    assert "What helps most" in page.locator("#answer").inner_text()
    advice = page.locator("section", has_text="What to change")
    assert advice.locator('td[data-label="enough"]').first.inner_text() == "yes"


@pytest.mark.parametrize("command", [memest.fit, memest.compare])
def test_so_has_code_that_no_change_can_save(open_page, command):
    model = pytest.importorskip("torch").nn.Conv2d(3, 512, 1)  # its output alone is 16 GiB in half precision
    page = open_page(command(model, "1x3x4096x4096", gpu="rtx3070"))
    advice = page.locator("section", has_text="What to change").inner_text()
    assert "smaller images" in advice and "a GPU with at least" in advice


@pytest.mark.parametrize("width", [375, 820])
def test_a_leak_of_terabytes_leaves_the_limit_in_sight_and_its_figures_whole(open_page, width):
    huge = 11_000 * GIB
    peak = replace(SCRIPT.peak, allocated=huge, breakdown={**SCRIPT.peak.breakdown, "activations": huge})
    run = (*SCRIPT.run, replace(SCRIPT.run[-1], allocated=huge))
    page = open_page(replace(SCRIPT, leak=LEAK, verdict=SHORT, peak=peak, run=run), width=width)
    zero, limit = (page.locator(f"#run line.{mark}").first.bounding_box()["y"] for mark in ("grid", "limit"))
    assert zero - limit > 50
    overflowing = "cells => cells.filter((cell) => cell.scrollWidth > cell.clientWidth + 1).length"
    assert page.locator(".figure, .bars li > *").evaluate_all(overflowing) == 0
