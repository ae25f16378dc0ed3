"""A real browser for the page. Every test fails on a script error, a dialog, or a request that leaves the page."""

import shutil
from dataclasses import replace

import pytest

from lowtide.report.case import CaseResult
from tests.report.cases import chain_case, page_of, swept_case, with_points

PHONE = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def case():
    return chain_case()


@pytest.fixture(scope="module")
def swept():
    return swept_case()


@pytest.fixture(scope="module")
def suite(swept):
    """Recomputing saves 30%, 40% and 60% of eager's peak in training, for 10%, 3% and 30% more time."""

    def saving(model, mode, batch_size, saved, overhead):
        plan = swept.drawn["remat-0.5"]
        size_bytes = round(plan.eager_peak_bytes * (1 - saved))
        plan = replace(plan, arena_peak_bytes=size_bytes, time_s=plan.eager_time_s * (1 + overhead))
        case = with_points(swept, {("remat", 0.1): swept.drawn["remat-0.1"], ("remat", 0.5): plan})
        return replace(case, model=model, mode=mode, batch_size=batch_size)

    return page_of(
        saving("vit", "train", 1, 0.3, 0.1),
        saving("bert", "train", 32, 0.6, 0.3),
        saving("gpt2", "train", 32, 0.4, 0.03),
        saving("vgg11", "eval", 32, 0.0, 0.0),
        CaseResult("lost", "eval", 1, {"load": "no such model"}),
    )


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
