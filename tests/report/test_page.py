"""The page in a real browser. Every test fails on a script error, a dialog, or a request that leaves the page."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from lowtide.cli.main import main
from lowtide.report.case import CaseResult, Run, Tradeoff
from lowtide.report.page import data_of, page
from lowtide.report.table import row
from lowtide.report.view import view
from tests.report.cases import chain_case

MARKUP = '</script><img src=x onerror="alert(1)"><!--&amp;#%'
NODE_LINK = """{"nodes": [{"id": "<img src=x>", "cost_ram": 8, "cost_cpu": 2}, {"id": 1, "cost_ram": 0, "cost_cpu": 0}],
                "links": [{"source": "<img src=x>", "target": 1}]}"""


def page_of(*cases, **cells):
    return page([row(case) | cells for case in cases], [view(case) for case in cases], [0.1, 0.5, 1])


@pytest.fixture(scope="module")
def case():
    return chain_case()


@pytest.fixture(scope="module")
def suite(case):
    """Recomputing saves 10%, 40% and 60% of eager's peak in training, for 0%, 10% and 30% more time."""

    def saving(model, mode, batch_size, saved, overhead):
        size_bytes = round(case.ordered.eager_peak_bytes * (1 - saved))
        point = Tradeoff("remat", 0.5, saved, False, size_bytes, size_bytes, overhead, 0.1)
        changes = {"tradeoffs": (point,), "drawn": {"Recomputing": case.placed}}
        return replace(case, model=model, mode=mode, batch_size=batch_size, **changes)

    return page_of(
        saving("vit", "train", 1, 0.1, 0.0),
        saving("bert", "train", 32, 0.6, 0.3),
        saving("gpt2", "train", 32, 0.4, 0.1),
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
    tab, faults, path = browser.new_page(offline=True), [], tmp_path / "report.html"
    tab.on("pageerror", lambda error: faults.append(error.stack))
    tab.on("console", lambda message: faults.append(message.text))
    tab.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    tab.on("request", lambda request: request.url.startswith(path.as_uri()) or faults.append(request.url))

    def load(text):
        path.write_text(text, "utf-8")
        tab.goto(path.as_uri())
        return tab

    yield load
    drawn = tab.inner_html("main")
    tab.close()
    assert faults + [word for word in ("NaN", "undefined", "Infinity", "null", "[object") if word in drawn] == []


def listed(tab):
    return [text.split(",")[0] for text in tab.locator(".cases tbody a").all_inner_texts()]


def test_it_opens_with_the_median_saving_its_cost_and_models_figures(show, suite):
    tab = show(suite)
    assert tab.inner_text("h1") == "40% less memory for 20% more time"
    beside = tab.locator("figure", has_text="beside MODeL")
    assert beside.locator("a").all_inner_texts() == ["vit", "bert"]
    assert beside.locator(".theirs").all_inner_texts() == ["28.6%", "34.3%"]
    assert all(words in beside.inner_text() for words in ("Steiner", "±0.5", "two-word sentence"))
    assert "1 of 5 cases failed\nlost, eval, batch 1: load: no such model" in tab.inner_text("details")


def test_a_case_has_every_figure_and_each_says_what_it_rests_on(show, case):
    tab = show(page_of(case))
    assert tab.locator("#chosen .chart").count() == 4
    titles = " ".join(tab.locator("#chosen h3").all_inner_texts())
    assert all(words in titles for words in ("Eager", "by module", "arena", "Memory against time", "bounds and gaps"))
    tags = tab.locator("figcaption .tag").all_inner_texts()
    assert tags == ["estimated"] * (tab.locator("figure").count() - 1) + ["measured"]
    assert "weights 1 KiB" in " ".join(tab.locator(".readout").first.inner_text().split())  # four layers of 256 B


def test_spills_at_an_assumed_rate_are_not_called_simulated(show, case):
    costs = replace(case.costs, operators=tuple(replace(cost, measured=True) for cost in case.costs.operators))
    points = (case.tradeoffs[0], replace(case.tradeoffs[0], lever="spill"))
    tab = show(page_of(replace(case, costs=costs, tradeoffs=points)))
    assert tab.locator(".levers .tag").all_inner_texts() == ["simulated", "simulated", "partly estimated"]


def test_filter_order_case_and_plan_are_set_by_keyboard_and_survive_in_the_address(show, suite):
    tab = show(suite)
    tab.get_by_label("Filter cases").press_sequentially("1")
    assert listed(tab) == ["vit", "lost"]  # batch 1, and not vgg11
    tab.get_by_label("Filter cases").fill("32")
    tab.locator(".cases").get_by_role("button", name="Recomputing").press("Enter")
    tab.locator(".cases").get_by_role("link", name="bert").press("Enter")
    tab.locator(".tabs").get_by_role("button", name="Recomputing").press("Enter")
    tab.reload()
    assert listed(tab) == ["bert", "gpt2", "vgg11"]
    assert tab.inner_text("#chosen h2") == "bert, train, batch 32"
    assert tab.inner_text("[aria-pressed=true] b") == "Recomputing"
    tab.get_by_role("button", name="Previous").press("Enter")
    assert tab.inner_text("#chosen h2") == "vgg11, eval, batch 32"
    tab.go_back()
    tab.locator("#chosen h2", has_text="bert").wait_for()
    tab.locator("#chosen .chart").first.press("Home")
    assert "about" in tab.locator(".readout").first.inner_text()


def test_it_fits_a_narrow_screen_in_dark_mode(show, suite):
    tab = show(suite)
    tab.set_viewport_size({"width": 340, "height": 700})
    tab.emulate_media(color_scheme="dark")
    assert tab.evaluate("document.documentElement.scrollWidth") == 340
    assert tab.evaluate("Math.max(...getComputedStyle(document.body).backgroundColor.match(/\\d+/g))") < 60


def test_names_stay_text(show, case):
    named = tuple(replace(operator, module=MARKUP, target=MARKUP) for operator in case.graph.operators)
    graph, runs = replace(case.graph, operators=named), {"order": Run("FAIL", MARKUP)}
    cases = replace(case, model=MARKUP, graph=graph, runs=runs), CaseResult(MARKUP, "eval", 1, {"load": MARKUP})
    tab = show(page_of(*cases, hardware=MARKUP))
    assert f"The peak is in {MARKUP} of {MARKUP}" in tab.inner_text("#chosen")
    tab.locator("details a").last.click()
    assert tab.locator("#chosen", has_text="eval").locator("pre").inner_text() == f"load: {MARKUP}"
    assert tab.locator("img").count() == 0


def test_ranks_and_cuda_are_shown_where_a_row_has_them(show, case):
    cuda = {"profile.peak_mem_usage": 2.0, "profile.allocated_mem_at_peak": 1.5, "profile.max_mem_fragmentation": 0.25}
    tab = show(page_of(case, ranks=2, **cuda, **{"node_ordering.profile.peak_reserved_bytes": 2**30}))
    assert "Memory is per rank" in tab.inner_text("header")
    allocator = " ".join(tab.locator("figure", has_text="caching allocator").inner_text().split())
    assert "Eager 2 GiB 1.5 GiB 25.0% Reordering 1 GiB" in allocator


@pytest.mark.parametrize("count", [0, 1, 2])
def test_a_run_with_no_plan_still_has_a_page(show, count):
    tab = show(page_of(*(CaseResult("lost", "eval", 1 + at, {"load": "no such model"}) for at in range(count))))
    assert tab.inner_text("h1") == "No case was planned"
    assert ("no such model" in tab.inner_text("main")) == bool(count)


def test_a_node_link_graph_opens_with_the_plan_that_was_asked_for(show, tmp_path):
    (tmp_path / "graph.json").write_text(NODE_LINK)
    assert main(["plan", str(tmp_path / "graph.json"), "--report", str(tmp_path / "made.html")]) == 0
    tab = show((tmp_path / "made.html").read_text("utf-8"))
    assert tab.inner_text("[aria-pressed=true] b") == "Your plan"
    assert "The peak is at node <img src=x>" in tab.inner_text("#chosen")


def test_a_number_that_json_lacks_does_not_break_the_data(case):
    assert data_of(page_of(case, **{"simulated.time": float("nan")}))["cases"][0]["row"]["simulated.time"] is None


def test_the_readmes_picture_is_made_from_a_results_folder(suite, tmp_path):
    (tmp_path / "report.html").write_text(suite, "utf-8")
    script = Path(__file__).parents[2] / "benchmarks" / "picture.py"
    subprocess.run([sys.executable, script, tmp_path, tmp_path / "picture.svg"], check=True)
    words = list(ElementTree.parse(tmp_path / "picture.svg").getroot().itertext())
    assert [name for name in ("vit", "bert", "gpt2", "vgg11") if name in words] == ["bert", "gpt2"]
