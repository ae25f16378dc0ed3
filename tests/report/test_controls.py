"""Picking plans and blocks, and following links, in a real browser."""

from urllib.parse import parse_qs, urlsplit

import pytest

from tests.report.cases import page_of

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
    assert picked(tab) == "Recomputing, target 10%"
    tab.go_back()
    wait_for_case(tab, "bert")
    tab.get_by_label("Memory over the step: Eager").press("Home")
    assert "about" in tab.locator(".readout").first.inner_text()


def test_every_link_keeps_the_plan_filter_and_order(show, suite):
    tab = show(suite, "#sort=-eager")
    tab.get_by_label("Filter cases").fill("train")
    tab.get_by_role("button", name="Recomputing, target 10%").click()
    kept = {"sort": "-eager", "filter": "train"}
    links = [state_of(each) for each in tab.locator("a").evaluate_all("all => all.map(link => link.href)")]
    assert len(links) > 10
    assert all(kept.items() <= link.items() and "plan" in link for link in links)
    tab.locator("details.failure a").click()
    wait_for_case(tab, "lost")
    assert state_of(tab.url) == kept | {"case": "lost eval 1", "plan": "remat-0.1"}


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
