"""Picking plans and blocks, and following links, in a real browser."""

from dataclasses import replace
from urllib.parse import parse_qs, urlsplit

import pytest

from lowtide.report.case import CaseResult
from tests.report.cases import page_of, with_points

NAMES = {"remat": "Recomputing", "spill": "Spilling", "joint": "Both"}


def name_of(point):
    return f"{NAMES[point.lever]}, target {point.saving:.0%}"


def picked(tab):
    return tab.inner_text(".summary h3").partition(":")[0]


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def state_of(address):
    return {name: value for name, (value,) in parse_qs(urlsplit(address).fragment).items()}


def listed(tab):
    return [text.split(",")[0] for text in tab.locator(".cases tbody a").all_inner_texts()]


def wait_for_case(tab, model):
    tab.locator("#chosen h2", has_text=model).wait_for()


@pytest.mark.parametrize("phone", [False, True])
def test_every_point_is_picked_by_mouse_or_touch_and_the_figures_follow(show, swept, phone):
    tab = show(page_of(swept), phone=phone)
    press, arenas = tab.touchscreen.tap if phone else tab.mouse.click, set()
    for point in swept.tradeoffs:
        name, plan = name_of(point), swept.drawn[point.name]
        dot = tab.get_by_role("option", name=name)
        dot.scroll_into_view_if_needed()
        for _ in range(2):  # two levers may have the same plan, and so one place
            if picked(tab) != name:
                x, y = centre(dot)
                press(x + 3, y + 3)
        assert (picked(tab), dot.get_attribute("aria-selected")) == (name, "true")
        assert centre(tab.locator("#chosen .ring")) == pytest.approx(centre(dot), abs=1)
        assert state_of(tab.url)["plan"] == point.name
        assert sum(title.startswith(name) for title in tab.locator("#plan figcaption").all_inner_texts()) == 4
        modules = tab.locator("figure", has_text=f"{name}: the peak by module").locator(".number").all_inner_texts()
        sizes = [float(size) * {"B": 1, "KiB": 1024}[unit] for size, unit in map(str.split, modules)]
        assert sum(sizes) == pytest.approx(plan.promise_bytes, rel=0.001)
        arenas.add(tab.get_by_label("The arena").inner_html())
    assert len(arenas) == 4


def test_the_arrow_keys_reach_every_point(show, swept):
    tab = show(page_of(swept))
    tab.locator("#chosen").get_by_role("listbox").focus()
    seen = []
    for key in ("End", *["ArrowLeft"] * 4, "ArrowDown", "ArrowDown", "ArrowRight", "Home", "ArrowUp"):
        tab.keyboard.press(key)
        seen.append(picked(tab))
    remat10, remat20, remat50, spill, both10, both25 = map(name_of, swept.tradeoffs)
    assert seen == ["Reordering", remat10, remat20, remat50, remat50, spill, both25, both10, both25, spill]
    assert tab.inner_text("[aria-pressed=true] b") == "Spilling"
    assert tab.inner_text(".plans [aria-current=true] button") == spill


def test_the_arenas_blocks_are_read_by_keyboard_and_from_a_table(show, swept):
    tab = show(page_of(swept), "#plan=order")
    arena, reading, seen = tab.get_by_label("The arena"), tab.locator("#plan .reading"), []
    arena.focus()
    for key in ("Home", *["ArrowRight"] * 11):
        tab.keyboard.press(key)
        seen.append(reading.inner_text().splitlines()[0])
    assert seen == [f"part{layer}: 1\N{NO-BREAK SPACE}KiB of activations" for layer in range(12)]
    heights = [centre(tab.locator(".picked"))[1]]
    for key in ("ArrowDown", "ArrowUp", "ArrowUp"):
        tab.keyboard.press(key)
        heights.append(centre(tab.locator(".picked"))[1])
    assert heights[2] < heights[1] >= heights[0]
    tab.get_by_text("List 36 blocks").press("Enter")
    tab.locator("#plan details table").wait_for()
    assert tab.locator("#plan details tbody tr", has_text="256").count() == 12  # the weights' gradients


def test_a_tap_reads_a_block_or_a_moment_and_the_reading_stays(show, swept):
    tab = show(page_of(swept), "#plan=order", phone=True)
    block = tab.locator("#plan .block").nth(5)
    block.tap()
    assert tab.inner_text("#plan .reading b") == "part5"
    assert centre(tab.locator(".picked")) == pytest.approx(centre(block), abs=1)
    tab.get_by_label("Memory over the step: Eager").tap(position={"x": 70, "y": 60})
    assert tab.locator(".when").first.inner_text().startswith("Live at")


def test_filter_order_case_and_plan_are_set_by_keyboard_and_survive_in_the_address(show, suite):
    tab = show(suite)
    tab.get_by_label("Filter cases").press_sequentially("1")
    assert listed(tab) == ["vit", "lost"]  # batch 1, and not vgg11
    tab.get_by_label("Filter cases").fill("32")
    tab.locator(".cases").get_by_role("button", name="Recomputing").press("Enter")
    tab.locator(".cases").get_by_role("link", name="bert").press("Enter")
    wait_for_case(tab, "bert")
    tab.get_by_role("button", name="Recomputing, target 10%").press("Enter")
    tab.reload()
    wait_for_case(tab, "bert")
    assert (listed(tab), picked(tab)) == (["bert", "gpt2", "vgg11"], "Recomputing, target 10%")
    tab.get_by_role("button", name="Previous").press("Enter")
    wait_for_case(tab, "vgg11")
    assert picked(tab) == "Recomputing, target 50%"
    tab.go_back()
    wait_for_case(tab, "bert")
    assert picked(tab) == "Recomputing, target 10%"
    tab.get_by_label("Memory over the step: Eager").press("Home")
    assert "about" in tab.locator(".readout").first.inner_text()


def test_every_link_keeps_the_filter_and_order_but_not_another_cases_plan(show, suite):
    tab = show(suite, "#sort=-eager")
    tab.get_by_label("Filter cases").fill("train")
    tab.get_by_role("button", name="Recomputing, target 10%").click()
    kept = {"sort": "-eager", "filter": "train"}
    links = [state_of(each) for each in tab.locator("a").evaluate_all("all => all.map(link => link.href)")]
    assert len(links) > 10
    assert all(kept.items() <= link.items() and link.get("plan") != "remat-0.1" for link in links)
    tab.locator("details.failure a").click()
    wait_for_case(tab, "lost")
    assert state_of(tab.url) == kept | {"case": "lost eval 1"}


def test_an_unknown_case_or_plan_says_so(show, suite):
    tab = show(suite, "#case=<img+src=x>&plan=remat-0.2&sort=nothing")
    assert tab.get_by_role("alert").all_inner_texts() == [
        "This report has no case “<img src=x>”. Shown instead: gpt2, train, batch 32.",
        "This case has no plan “remat-0.2”. Shown instead: Recomputing, target 10%.",
    ]
    tab.locator(".tabs").get_by_role("button", name="Reordering").click()
    assert state_of(tab.url)["case"] == "gpt2 train 32"
    assert tab.get_by_role("alert").count() == 0


def test_a_point_of_the_suites_curve_names_a_case_that_has_its_time(show, suite):
    tab = show(suite)
    card = tab.locator("figure", has_text="What each saving costs")
    card.get_by_role("listbox").press("End")
    # two recomputations among 48 operators
    assert "3 of 3 cases save 10% for at most +4.2% time" in card.locator(".reading").inner_text()
    card.get_by_role("link").click()
    wait_for_case(tab, "vit")
    assert "for 4.2% more time" in tab.inner_text(".summary")


def test_a_row_opens_its_own_usual_plan_and_a_saving_opens_that_levers(show, suite):
    tab = show(suite, "#case=gpt2+train+32&plan=remat-0.1")
    tab.locator(".cases tr", has_text="bert").locator("td").first.click()
    wait_for_case(tab, "bert")
    assert "60% less memory than eager for 30% more time" in tab.inner_text(".summary")
    tab.locator(".cases tr", has_text="vit").locator("td").nth(1).click()
    wait_for_case(tab, "vit")
    assert picked(tab) == "Reordering"


def test_among_close_points_a_click_takes_the_nearest_and_the_readout_names_it(show, swept):
    plan = swept.drawn["remat-0.5"]
    plans = {("remat", at / 10): replace(plan, arena_peak_bytes=plan.promise_bytes + 50 * at) for at in (1, 2, 3)}
    tab = show(page_of(with_points(swept, plans)))
    seen = []
    for target in (20, 10, 30, 30, 30):
        dot = tab.get_by_role("option", name=f"target {target}%")
        dot.scroll_into_view_if_needed()
        x, y = centre(dot)
        tab.mouse.click(x, y)
        tab.mouse.move(x, y + 1)
        assert tab.locator("#chosen .reading b").first.inner_text() == picked(tab)
        seen.append(picked(tab))
    assert seen == [f"Recomputing, target {target}%" for target in (20, 10, 30, 20, 10)]


def test_the_filter_finds_a_model_however_its_name_is_spelt(show):
    names = "resnet18", "resnet152", "gpt2", "opt-1_3b", "mobilenetv1", "llama-3_2-1b"
    tab = show(page_of(*(CaseResult(name, "train", batch, {"load": "no"}) for name in names for batch in (1, 32))))
    expected = {
        **{spelling: ["resnet18"] * 2 for spelling in ("ResNet 18", "ResNet-18", "resnet_18", "18", "res net18")},
        "ResNet 18, batch 32": ["resnet18"],
        "resnet 1": ["resnet18", "resnet152"],
        "resnet 15": [],
        "GPT-2": ["gpt2"] * 2,
        "OPT 1.3B": ["opt-1_3b"] * 2,
        "opt 1": ["opt-1_3b"],
        "MobileNet V1": ["mobilenetv1"] * 2,
        "mobilenet 1": ["mobilenetv1"],
        "Llama 3.2 1B 32": ["llama-3_2-1b"],
    }
    found = {}
    for query in expected:
        tab.get_by_label("Filter cases").fill(query)
        found[query] = listed(tab)
    assert found == expected
