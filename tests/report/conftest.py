import shutil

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


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens a result's page. The test fails if the page raises an error, or asks for anything but itself."""
    contexts, faults = [], []

    def open_page(result, *, depth=None, top=None, width=1200, **device):
        path = tmp_path / f"report{len(contexts)}.html"
        path.write_text(render(result, "html", depth=depth, top=top), encoding="utf-8")
        contexts.append(browser.new_context(viewport={"width": width, "height": 800}, offline=True, **device))
        page = contexts[-1].new_page()
        page.set_default_timeout(15_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda request: request.url != path.as_uri() and faults.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []
