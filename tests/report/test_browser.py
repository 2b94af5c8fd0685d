"""The HTML page in a real browser. A script added to it acts as a reader would, and writes down what it sees."""

import html
import json
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

from memest.report import render
from tests.report.samples import ESTIMATE, FITS, GIB, LAYERS

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(BROWSER is None, reason="no Chromium on PATH")

HOSTILE = "<img src=x onerror=\"document.title='run'\">"
WATCH = """<script>
const errors = [];
addEventListener("error", (event) => errors.push(event.message));
addEventListener("securitypolicyviolation", (event) => errors.push(event.blockedURI));
</script>"""
READER = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const names = () => all("#layers td.name").filter((cell) => cell.offsetParent).map((cell) => cell.textContent);
const click = (text) => {
  all("#layers button, #layers label").find((element) => element.textContent.trim() === text).click();
  return names();
};
const hover = (element) => {
  const box = element.getBoundingClientRect();
  const [clientX, clientY] = [box.x + box.width / 2, box.y + box.height / 2];
  document.elementFromPoint(clientX, clientY).dispatchEvent(new PointerEvent("pointermove", { clientX, clientY }));
  return document.getElementById("tip").innerText;
};
const middle = (selector) => { const box = all(selector)[0].getBoundingClientRect(); return box.y + box.height / 2; };
const seen = {
  peak: hover(all("circle.peak")[0]), hostile: hover(all(".hover")[3]), batch: hover(all("circle.peak")[1]),
  heights: ["line.grid", "circle.peak", "line.limit"].map(middle),
  start: names(), sorted: click("workspace"), reversed: click("workspace"), unsorted: click("workspace"),
  folded: click("Fold by module"), closed: click("body"), opened: click("stem"), foldedSorted: click("saved"),
  overflows: document.documentElement.scrollWidth > innerWidth, images: all("img").length, errors,
};
document.body.append(Object.assign(document.createElement("output"), { textContent: JSON.stringify(seen) }));
</script>"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    layers = (*LAYERS[:-1], replace(LAYERS[-1], name=HOSTILE))
    page = render(replace(ESTIMATE, layers=layers, verdict=replace(FITS, memory=2 * GIB, context=0)), "html")
    path = folder / "report.html"
    path.write_text(page.replace("<body>", f"<body>{WATCH}").replace("</body>", f"{READER}</body>"), encoding="utf-8")
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--window-size=1200,1600", f"--user-data-dir={folder}"]
    done = subprocess.run([BROWSER, *flags, *offline, "--dump-dom", path.as_uri()], capture_output=True, timeout=120)
    found = re.search("<output>(.*)</output>", done.stdout.decode())
    assert found, done.stderr.decode()
    return json.loads(html.unescape(found[1]))


def test_the_page_runs_cleanly(seen):
    assert (seen["errors"], seen["images"], seen["overflows"]) == ([], 0, False)


def test_hovering_names_the_layer_or_the_batch(seen):
    assert seen["peak"].startswith("body.0.conv (Conv)\nbackward: 1.04 GiB")
    assert seen["hostile"].startswith(HOSTILE)
    assert seen["batch"].startswith("batch 4\n")


def test_the_peak_and_the_limit_are_drawn_to_one_scale(seen):
    zero, peak, limit = seen["heights"]
    assert (zero - peak) / (zero - limit) == pytest.approx(1062 / 2048, abs=0.005)


def test_the_table_sorts(seen):
    assert seen["start"] == seen["unsorted"] == [*(layer.name for layer in LAYERS[:-1]), HOSTILE]
    assert seen["sorted"][:3] == seen["reversed"][:-4:-1] == ["stem.conv", "body.0.conv", "body.1.mean"]


def test_the_table_folds_by_module_and_opens_at_the_peak(seen):
    assert seen["folded"] == ["stem", "body", "body.0", "body.0.pool", "body.0.conv", "body.1.mean", HOSTILE]
    assert seen["closed"] == ["stem", "body", HOSTILE]
    assert seen["opened"] == ["stem", "stem.conv", "stem.relu", "body", HOSTILE]
    assert seen["foldedSorted"] == ["stem", "stem.relu", "stem.conv", "body", HOSTILE]
