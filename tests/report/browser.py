"""A real browser for the page. Every test fails on a script error, a dialog, or a request that leaves the page."""

import shutil

import pytest

PHONE = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}


def words(locator):
    return " ".join(locator.inner_text().split())


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("needs chromium on the path")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page's text in a new tab, and waits until its case is drawn."""
    tabs, faults = [], []

    def load(text, address="", phone=False):
        tab, path = browser.new_page(offline=True, **(PHONE if phone else {})), tmp_path / f"report{len(tabs)}.html"
        tabs.append(tab)
        tab.on("pageerror", lambda error: faults.append(error.stack))
        tab.on("console", lambda message: faults.append(message.text))
        tab.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        tab.on("request", lambda request: request.url.startswith(path.as_uri()) or faults.append(request.url))
        path.write_text(text, "utf-8")
        tab.goto(path.as_uri() + address)
        tab.locator("[aria-busy=true]").wait_for(state="detached")
        return tab

    yield load
    drawn = "".join(tab.inner_html("main") for tab in tabs)
    for tab in tabs:
        tab.close()
    assert (
        faults + [word for word in ("NaN", "undefined", "Infinity", "null", "[object", ">false") if word in drawn] == []
    )
