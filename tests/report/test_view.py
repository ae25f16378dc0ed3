import json
from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import given, settings

from lowtide.core.graph import Role, Storage
from lowtide.core.simulate import eager_plan
from lowtide.report.case import CaseResult
from lowtide.report.encoding import unpack
from lowtide.report.owners import ROWS
from lowtide.report.pictures import COLUMNS, NAMED_BLOCKS, SCALE
from lowtide.report.view import view
from lowtide.solve.address import place
from lowtide.solve.limits import Limits
from tests.graphs import Builder, problems, training_chain
from tests.report.cases import chain_case, swept_case


def in_eager_order(graph, costs):
    plan = place(graph, costs, eager_plan(graph, costs), Limits.after(0.1))
    return CaseResult("model", "train", 1, {}, graph, costs, plan, plan)


def pictures(case):
    return unpack(view(case)["details"])["pictures"]


def rectangles(picture):
    return [box[:4] for part in ("named", "sampled") for box in zip(*picture["arena"][part], strict=True)]


def heights(picture):
    layers = [layer * (COLUMNS // len(layer)) for layer in picture["layers"]]
    return [sum(column) for column in zip(*layers, strict=True)]


@settings(max_examples=25)
@given(problems())
def test_every_account_of_the_peak_adds_up_to_the_plans(problem):
    case = in_eager_order(*problem)
    peaks_bytes = case.ordered.eager_peak_bytes, case.ordered.peak_bytes
    for picture, peak_bytes in zip(pictures(case), peaks_bytes, strict=True):
        by_kind = [sum(sizes[kind] for _, sizes in picture["owners"]) for kind in range(6)]
        assert (picture["live_bytes"], sum(by_kind), picture["at_peak"]) == (peak_bytes, peak_bytes, by_kind)
        assert max(heights(picture)) == heights(picture)[picture["peak_column"]] == (SCALE if peak_bytes else 0)


@pytest.mark.parametrize("spike_s", [0.0, 1e-9])
def test_a_spike_too_short_to_see_is_still_drawn(spike_s):
    builder = Builder()
    for at in range(1000):
        builder.run(sizes=[2**40 if at == 500 else 2**39], time_s=spike_s if at == 500 else 1.0)
    eager = pictures(in_eager_order(*builder.finish()))[0]
    assert sorted(set(heights(eager))) == [SCALE // 2, SCALE]
    assert heights(eager).count(SCALE) <= 2


def test_a_gradient_written_over_an_activation_counts_as_a_gradient():
    builder = Builder()
    (activation,) = builder.run(sizes=[640])
    (gradient,) = builder.run([activation], [640], overwrites=activation)
    builder.storages[gradient] = Storage(640, Role.GRADIENT)
    builder.run([gradient], workspace_bytes=64)
    assert pictures(in_eager_order(*builder.finish()))[1]["at_peak"] == [0, 0, 0, 0, 640, 64]


def test_repeated_layers_are_folded_and_state_belongs_to_its_module():
    builder, kept = Builder(), []
    for layer in range(5 * ROWS):
        for part, size_bytes in (("attention", 128), ("mlp", 256)):
            module, state = f"layers.{layer}.{part}", builder.value(64)
            builder.storages[state] = Storage(64, Role.OPTIMIZER_STATE, f"{module}.weight.exp_avg")
            kept += [state, *builder.run(sizes=[size_bytes], module=module)]
    assert pictures(in_eager_order(*builder.finish(kept)))[0]["owners"] == [
        ["layers.*.mlp", [0, 60 * 64, 0, 60 * 256, 0, 0]],
        ["layers.*.attention", [0, 60 * 64, 0, 60 * 128, 0, 0]],
    ]


def test_the_arenas_rectangles_do_not_overlap():
    boxes = rectangles(pictures(chain_case())[1])
    assert len(boxes) == 12  # four activations, four flowing gradients and four weight gradients
    for (x, width, y, height), (u, other_width, v, other_height) in combinations(boxes, 2):
        assert x + width <= u or u + other_width <= x or y + height <= v or v + other_height <= y


def test_a_large_arena_is_drawn_small_and_as_full_as_it_is():
    builder, count = Builder(), 10 * NAMED_BLOCKS
    for value in reversed([builder.run(sizes=[64])[0] for _ in range(count)]):
        builder.run([value])
    found = pictures(in_eager_order(*builder.finish()))
    covered = sum(width * height for _, width, _, height in rectangles(found[1]))
    assert covered / SCALE**2 == pytest.approx(0.5, abs=0.05)  # a stack that fills and then empties is a triangle
    assert len(json.dumps(found)) < 15_000


def test_a_step_that_takes_no_time_is_drawn_instruction_by_instruction():
    graph, costs = training_chain(2)
    free = replace(costs, operators=tuple(replace(cost, time_s=0.0) for cost in costs.operators))
    timed, untimed = (pictures(in_eager_order(graph, each))[0] for each in (costs, free))
    assert untimed["layers"] == timed["layers"]


def test_every_point_has_a_picture_and_equal_plans_share_one():
    case = swept_case()
    copies = {
        name: replace(plan, instructions=tuple(map(replace, plan.instructions))) for name, plan in case.drawn.items()
    }
    shown = view(replace(case, drawn=copies))
    at, drawn = {plan["key"]: plan["picture"] for plan in shown["plans"]}, unpack(shown["details"])["pictures"]
    assert {name: drawn[at[name]]["live_bytes"] for name in copies} == {
        name: plan.peak_bytes for name, plan in copies.items()
    }
    assert (at["joint-0.1"], at["joint-0.25"]) == (at["remat-0.1"], at["spill-0.25"])
    assert len(drawn) == 6  # eager, reordered, three that recompute and one that spills


def test_a_plan_is_credited_with_what_it_does_and_not_with_what_it_may_do():
    uses = {plan["key"]: plan["uses"] for plan in view(swept_case())["plans"]}
    assert uses["joint-0.1"] == {"reordered": 1, "recomputed": 2}
    assert uses["joint-0.25"] == {"reordered": 1, "spills": 10, "spilled_bytes": 10 * 1024}
    assert view(in_eager_order(*training_chain(2)))["plans"][0]["uses"] == {}


@settings(max_examples=25)
@given(problems())
def test_a_plans_added_time_is_what_its_timeline_adds_to_eagers(problem):
    case = in_eager_order(*problem)
    eager, planned = pictures(case)
    assert planned["time_s"] == pytest.approx(eager["time_s"] * (1 + view(case)["plans"][0]["overhead"]), rel=2e-6)
