"""What the page says, in a real browser."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from lowtide.cli.main import main
from lowtide.core.graph import Cut, Fusion, Tiling
from lowtide.core.plan import Solve
from lowtide.report.case import CaseResult, Verification
from lowtide.report.page import data_of
from tests.report.browser import words
from tests.report.cases import chain_case, in_tiles, page_of, releasing_case, with_points

MARKUP = '</script><img src=x onerror="alert(1)"><!--&amp;#%'
NODE_LINK = """{"nodes": [{"id": "<img src=x>", "cost_ram": 8, "cost_cpu": 2}, {"id": 1, "cost_ram": 0, "cost_cpu": 0}],
                "links": [{"source": "<img src=x>", "target": 1}]}"""


def measured(case, **changes):
    operators = tuple(replace(cost, measured=True) for cost in case.costs.operators)
    return replace(case, costs=replace(case.costs, operators=operators, **changes))


def test_it_opens_with_the_middle_cases_saving_and_time_and_with_models_figures(show, suite):
    tab = show(suite)
    assert tab.inner_text("h1") == "40% less memory for 3.0% more time"
    assert "gpt2, train, batch 32 needs" in tab.inner_text(".lead")
    assert "40% less than reordering, for 3.0% more time gpt2" in words(tab.locator(".levers figure").last)
    assert "train, batch 32 2 cases 0.0% +0.0% 40.0% +3.0%" in words(tab.locator("figure", has_text="By mode"))
    beside = tab.locator("figure", has_text="beside MODeL")
    assert beside.locator("a").all_inner_texts() == ["vit", "bert"]
    assert beside.locator(".theirs").all_inner_texts() == ["28.6%", "34.3%"]
    assert all(each in beside.inner_text() for each in ("Steiner", "±0.5", "two-word sentence"))
    assert "1 of 5 cases failed\nlost, eval, batch 1: load: no such model" in tab.inner_text("details")


def test_a_case_has_every_figure_and_each_says_what_it_rests_on(show, case):
    tab = show(page_of(case))
    assert tab.locator("#chosen .chart").count() == 4
    titles = " ".join(tab.locator("#chosen h3").all_inner_texts())
    assert all(each in titles for each in ("Eager", "by module", "arena", "Memory against time", "bounds and gaps"))
    tags = tab.locator("figcaption .tag").all_inner_texts()
    assert tags == ["estimated"] * (tab.locator("figure").count() - 1) + ["measured"]
    assert "weights 1 KiB" in words(tab.locator(".readout").first)  # four layers of 256 B


def test_spills_at_an_assumed_rate_are_not_called_simulated(show, swept):
    tab = show(page_of(measured(swept)))
    assert tab.locator(".levers .tag").all_inner_texts() == ["simulated"] * 2 + ["partly estimated"] * 2


def test_the_headline_credits_what_the_plan_does(show, swept):
    recomputes = with_points(swept, {("joint", 0.5): swept.drawn["remat-0.5"]})
    assert "by recomputing." in show(page_of(recomputes)).inner_text(".lead")
    spills = replace(swept, asked=swept.drawn["spill-0.25"])
    assert "by spilling." in show(page_of(spills)).inner_text(".lead")


def test_a_figure_for_many_cases_says_which_cases_and_levers_it_stands_for(show, swept):
    idle = with_points(replace(swept, model="idle"), {("remat", 0.1): swept.placed})
    tab = show(page_of(swept, replace(swept, model="twin"), idle))
    assert "middle one of 3 training cases, each with recomputing allowed. They save 0% to" in tab.inner_text(".lead")
    cards = [words(each) for each in tab.locator(".levers figure").all()]
    assert ["From 2 of 3 cases" in card for card in cards] == [False, False, True, True]
    assert "The curve for Spilling is from 2 of 3 cases" in words(tab.locator("figure", has_text="each saving costs"))

    prices = show(page_of(swept, idle)).locator("figure", has_text="each saving costs")
    assert "Recomputing has no curve" in words(prices)
    assert "Recomputing" not in words(prices.locator(".legend"))


def test_the_headline_credits_tiles_and_fused_kernels_and_admits_other_bits(show):
    case = chain_case(weight_bytes=4096)  # updating each weight early saves its gradient
    tiling = Tiling((Cut(("op0", "op1"), ((0,), (0,)), 2),), exact=False, fusions=(Fusion(("op2", "op3")),))
    tiled = replace(case.graph, tiling=tiling, alignment_bytes=32)
    tab = show(
        page_of(
            replace(
                case,
                asked=replace(case.placed, graph_digest=tiled.digest),
                rewritten={tiled.digest: (tiled, case.costs)},
            )
        )
    )
    assert "by reordering, tiles and fused kernels. Its tiles or fused kernels round" in tab.inner_text(".lead")
    assert "2 operators in tiles and 1 fused kernel" in tab.inner_text(".summary")


def test_one_plan_shows_one_size(show):
    case = chain_case(weight_bytes=4096)
    placed = replace(case.placed, arena_peak_bytes=case.placed.peak_bytes + 1024)
    size, live = (f"{each / 1024:g} KiB" for each in (placed.arena_peak_bytes, placed.peak_bytes))
    saved = 1 - placed.arena_peak_bytes / placed.eager_peak_bytes
    tab = show(page_of(replace(case, placed=placed), replace(case, placed=placed, model="other")), "#plan=order")
    parts = ".levers figure", ".tabs button", ".summary h3", "#chosen .reading", ".plans tbody tr"
    for part in (*(tab.locator(each).first for each in parts), tab.locator("#chosen .when").last):
        assert size in words(part)
    assert size in words(tab.locator("figure", has_text="Measured use"))
    assert f"{saved:.1%}" in words(tab.locator(".cases tbody tr").first)
    assert "gaps in the arena 1 KiB" in words(tab.locator(".readout").last)
    bounds = tab.locator("figure", has_text="bounds and gaps")
    assert f"This plan {size} of which live bytes {live}" in words(bounds)
    for part in (".lead", ".levers", ".tabs", ".plans", ".cases"):
        assert f" {live}" not in words(tab.locator(part).first)


def test_a_search_that_was_cut_short_says_so_wherever_its_plan_is_shown(show, swept):
    plans = {
        ("remat", 0.1): swept.drawn["remat-0.1"],
        ("remat", 0.5): replace(swept.drawn["remat-0.5"], cut_short=True),
    }
    tab = show(page_of(with_points(swept, plans), CaseResult("lost", "eval", 1, {"load": "no such model"})))
    assert all("a longer timeout may give" in tab.inner_text(part) for part in (".lead", ".summary"))
    for part in (".levers", ".tabs", ".plans", "#chosen .reading"):
        assert tab.inner_text(part).count("cut short") == 1
    assert tab.locator(".cases abbr").count() == 1
    tab.get_by_role("button", name="Recomputing, target 10%").click()
    assert "timeout" not in tab.inner_text(".summary")


def test_a_plan_above_eagers_peak_is_not_called_a_saving(show, swept):
    above = replace(swept.placed, arena_peak_bytes=round(1.25 * swept.placed.eager_peak_bytes))
    tab = show(
        page_of(with_points(swept, {("remat", 0.1): above, ("remat", 0.2): swept.drawn["remat-0.2"]})),
        "#plan=remat-0.1",
    )
    assert "25% more memory than eager" in tab.inner_text(".summary")
    assert tab.inner_text(".plans").count("target missed") == 1


def test_an_axis_that_is_not_linear_says_so(show, swept):
    assert "not linear" in show(page_of(swept)).get_by_role("listbox").text_content()
    cheap = replace(swept.drawn["remat-0.1"], time_s=1.05 * swept.placed.eager_time_s)
    chart = show(page_of(with_points(swept, {("remat", 0.1): cheap}))).get_by_role("listbox")
    heights = [chart.get_by_text(tick, exact=True).bounding_box()["y"] for tick in ("+2%", "+4%", "+6%")]
    assert "not linear" not in chart.text_content()
    assert heights[0] - heights[1] == pytest.approx(heights[1] - heights[2], abs=1)
    free = replace(swept.costs, operators=tuple(replace(cost, time_s=0.0) for cost in swept.costs.operators))
    tab = show(page_of(replace(swept, costs=free, tradeoffs=())))
    assert "instructions in order, not time" in tab.locator("#plan .chart").first.text_content()


def test_a_run_of_a_sweeps_point_is_shown_with_that_plan(show, swept):
    runs = {
        "order": Verification("not run", "too large"),
        "remat-0.2": Verification("SUCCESS", None, 3 * 2**20, 1, 2.0, 1.0),
    }
    tab = show(
        page_of(replace(swept, runs=runs), replace(swept, model="other", runs={})), "#case=chain+train+1&plan=remat-0.2"
    )
    assert "gave the same bits" in tab.inner_text(".summary")
    assert "Recomputing, target 20% same bits 3 MiB" in words(tab.locator("figure", has_text="Measured use"))
    assert "same bits" in tab.locator(".cases tbody tr").first.inner_text()


def test_an_inference_suite_does_not_speak_of_training(show, swept):
    idle = with_points(swept, {("remat", 0.1): swept.placed})
    tab = show(page_of(replace(idle, mode="eval"), replace(idle, mode="eval", batch_size=32)))
    assert "for no more time" in tab.inner_text("h1")
    assert "which saves nothing. By saving, that is the middle one of 2 cases" in tab.inner_text(".lead")


def test_a_case_that_failed_after_it_was_ordered_shows_the_cause_and_the_plan(show, case):
    tab = show(page_of(replace(case, errors={"address": "out of memory"}, placed=None, tradeoffs=(), runs={})))
    assert tab.inner_text("#chosen pre") == "address: out of memory"
    assert "counts live bytes alone" in tab.inner_text("#plan")
    assert tab.locator("#chosen .chart").count() == 2


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_phone_shows_what_lowtide_is_and_the_key_columns(show, suite, scheme):
    tab = show(suite, phone=True)
    tab.emulate_media(color_scheme=scheme)
    assert tab.evaluate("document.documentElement.scrollWidth") == 360
    brightest = tab.evaluate("Math.max(...getComputedStyle(document.body).backgroundColor.match(/\\d+/g))")
    assert (brightest < 60) == (scheme == "dark")
    assert "makes a PyTorch step fit in less memory" in tab.inner_text(".about")
    assert tab.evaluate("document.querySelector('.lead').getBoundingClientRect().bottom") < 640
    assert tab.locator(".cases thead th:visible").all_inner_texts() == ["Case", "Eager's peak", "Recomputing"]
    assert "40.0% +3.0%" in words(tab.locator(".cases tr", has_text="gpt2"))
    tab.get_by_text("largest first").tap()
    tab.locator("details table").wait_for()
    assert (
        tab.locator(".scroll").evaluate_all("all => all.filter(each => each.scrollWidth > each.clientWidth).length")
        == 0
    )
    tab.get_by_label("All columns").tap()
    assert "Reordering" in tab.locator(".cases thead th:visible").all_inner_texts()


def test_names_stay_text(show, case):
    named = tuple(replace(operator, module=MARKUP, target=MARKUP) for operator in case.graph.operators)
    graph, runs = replace(case.graph, operators=named), {"order": Verification("FAIL", MARKUP)}
    cases = replace(case, model=MARKUP, graph=graph, runs=runs), CaseResult(MARKUP, "eval", 1, {"load": MARKUP})
    tab = show(page_of(*cases, hardware=MARKUP))
    assert f"The tensors take most memory in {MARKUP} of {MARKUP}" in tab.inner_text("#chosen")
    assert MARKUP in tab.inner_text("#plan .reading")
    tab.locator("details a").last.click()
    assert tab.locator("#chosen", has_text="eval").locator("pre").inner_text() == f"load: {MARKUP}"
    assert tab.locator("img").count() == 0


def test_ranks_and_cuda_are_shown_where_a_row_has_them(show, case):
    cuda = {"profile.peak_mem_usage": 2.0, "profile.allocated_mem_at_peak": 1.5, "profile.max_mem_fragmentation": 0.25}
    tab = show(page_of(case, ranks=2, device="cuda:0", **cuda, **{"node_ordering.profile.peak_reserved_bytes": 2**30}))
    assert "Memory is per rank" in tab.inner_text("header")
    assert "On CUDA, the step runs in PyTorch's allocator" in tab.inner_text("#plan")
    allocator = words(tab.locator("figure", has_text="caching allocator"))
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
    assert "The tensors take most memory at node <img src=x>" in tab.inner_text("#chosen")


def test_a_number_that_json_lacks_does_not_break_the_data(case):
    assert data_of(page_of(case, **{"simulated.time": float("nan")}))["cases"][0]["row"]["simulated.time"] is None


def test_the_readmes_picture_is_made_from_a_results_folder(suite, tmp_path):
    (tmp_path / "report.html").write_text(suite, "utf-8")
    script = Path(__file__).parents[2] / "benchmarks" / "picture.py"
    subprocess.run([sys.executable, script, tmp_path, tmp_path / "picture.svg"], check=True)
    words = list(ElementTree.parse(tmp_path / "picture.svg").getroot().itertext())
    assert [name for name in ("vit", "bert", "gpt2", "vgg11") if name in words] == ["bert", "gpt2"]


def test_a_lever_is_credited_only_with_what_it_adds_to_reordering(show, swept):
    def at(plan, share):
        return replace(plan, arena_peak_bytes=round(share * plan.eager_peak_bytes))

    plans = {
        ("remat", 0.5): at(swept.placed, 0.59),
        ("joint", 0.5): at(swept.drawn["remat-0.1"], 0.45),
        ("tiles", 0.5): at(swept.drawn["remat-0.1"], 0.45),
    }
    case = with_points(replace(swept, placed=at(swept.placed, 0.6)), plans)
    tab = show(page_of(case, replace(case, batch_size=2)))
    assert tab.locator(".levers .figure").all_inner_texts() == ["40% less", "Not used", "25% less", "Not used"]
    assert "55% below eager in all" in words(tab.locator(".levers figure").nth(2))
    assert "The plan uses no tiles" in words(tab.locator(".levers figure").last)
    assert "40.0% 0.0% not used 25.0% +4.2% 0.0% not used" in words(tab.locator(".cases tbody tr").first)
    assert "40.0% +0.0% 0.0% +0.0% 25.0% +4.2% 0.0% +0.0%" in words(tab.locator("figure", has_text="By mode"))
    assert tab.inner_text("h1") == "55% less memory for 4.2% more time"  # two recomputations among 48 operators
    assert "recomputes nothing" in words(tab.locator(".plans tr", has_text="Recomputing"))


def test_page_faults_count_in_the_added_time_and_in_the_timeline(show):
    text = words(show(page_of(releasing_case())).locator("#plan"))
    assert "for 75% more time" in text
    assert "which takes 3 s." in text and "which takes 5.25 s. Of that, 2.25 s goes to faulting" in text


def test_a_plan_in_tiles_is_timed_against_the_whole_graph_and_marked_by_its_own_costs(show, swept):
    plan, rewritten = in_tiles(swept, swept.placed, slowdown=1.25)
    tab = show(page_of(replace(measured(swept), asked=plan, rewritten=rewritten)))
    assert "for 25% more time" in tab.inner_text("h1")
    assert all(f"which takes {time_s} s." in words(tab.locator("#plan")) for time_s in (48, 60))
    assert tab.locator("#plan figcaption .tag").all_inner_texts()[:2] == ["simulated", "partly estimated"]


def test_only_bounds_that_hold_for_a_plan_are_set_beside_it(show, swept):
    tiled, rewritten = in_tiles(swept, swept.placed)
    tab = show(page_of(replace(swept, asked=tiled, rewritten=rewritten)))
    bounds, found = tab.locator("figure", has_text="bounds and gaps"), {}
    for way in ("Reordering", "Recomputing", "Spilling", "Your plan"):
        tab.locator(".tabs").get_by_role("button", name=way).click()
        names, order = bounds.locator(".name").all_inner_texts(), bounds.locator("tr", has_text="Order (live")
        found[way] = "Bound for reordering alone" in names, "State and inputs" in names, "KiB" in words(order)
    assert found == {
        "Reordering": (True, True, True),
        "Recomputing": (False, True, False),
        "Spilling": (False, False, False),
        "Your plan": (False, True, True),  # the table has the bound of its own graph's order
    }
    assert "State and inputs 4 KiB" in words(bounds)  # twelve weights of 256 B, and the input
    assert "This plan does more" in words(bounds)


@pytest.mark.parametrize("phone", [False, True])
def test_published_figures_have_their_own_mark_and_every_case_shows_one(show, suite, phone):
    tab = show(suite, phone=phone)
    beside = tab.locator("figure", has_text="beside MODeL")
    assert (words(beside.locator(".legend")), beside.locator(".tag").count()) == (
        "lowtide estimated MODeL published",
        2,
    )
    assert "MODeL (published)" in tab.locator(".cases thead").text_content()
    assert tab.locator(".cases .tag:visible").all_inner_texts() == ["estimated"] * 4 + ["failed"]


def test_costs_from_a_busy_machine_are_marked_as_estimated(show, swept):
    busy = replace(measured(swept, was_busy=True), runs={})
    tab = show(page_of(busy), phone=True)
    assert set(tab.locator(":is(figcaption, .lead) .tag").all_inner_texts()) == {"estimated (busy machine)"}
    assert "Other work had the cores" in tab.locator(".lead .tag").get_attribute("title")
    assert tab.evaluate("document.documentElement.scrollWidth") == 360
    assert show(page_of(busy, swept)).locator("figure", has_text="By mode").locator(".tag").inner_text() == "estimated"


@pytest.mark.parametrize(
    ("setting", "method", "said"),
    [
        ("search", "search", "the search; the ILP solver glpk improved none of 2 plans"),
        ("search", "ilp:glpk", "the search; the ILP solver glpk improved 1 of 2 plans"),
        ("ilp", "ilp:glpk", "the ILP solver glpk, with no search; it improved on its start in 1 of 2 plans"),
    ],
)
def test_the_solver_and_its_settings_are_named_once(show, case, setting, method, said):
    untimed = replace(case.placed, solves=(Solve("order", method, 1, 1, "every order"),))
    cases = (
        replace(case, placed=plan, tradeoffs=(), batch_size=at) for at, plan in enumerate((untimed, case.placed), 1)
    )
    cells = {"solver.name": "glpk", "solver.method": setting, "solver.timeout": 1.5, "solver.seed": 0}
    text = words(show(page_of(*cases, **cells)).locator("main"))
    assert text.count(f"Plans came from {said}. Timeout: 1.5 s of work for each solve. Seed: 0.") == 1
