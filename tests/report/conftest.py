import shutil
from functools import cache
from itertools import count

import pytest

from memest.report import render


@pytest.fixture(scope="package")
def browser():
    """One Chromium for all tests: the system's, or else the one that `playwright install` fetched."""
    playwright = pytest.importorskip("playwright.sync_api")
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    with playwright.sync_playwright() as driver:
        try:
            chromium = driver.chromium.launch(executable_path=path)
        except playwright.Error:
            if path:
                raise
            pytest.skip("no Chromium is installed")
        yield chromium
        chromium.close()


@pytest.fixture(scope="package")
def tabs(browser):
    """One tab for each kind of device, because opening a tab costs more than most tests."""
    faults = []

    @cache
    def tab(width, **device):
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **device)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))
        return page

    return tab, faults


@pytest.fixture
def open_page(tabs, tmp_path):
    """Opens a result's page. The test fails if the page raises an error, or asks for anything but itself."""
    (tab, faults), numbers = tabs, count()
    faults.clear()

    def open_page(result, *, top=None, width=1200, **device):
        path = tmp_path / f"report{next(numbers)}.html"
        path.write_text(render(result, "html", top=top), encoding="utf-8")
        page = tab(width, **device)
        page.mouse.move(0, 0)
        page.goto(path.as_uri())
        return page

    yield open_page
    assert faults == []
